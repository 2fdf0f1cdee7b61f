"""Kernels for Triton to compile, as a source of PTX that is known to be right."""

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

TYPES = {
    int: "i32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.float8_e4m3fn: "*fp8e4nv",
    torch.int8: "*i8",
    torch.int32: "*i32",
}


def compile_for(capability, name, types, constants, warps, stages):
    """All the integers and addresses are multiples of 16."""
    function = globals()[name]
    signature = [*map(TYPES.get, types), *["constexpr"] * len(constants)]
    source = triton.compiler.ASTSource(
        function,
        dict(zip(function.arg_names, signature, strict=True)),
        constants,
        attrs={(index,): [["tt.divisibility", 16]] for index in range(len(types))},
    )
    options = {"num_warps": warps, "num_stages": stages, "ptx_version": 84}
    return triton.compile(source, GPUTarget("cuda", capability, 32), options)


@triton.jit
def matmul(a, b, c, m, n, k, width: tl.constexpr):
    rows = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None]
    columns = tl.program_id(1) * width + tl.arange(0, width)[None, :]
    sums = tl.zeros([64, width], tl.float32)
    for first in range(0, k, 32):
        depths = first + tl.arange(0, 32)
        left = tl.load(a + rows * k + depths[None, :], (rows < m) & (depths[None, :] < k), 0.0)
        right = tl.load(
            b + depths[:, None] * n + columns, (depths[:, None] < k) & (columns < n), 0.0
        )
        sums = tl.dot(left, right, sums)
    tl.store(c + rows * n + columns, sums, (rows < m) & (columns < n))


@triton.jit
def linear(
    a,
    b,
    c,
    m,
    n,
    k,
    height: tl.constexpr,
    width: tl.constexpr,
    step: tl.constexpr,
    doubles: tl.constexpr,
):
    """Both sides lie along the depth. A left side that it `doubles` passes through registers."""
    rows = (tl.program_id(0) * height + tl.arange(0, height))[:, None]
    columns = (tl.program_id(1) * width + tl.arange(0, width))[None, :]
    depths = tl.arange(0, step)
    left, right = a + rows % m * k + depths[None, :], b + columns % n * k + depths[:, None]
    sums = tl.zeros([height, width], c.dtype.element_ty)
    for _ in range(0, k, step):
        x = tl.load(left)
        sums = tl.dot(x + x if doubles else x, tl.load(right), sums, out_dtype=c.dtype.element_ty)
        left, right = left + step, right + step
    tl.store(c + rows * n + columns, sums, (rows < m) & (columns < n))


@triton.jit
def convolution(
    images,
    filters,
    c,
    m,
    n,
    rows,
    pixels,
    channels,
    height: tl.constexpr,
    width: tl.constexpr,
    step: tl.constexpr,
):
    """Three by three and padded, on images of `rows` by `pixels` with their channels last."""
    own = (tl.program_id(0) * height + tl.arange(0, height))[:, None]
    columns = (tl.program_id(1) * width + tl.arange(0, width))[None, :]
    depths = tl.arange(0, step)
    y, x = own // pixels % rows - 1, own % pixels - 1
    left = images + (own - pixels - 1) * channels + depths[None, :]
    right = filters + columns % n * 9 * channels + depths[:, None]
    sums = tl.zeros([height, width], c.dtype.element_ty)
    for first in range(0, 9 * 512, step):
        dy, dx = first // 512 // 3, first // 512 % 3
        is_inside = (y + dy >= 0) & (y + dy < rows) & (x + dx >= 0) & (x + dx < pixels)
        window = tl.load(left + ((dy * pixels + dx) * channels + first % 512), is_inside, 0.0)
        sums = tl.dot(window, tl.load(right + first), sums, out_dtype=c.dtype.element_ty)
    tl.store(c + own * n + columns, sums, (own < m) & (columns < n))


@triton.jit
def flash(q, k, v, output, n, height: tl.constexpr, head: tl.constexpr, keys: tl.constexpr):
    """Flash attention with no mask, and the scale within its base-2 exponential."""
    places = tl.arange(0, keys)[:, None] * head + tl.arange(0, head)[None, :]
    own = (tl.program_id(0) * height + tl.arange(0, height))[:, None] * head + tl.arange(0, head)[
        None, :
    ]
    query = tl.load(q + own)
    top = tl.full([height], -float("inf"), tl.float32)
    total = tl.zeros([height], tl.float32)
    sums = tl.zeros([height, head], tl.float32)
    for first in range(0, n, keys):
        scores = tl.dot(query, tl.trans(tl.load(k + first * head + places)))
        new_top = tl.maximum(top, tl.max(scores, 1) * 0.18)
        powers = tl.exp2(scores * 0.18 - new_top[:, None])
        fade = tl.exp2(top - new_top)
        values = tl.load(v + first * head + places)
        sums = tl.dot(powers.to(values.dtype), values, sums * fade[:, None])
        total = total * fade + tl.sum(powers, 1)
        top = new_top
    tl.store(output + own, sums / total[:, None])


@triton.jit
def softmax(x, y, n):
    columns = tl.arange(0, 1024)
    places = tl.program_id(0) * n + columns
    values = tl.load(x + places, columns < n, -float("inf"))
    powers = tl.exp(values - tl.max(values, 0))
    tl.store(y + places, powers / tl.sum(powers, 0), columns < n)


@triton.jit
def attention(q, k, v, output, n):
    places = tl.arange(0, 64)[:, None] * 32 + tl.arange(0, 32)[None, :]
    query = tl.load(q + tl.program_id(0) * 64 * 32 + places)
    top = tl.full([64], -float("inf"), tl.float32)
    total = tl.zeros([64], tl.float32)
    sums = tl.zeros([64, 32], tl.float32)
    for first in range(0, n, 64):
        scores = tl.dot(query, tl.trans(tl.load(k + first * 32 + places))) * 0.25
        new_top = tl.maximum(top, tl.max(scores, 1))
        powers = tl.exp(scores - new_top[:, None])
        fade = tl.exp(top - new_top)
        values = tl.load(v + first * 32 + places)
        sums = tl.dot(powers.to(values.dtype), values, sums * fade[:, None])
        total = total * fade + tl.sum(powers, 1)
        top = new_top
    tl.store(output + tl.program_id(0) * 64 * 32 + places, sums / total[:, None])
