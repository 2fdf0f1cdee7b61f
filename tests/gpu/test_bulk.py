"""Hopper's kernels whose tiles come from the copy engine."""

import re

import pytest
import torch
import torch.nn.functional as F
from gpu_checks import GPU, assemble, check, compile_on_gpu, in_dtype, kernels_of, on_gpu
from standin_control import skipping_kernels
from torch import nn, randn
from torch.nn.attention import SDPBackend, sdpa_kernel

from vitrify import _core

HALF = torch.float16
TILES = range(20)


@pytest.fixture(autouse=True)
def on_hopper(plan_for):
    plan_for(90)


def titles(model, inputs, dtype=HALF, **options):
    """Checks the answer, and gives the first line of each product's kernel."""
    compiled = check(model, inputs, dtype=dtype, **options)
    kernels = kernels_of(compiled, *on_gpu(in_dtype(inputs, dtype)))
    return [text.partition("\n")[0] for text in kernels if not text.startswith("loops")]


def layer(x, weight, bias, residual):
    return F.linear(x, weight, bias).relu() + residual


def layer_inputs(rows, depth, columns):
    return randn(rows, depth), randn(columns, depth), randn(columns), randn(rows, columns)


@pytest.mark.parametrize("tile", TILES)
def test_each_tile_as_a_block_takes_many_and_its_ring_wraps(tile, plan_for):
    plan_for(90, multiprocessors=1, tile=tile, parts=1)
    (title,) = titles(layer, layer_inputs(270, 520, 288))
    assert "in bulk" in title


@pytest.mark.parametrize(
    ("columns", "is_interleaved"), [(96, True), (72, False), (70, False), (33, False)]
)
def test_vectors_of_each_width_leave_the_registers(columns, is_interleaved, plan_for):
    plan_for(90, tile=6)
    (title,) = titles(layer, layer_inputs(70, 64, columns), torch.bfloat16)
    assert "in bulk" in title and ("interleaved" in title) == is_interleaved


@pytest.mark.standin
@pytest.mark.parametrize("tile", [0, 9, 11])
def test_an_epilogue_neither_spills_nor_makes_the_products_wait(tile, plan_for):
    def layers(x, weight, bias):
        return F.gelu(F.linear(x, weight, bias)), F.linear(x + 1, weight) + bias

    plan_for(90, tile=tile, parts=1)
    shapes = (8192, 512), (3840, 512), (3840,)
    with skipping_kernels():
        assemble(compile_on_gpu(layers), *(torch.empty(x, dtype=HALF, device=GPU) for x in shapes))


def test_more_rows_of_tiles_than_a_stack_has(plan_for):
    plan_for(90, multiprocessors=3, tile=18)
    titles(layer, layer_inputs(19 * 64, 8, 64))


@pytest.mark.parametrize("depth", [64, 72])
def test_a_gated_pair_and_a_batch(depth, plan_for):
    def products(x, weight, a, b):
        value, gate = F.linear(x, weight).chunk(2, -1)
        return value * F.gelu(gate), a.transpose(1, 2) @ b.permute(0, 2, 3, 1)

    plan_for(90, multiprocessors=1, tile=11)
    inputs = randn(130, depth), randn(192, depth), randn(2, 20, 3, depth), randn(2, 32, 3, depth)
    assert ["in bulk" in title for title in titles(products, inputs)] == [True, True]


def test_a_side_that_no_map_describes_is_copied_by_threads():
    inputs = randn(3, 20, 64), randn(32, 64)
    (title,) = titles(lambda x, w: F.linear(x[:, :7].flatten(0, 1), w), inputs)
    assert "in bulk" not in title


def test_only_what_no_kernel_writes_is_copied_before_the_last_kernel_ends():
    def products(x, weight):
        y = F.linear(x, weight)
        return F.linear(x, y)

    first, second = titles(products, (randn(32, 64), randn(64, 64)))
    assert "right side first" in first and "right side first" not in second


CONVOLUTIONS = {
    "padded": lambda: (nn.Conv2d(64, 32, 3, padding=1), randn(3, 64, 7, 9)),
    "strided": lambda: (nn.Conv2d(128, 40, (3, 2), (2, 3), (1, 0)), randn(2, 128, 10, 12)),
    "dilated": lambda: (nn.Conv2d(64, 32, 3, padding=(4, 1), dilation=(2, 3)), randn(1, 64, 9, 11)),
    "uneven": lambda: (nn.Conv2d(64, 32, 4, padding="same"), randn(1, 64, 6, 5)),
    "pointwise": lambda: (nn.Conv2d(64, 32, 1, 2), randn(5, 64, 7, 8)),
    "one pixel": lambda: (nn.Conv2d(64, 32, 3, padding=1), randn(2, 64, 1, 1)),
    "grouped": lambda: (nn.Conv2d(128, 64, 3, padding=1, groups=2), randn(2, 128, 6, 5)),
    "upsampling": lambda: (
        nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(64, 32, 3, padding=1)),
        randn(2, 64, 5, 7),
    ),
    "1d": lambda: (nn.Conv1d(64, 32, 5, 2, 2), randn(2, 64, 70)),
    "3d": lambda: (nn.Conv3d(64, 32, (2, 3, 3), (1, 2, 1), (0, 1, 1)), randn(2, 64, 3, 5, 4)),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name):
    model, x = CONVOLUTIONS[name]()
    (title,) = titles(nn.Sequential(model, nn.ReLU()), (x,))
    assert "in bulk" in title


def test_a_convolution_in_parts(plan_for):
    plan_for(90, parts=3)
    (title,) = titles(nn.Conv2d(128, 32, 3, padding=1), (randn(1, 128, 5, 6),))
    assert "in bulk" in title and "3 parts" in title


ATTENTION = {
    "long": (130, 700, 64, False),
    "text": (70, 77, 40, False),
    "causal": (300, 300, 64, True),
    "two panels": (70, 600, 72, False),
    "wide": (40, 200, 128, True),
    "three panels": (40, 90, 160, False),
    "narrow": (33, 5, 8, False),
    "a head in two parts": (130, 100, 512, False),
    "uneven parts": (40, 70, 328, True),
}


@pytest.mark.parametrize("name", ATTENTION)
def test_attention(name):
    queries, keys, head, is_causal = ATTENTION[name]
    inputs = [randn(2, length, 2, head).transpose(1, 2) for length in (queries, keys, keys)]
    (title,) = titles(lambda *x: F.scaled_dot_product_attention(*x, is_causal=is_causal), inputs)
    assert re.search("attention of .* by wgmma", title)


@pytest.mark.parametrize(
    ("queries", "keys", "head", "is_causal", "shown"),
    [
        (250, 900, 40, False, "256 x 40"),
        (500, 600, 72, True, "256 x 72"),
        (380, 1024, 72, False, "192 x 72"),
        (250, 1024, 64, False, "128 x 64.*2 resident"),
        (128, 768, 128, False, "128 x 128.*overlapped"),
        (120, 600, 128, True, "128 x 128.*overlapped"),
    ],
)
def test_warp_groups_share_their_keys(queries, keys, head, is_causal, shown, plan_for):
    plan_for(90, multiprocessors=1)
    inputs = [randn(1, 1, length, head) for length in (queries, keys, keys)]
    (title,) = titles(lambda *x: F.scaled_dot_product_attention(*x, is_causal=is_causal), inputs)
    assert re.search(shown, title)


@pytest.mark.parametrize(("head", "columns"), [(64, 256), (128, 128)])
@torch.no_grad()
def test_a_step_has_as_many_keys_as_the_head_is_deep(head, columns):
    """ptxas 12.8 to 13.0 would overwrite queries that were in registers, with the weights."""

    def attend(*sides):
        return F.scaled_dot_product_attention(*sides)

    inputs = randn(1, 1, 130, head), randn(1, 1, 1024, head), randn(1, 1, 1024, columns)
    compiled, inputs = check(attend, inputs, dtype=HALF), on_gpu(in_dtype(inputs, HALF))
    ((plan, _, ran),) = _core.time_runs(lambda: compiled(*inputs))
    products = re.findall(r"wgmma\.mma_async\S+ \{[^}]+\}, (.)", plan.assembly(ran[-1][0]))
    assert products[0] != "{" and products[-1] == "{"


def test_pytorchs_plain_attention_multiplies_halves_and_drops_a_mask_that_hides_nothing():
    def attend(*sides):
        mask = (torch.arange(70, device=sides[0].device) >= 0)[:, None].expand(1, 1, 70, 70)
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(*sides, mask)

    inputs = [randn(2, 2, 70, 64) for _ in range(3)]
    (text,) = kernels_of(check(attend, inputs, dtype=HALF), *on_gpu(in_dtype(inputs, HALF)))
    assert "by wgmma of f16" in text and "bias" not in text


def test_attention_joins_its_heads_for_the_copy_engine():
    def attend(queries, keys, values, weight):
        with sdpa_kernel(SDPBackend.MATH):
            heads = F.scaled_dot_product_attention(queries, keys, values)
        return F.linear(heads.transpose(1, 2).flatten(2), weight)

    inputs = [*(randn(2, 2, 70, 64) for _ in range(3)), randn(64, 128)]
    with torch.no_grad():
        kernels = kernels_of(check(attend, inputs, dtype=HALF), *on_gpu(in_dtype(inputs, HALF)))
    assert "in bulk" in kernels[-1] and "attention" in kernels[-2]


def test_attention_with_a_mask_and_grouped_queries():
    mask = torch.where(randn(2, 1, 1, 300) > 0, 0, -torch.inf)
    mask[1] = -torch.inf
    inputs = randn(2, 4, 70, 72), randn(2, 2, 300, 72), randn(2, 2, 300, 72), mask
    (title,) = titles(
        lambda *x: F.scaled_dot_product_attention(*x, enable_gqa=True), inputs, torch.bfloat16
    )
    assert "in bulk" in title


def test_scores_so_large_that_their_scaled_maximum_is_rounded_coarsely():
    queries, keys = (torch.randint(-8, 9, (1, 1, n, 64)) * 2048.0 for n in (64, 300))
    titles(lambda *x: F.scaled_dot_product_attention(*x), (queries, keys, randn(1, 1, 300, 64)))


def test_one_program_serves_every_size():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution, self.linear = nn.Conv2d(64, 32, 3, padding=1), nn.Linear(32, 32)

        def forward(self, x):
            tokens = self.convolution(x).flatten(2).mT[:, None].contiguous()
            return F.scaled_dot_product_attention(tokens, tokens, self.linear(tokens))

    calls = [(randn(n, 64, h, w),) for n, h, w in ((2, 5, 7), (3, 14, 10), (2, 2, 3))]
    compiled = check(Block(), *calls, dtype=HALF, dynamic=True)
    kernels = kernels_of(compiled, *on_gpu(in_dtype(calls[0], HALF)))
    assert sum("in bulk" in text for text in kernels) == 3
