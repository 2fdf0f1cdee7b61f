"""Kernels for Triton to compile, as a source of PTX that is known to be right."""

import triton
import triton.language as tl


@triton.jit
def matmul(a, b, c, m, n, k):
    rows = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None]
    columns = tl.program_id(1) * 64 + tl.arange(0, 64)[None, :]
    sums = tl.zeros([64, 64], tl.float32)
    for first in range(0, k, 32):
        depths = first + tl.arange(0, 32)
        left = tl.load(a + rows * k + depths[None, :], (rows < m) & (depths[None, :] < k), 0.0)
        right = tl.load(
            b + depths[:, None] * n + columns, (depths[:, None] < k) & (columns < n), 0.0
        )
        sums = tl.dot(left, right, sums)
    tl.store(c + rows * n + columns, sums, (rows < m) & (columns < n))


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
