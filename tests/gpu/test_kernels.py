"""Each kernel template, at the sizes and layouts that leave it a tail or a choice."""

import re

import pytest
import standin_control
import torch
import torch.nn.functional as F
from gpu_checks import (
    FLOATS,
    GPU,
    TF32_TOLERANCE,
    assemble,
    check,
    compile_on_gpu,
    in_dtype,
    kernels_of,
    on_gpu,
)
from tf32 import allow_tf32
from torch import nn, randn
from torch.nn.attention import SDPBackend, sdpa_kernel

import vitrify

each_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)
half_and_single = pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)


@each_float
def test_maps_of_any_layout(dtype):
    def maps(a, b, odd, transposed, sliced):
        return (a * b + 1).relu(), odd.exp(), transposed + a[0], sliced.sigmoid(), a > b

    inputs = randn(3, 40, 24), randn(24), randn(7, 11), randn(24, 40).T, randn(9, 35)[:, 3:27]
    check(maps, inputs, dtype=dtype)


@each_float
def test_rows_and_columns(dtype):
    def reductions(x, long, image):
        return (
            F.layer_norm(x, x.shape[-1:]),
            x[..., :77].softmax(-1),
            x.sum(1),
            x.amax((0, 1)),
            long.mean(),
            long.view(4, -1).log_softmax(1),
            F.silu(F.group_norm(image, 4)),
            F.max_pool2d(image, 3, 2, 1),
        )

    image = randn(2, 40, 9, 9).contiguous(memory_format=torch.channels_last)
    check(reductions, (randn(3, 50, 136), randn(20000) + 1, image), dtype=dtype)


def test_reductions_of_other_types():
    def reductions(i, b, d):
        return i.sum(1), i.amin(0), b.any(1), b.all(0), d.sum(1), d.argmax(1), i.cumsum(1)

    inputs = torch.randint(-(2**40), 2**40, (70, 300)), randn(70, 300) > 2.5, randn(5, 3000)
    check(reductions, inputs, dtype=torch.float64)


@each_float
@pytest.mark.parametrize("shape", [(1, 72, 40), (70, 100, 77), (33, 7, 5)], ids=str)
def test_linear_layers(dtype, shape):
    rows, depth, columns = shape
    model = nn.Sequential(nn.Linear(depth, columns), nn.GELU(), nn.Linear(columns, 24))
    check(model, (randn(2, rows, depth),), dtype=dtype)


TILES = {
    # The card, the dtype, the rows and columns, and what one multiprocessor must then choose.
    "wgmma wide": (90, torch.float16, 250, 250, "128 x 256 by wgmma"),
    "wgmma 192": (90, torch.bfloat16, 128, 192, "128 x 192 by wgmma"),
    "wgmma 160": (90, torch.float16, 120, 160, "128 x 160 by wgmma"),
    "wgmma square": (90, torch.float16, 125, 120, "128 x 128 by wgmma"),
    "wgmma small": (90, torch.float16, 50, 60, "64 x 64 by wgmma"),
    "mma wide": (80, torch.float16, 250, 250, "128 x 256 by mma"),
    "mma square": (80, torch.bfloat16, 125, 120, "128 x 128 by mma"),
    "mma tall": (80, torch.float16, 128, 64, "128 x 64 by mma"),
    "mma flat": (80, torch.float16, 3, 200, "16 x 64 by mma"),
    "multiply-adds": (80, torch.float32, 125, 120, "128 x 128 by multiply-adds"),
}


@pytest.mark.parametrize("name", TILES)
def test_each_tile(name, plan_for):
    capability, dtype, rows, columns, tile = TILES[name]
    plan_for(capability, multiprocessors=1)
    # These rows have no one pitch, so the copy engine leaves them to the threads.
    inputs = randn(rows, 3, 520), randn(columns, 520)
    compiled = check(lambda a, b: F.linear(a[:, :2].flatten(0, 1)[:rows], b), inputs, dtype=dtype)
    (kernel,) = kernels_of(compiled, *on_gpu(in_dtype(inputs, dtype)))
    assert f"tile of {tile}" in kernel and "in bulk" not in kernel


@each_float
def test_a_deep_product_of_few_blocks_is_split_and_joined_in_the_next_norm(dtype):
    model = nn.Sequential(nn.Linear(8192, 64), nn.LayerNorm(64))
    x = randn(5, 8192)
    product, norm = kernels_of(check(model, (x,), dtype=dtype), on_gpu(x.to(dtype)))
    assert re.search(r"parallel i0 < [2-8]", product) and "reduce" in norm


@half_and_single
def test_a_deep_convolution_is_split(dtype):
    x = randn(1, 1024, 4, 5).contiguous(memory_format=torch.channels_last)
    compiled = check(nn.Sequential(nn.Conv2d(1024, 24, 3, padding=1), nn.ReLU()), (x,), dtype=dtype)
    assert re.search(r"[2-8] parts", kernels_of(compiled, on_gpu(x.to(dtype)))[0])


class Gated(nn.Linear):
    def __init__(self, columns, shows_gate=False):
        super().__init__(40, 2 * columns)
        self.shows_gate = shows_gate

    def forward(self, x):
        both = super().forward(x)
        value, gate = both.chunk(2, -1)
        return value * F.gelu(gate), *[both] * self.shows_gate


@each_float
@pytest.mark.parametrize(("columns", "shows_gate"), [(72, False), (256, True)])
def test_geglu_is_an_epilogue(dtype, columns, shows_gate, plan_for):
    plan_for(multiprocessors=2)
    x = randn(2, 70, 40)
    compiled = check(Gated(columns, shows_gate), (x,), dtype=dtype)
    assert len(kernels_of(compiled, on_gpu(x.to(dtype)))) == 1


def test_a_gate_divides_only_by_its_own_half():
    def divides(x, weight):
        first, second = F.linear(x, weight).chunk(2, -1)
        return (1000 // first.long()).float() * second

    weight = torch.cat([torch.full((8, 8), 6.3), torch.full((8, 8), 0.01)])
    check(divides, (torch.ones(3, 8), weight))


def test_a_gate_of_odd_width_is_still_right():
    check(Gated(13), (randn(9, 40),), dtype=torch.float16)


@half_and_single
@pytest.mark.parametrize("dynamic", [False, True])
def test_upsampling_folds_into_the_convolution(dtype, dynamic):
    model = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(16, 24, 3, padding=1), nn.SiLU())
    x = randn(2, 16, 5, 7).contiguous(memory_format=torch.channels_last)
    compiled = check(model, (x,), dtype=dtype, dynamic=dynamic)
    (kernel,) = kernels_of(compiled, on_gpu(x.to(dtype)))
    assert "taps [2, 2]" in kernel and "upsamples" in kernel


def test_products_of_doubles_and_of_bytes():
    check(lambda a, b: a @ b, (randn(3, 21, 35), randn(35, 50)), dtype=torch.float64)
    sides = [torch.randint(-128, 128, shape, dtype=torch.int8) for shape in ((24, 40), (40, 16))]
    check(lambda a, b: torch._int_mm(a, b), sides)


CONVOLUTIONS = {
    "stem": lambda: (nn.Conv2d(3, 16, 7, 2, 3), randn(2, 3, 21, 18)),
    "dilated": lambda: (nn.Conv2d(24, 20, 3, padding=(2, 1), dilation=2), randn(1, 24, 9, 11)),
    "pointwise": lambda: (nn.Conv2d(16, 72, 1, 2, bias=False), randn(3, 16, 7, 7)),
    "grouped": lambda: (nn.Conv2d(12, 18, 3, padding=1, groups=3), randn(2, 12, 6, 5)),
    "depthwise": lambda: (nn.Conv2d(16, 16, 5, 2, 2, groups=16), randn(2, 16, 9, 9)),
    "transposed": lambda: (nn.ConvTranspose2d(8, 8, 4, 2, 1), randn(1, 8, 5, 6)),
    "1d": lambda: (nn.Conv1d(8, 8, 5, padding=2), randn(2, 8, 70)),
    "3d": lambda: (nn.Conv3d(4, 8, 3, padding=1), randn(1, 4, 4, 5, 3)),
}


@half_and_single
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name, dtype):
    layer, x = CONVOLUTIONS[name]()
    check(nn.Sequential(layer, nn.ReLU()), (x,), dtype=dtype)


def test_both_tf32_flags_are_followed_from_call_to_call():
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(128, 16))
    x = randn(2, 8, 6, 6)
    compiled = check(model, (x,))
    for convolution, matmul in ((True, False), (False, True), (False, False)):
        allow_tf32(convolution, matmul)
        tiles = [text for text in kernels_of(compiled, on_gpu(x)) if text.startswith("tile")]
        assert ["mma of tf32" in text for text in tiles] == [convolution, matmul]
    allow_tf32(convolution=True, matmul=True)
    check(model, (x,), tolerance=TF32_TOLERANCE)


ATTENTION = {
    "text": (70, 77, 40, False),
    "causal": (100, 100, 64, True),
    "decoding": (1, 130, 32, False),
    "two tiles of columns": (20, 33, 160, False),
    "wide": (40, 20, 512, False),
    "odd": (5, 9, 12, False),
}


@each_float
@pytest.mark.parametrize("name", ATTENTION)
def test_attention(name, dtype):
    queries, keys, head, is_causal = ATTENTION[name]
    inputs = [randn(2, length, 2, head).transpose(1, 2) for length in (queries, keys, keys)]
    check(
        lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=is_causal), inputs, dtype=dtype
    )


@pytest.mark.parametrize(("head", "is_causal"), [(64, True), (72, False), (40, False)])
def test_attention_with_many_queries_gives_a_warp_twice_as_many(head, is_causal, plan_for):
    plan_for(80, multiprocessors=1)
    inputs = [randn(1, 2, length, head) for length in (200, 150, 150)]
    compiled = check(
        lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=is_causal),
        inputs,
        dtype=torch.float16,
    )
    assert "attention of 128 x" in kernels_of(compiled, *on_gpu([x.half() for x in inputs]))[0]


@pytest.mark.standin
@pytest.mark.parametrize("head", [64, 80, 144])
@pytest.mark.parametrize("is_masked", [False, True])
def test_attention_that_fills_the_registers_spills_none(head, is_masked, plan_for):
    plan_for(80, multiprocessors=1)
    inputs = [randn(1, 1, length, head).half() for length in (130, 330, 330)]
    inputs += [torch.rand(130, 330) > 0.3] * is_masked
    compiled = check(F.scaled_dot_product_attention, inputs, dtype=torch.float16)
    assemble(compiled, *on_gpu(inputs))


@pytest.mark.parametrize("head", [64, 256])
def test_decoding_joins_grouped_queries_and_splits_the_keys(head):
    def decode(q, k, v, mask):
        # For cuDNN, PyTorch 2.11 would hide a key by a finite number, unlike on the CPU.
        bias = torch.where(mask, q.new_zeros(()), -torch.inf)
        return F.scaled_dot_product_attention(q, k, v, bias, enable_gqa=True)

    def call(keys):
        mask = torch.rand(3, 1, 1, keys) > 0.3
        mask[0, ..., : keys // 2], mask[1] = False, False
        return randn(3, 4, 1, head), randn(3, 2, keys, head), randn(3, 2, keys, head), mask

    compiled = check(decode, call(3), call(701), call(2), dtype=torch.float16)
    kernel = next(
        x for x in kernels_of(compiled, *on_gpu(in_dtype(call(9), torch.float16))) if "keys at" in x
    )
    assert "zero unless" in kernel and re.search(r"row i\d < 2\n", kernel)


@pytest.mark.parametrize("backend", ["FLASH", "EFFICIENT", "CUDNN"])
def test_each_of_pytorchs_attentions_is_one_kernel(backend):
    inputs = [randn(1, 2, 24, 64).half() for _ in range(3)]
    with sdpa_kernel([getattr(SDPBackend, f"{backend}_ATTENTION")]):
        compiled = compile_on_gpu(lambda *qkv: F.scaled_dot_product_attention(*qkv))
        (kernel,) = kernels_of(compiled, *on_gpu(inputs))
        actual = compiled(*on_gpu(inputs))
    assert kernel.startswith("attention") and "mma of f16" in kernel
    expected = F.scaled_dot_product_attention(*(x.float() for x in inputs))
    torch.testing.assert_close(actual.cpu().float(), expected, atol=2e-3, rtol=2e-3)


@half_and_single
def test_attention_with_a_mask_and_grouped_queries(dtype):
    def attend(q, k, v, mask, bias):
        return (
            F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True),
            F.scaled_dot_product_attention(q[:, :2], k, v, bias),
        )

    mask = randn(2, 1, 19, 77) > 0
    inputs = randn(2, 4, 19, 16), randn(2, 2, 77, 16), randn(2, 2, 77, 16), mask, randn(19, 77)
    check(attend, inputs, dtype=dtype)


def test_attention_that_no_block_holds_stores_its_scores():
    inputs = [randn(1, 2, 9, 8) for _ in range(3)]
    check(lambda q, k, v: (q @ k.mT / 3).softmax(-1) @ v, inputs, dtype=torch.float64)


def test_gathers_scatters_and_sorts():
    def moves(table, ids, x):
        return (
            F.embedding(ids, table),
            table.index_add(0, ids.flatten(), x[:10, :24]),
            x.sort(dim=1, descending=True, stable=True),
            x.round().sort(dim=0, stable=True),
            x.flatten().topk(5),
            torch.cat([x, x.flip(1)], 1),
        )

    check(moves, (randn(6, 24), torch.randint(6, (2, 5)), randn(13, 300)))


@each_float
def test_one_program_serves_every_size(dtype):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution, self.linear = nn.Conv2d(8, 16, 3, padding=1), nn.Linear(16, 16)

        def forward(self, x):
            tokens = F.layer_norm(self.convolution(x).flatten(2).mT, (16,))[:, None]
            mixed = F.scaled_dot_product_attention(tokens, tokens, self.linear(tokens))
            return mixed, (tokens @ tokens.mT).softmax(-1) @ tokens

    graphs = vitrify.statistics().graphs
    calls = [(randn(n, 8, h, w),) for n, h, w in ((2, 5, 7), (3, 9, 10), (2, 2, 3))]
    check(
        Block(),
        *calls,
        dtype=dtype,
        dynamic=True,
        tolerance=None if dtype == torch.float32 else 8 * torch.finfo(dtype).eps,
    )
    assert vitrify.statistics().graphs == graphs + 1


@half_and_single
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers(kind, dtype):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = kind(6, 5, num_layers=2, bidirectional=True)

        def forward(self, x):
            return self.layers(x)

    check(Recurrent(), (randn(4, 3, 6),), dtype=dtype)


def test_branches_loops_and_state():
    def steps(x, cache, position):
        cache.index_copy_(0, position, x[:1])
        y = torch.cond(x.sum() > 0, lambda x: x @ x.t(), lambda x: -(x @ x.t()), (x,))
        start = torch.zeros((), dtype=torch.int64, device=x.device), y
        _, y = torch.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y.sin()), start)
        return y

    compiled, cache = compile_on_gpu(steps), torch.zeros(4, 8, device=GPU)
    for position, sign in enumerate((1, -1)):
        x = torch.rand(3, 8) * sign
        actual = compiled(on_gpu(x), cache, on_gpu(torch.tensor([position])))
        torch.testing.assert_close(actual.cpu(), (x @ x.T * sign).sin().sin().sin())
        assert torch.equal(cache[position].cpu(), x[0])


def test_a_branch_may_read_a_view_that_starts_anywhere():
    def branch(x):
        part = (x + 1)[1:]
        return torch.cond(x.sum() > 0, lambda y: y * 2, lambda y: y * 3, (part,))

    x = torch.rand(65)
    assert torch.equal(compile_on_gpu(branch)(on_gpu(x)).cpu(), (x + 1)[1:] * 2)


def test_our_own_decompositions_stay_on_the_device():
    check(lambda x: ((x + 1).as_strided((2, 2), (3, 1)) * 2, F.pdist(x)), (randn(4, 6),))


def test_empty_tensors_launch_no_empty_grid():
    check(lambda x, y: (x + 1, x.sum(0), x.T @ x, y + 1), (randn(0, 8), randn(3)))


def test_outputs_have_eagers_strides():
    def layers(x, y, w):
        return F.conv2d(x, w), F.conv2d(y, w), y.relu(), x.permute(2, 0, 3, 1) * 2

    x = randn(2, 8, 5, 6)
    inputs = on_gpu((x, x.contiguous(memory_format=torch.channels_last), randn(8, 8, 3, 3)))
    actual = compile_on_gpu(layers)(*inputs)
    assert [each.stride() for each in actual] == [each.stride() for each in layers(*inputs)]


@pytest.mark.standin
def test_indices_widen_once_a_call_passes_two_billion_elements():
    compiled = compile_on_gpu(lambda x: x + 1, dynamic=True)
    assert compiled(torch.ones(5, 64, dtype=torch.uint8, device=GPU)).cpu().eq(2).all()
    x = torch.empty(2**25 + 3, 64, dtype=torch.uint8, device=GPU)
    standin_control.host_view(x)[-1] = 6
    with standin_control.sampled_blocks(3):
        y = compiled(x)
        torch.cuda.synchronize()
    assert standin_control.host_view(y)[-1].eq(7).all()


@pytest.mark.standin
@pytest.mark.parametrize("name", ["map", "norm", "linear", "convolution", "attention"])
def test_accesses_are_wide_and_products_use_the_tensor_cores(name, plan_for):
    plan_for(80)
    function, *shapes = {
        "map": (lambda x, y: F.silu(x) * y, (64, 256), (64, 256)),
        "norm": (lambda x, w: F.layer_norm(x, (512,), w), (32, 512), (512,)),
        "linear": (lambda x, w: F.linear(x, w).relu(), (128, 256), (128, 256)),
        "convolution": (lambda x, w: F.conv2d(x, w, padding=1), (1, 64, 8, 8), (64, 64, 3, 3)),
        "attention": (lambda x: F.scaled_dot_product_attention(x, x, x), (1, 2, 128, 64)),
    }[name]
    inputs = [randn(shape).half() for shape in shapes]
    if name == "convolution":
        inputs = [x.contiguous(memory_format=torch.channels_last) for x in inputs]
    inputs, compiled = on_gpu(inputs), compile_on_gpu(lambda *given: function(*given))
    standin_control.reset_counters()
    with standin_control.counting_traffic():
        compiled(*inputs)
        torch.cuda.synchronize()
    counts = standin_control.counters()
    assert counts.launches == 1
    assert {width for width, count in counts.global_bytes.items() if count} == {16}
    assert counts.bank_conflicts in (0, None)
    assert (counts.matrix_instructions > 0) == (name not in ("map", "norm"))


def rotary(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


@half_and_single
@pytest.mark.parametrize(
    ("function", "shapes", "launches"),
    [
        (rotary, [(2, 3, 5, 16), (5, 16), (5, 16)], 1),
        (lambda x, w: F.silu(F.group_norm(x, 4, w)), [(2, 24, 16, 16), (24,)], 4),
        (lambda x, w: F.group_norm(x.mT, 4, w), [(1, 4096, 24), (24,)], 4),
        (lambda x, w: F.conv2d(x, w), [(2, 3, 9, 9), (8, 3, 3, 3)], 3),
    ],
    ids=["rotary", "group norm", "group norm of flattened pixels", "three colours"],
)
def test_small_assemblies_take_no_launch_of_their_own(function, shapes, launches, dtype):
    inputs = in_dtype([randn(shape) for shape in shapes], dtype)
    compiled = check(function, inputs, dtype=dtype)
    assert len(kernels_of(compiled, *on_gpu(inputs))) <= launches


def test_a_residual_of_halves_is_stored_and_not_summed_anew_for_each_norm():
    def model(x, *branches):
        norms = []
        for branch in branches:
            x = x + branch
            norms.append(F.rms_norm(x, [64]))
        return norms

    inputs = [randn(8, 64, dtype=torch.float16) for _ in range(9)]
    kernels = kernels_of(check(model, inputs, dtype=torch.float16), *on_gpu(inputs))
    assert sum(kernel.count(" = load ") for kernel in kernels) <= 2 * len(inputs)


def test_a_pool_pads_its_halves_without_widening_them():
    x = randn(1, 8, 9, 9).half()
    compiled = check(lambda x: F.max_pool2d(x, 3, 2, 1), (x,), dtype=torch.float16)
    assert not any("store float32" in text for text in kernels_of(compiled, on_gpu(x)))


@half_and_single
@pytest.mark.parametrize(("length", "is_held"), [(72, True), (1280, True), (40000, False)])
def test_a_short_row_is_loaded_once_for_all_its_passes(length, is_held, dtype):
    inputs = in_dtype((randn(3, length) + 2, randn(length)), dtype)
    compiled = check(lambda x, w: F.layer_norm(x, w.shape, w).softmax(-1), inputs, dtype=dtype)
    assert any("holding" in x for x in kernels_of(compiled, *on_gpu(inputs))) == is_held
