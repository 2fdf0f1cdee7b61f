"""Products of random sizes, each in whatever tile it gets. A card also shows faults of ptxas."""

import random

import pytest
import standin_control
import torch
import torch.nn.functional as F
from gpu_checks import GPU, assert_near, compile_on_gpu, in_dtype

pytestmark = [pytest.mark.slow, pytest.mark.caching, pytest.mark.usefixtures("no_gradients")]


def attention(draw, scale):
    depth = draw.choice([8, 16, 32, 40, 48, 64, 64, 72, 80, 96, 112, 128, 128, 160, 256, 512])
    columns = depth if draw.random() < 0.8 else draw.choice([32, 64, 128, 192, 256])
    queries, keys = (
        draw.choice([draw.randint(1, 40 * scale), 32 * draw.randint(1, 2 * scale)]) for _ in "qk"
    )
    heads, mask = draw.randint(1, scale), draw.choice(["none", "none", "causal", "keys", "both"])
    shapes = [(2, heads, *sizes) for sizes in ((queries, depth), (keys, depth), (keys, columns))]
    shapes += {"keys": [(2, 1, 1, keys)], "both": [(1, heads, queries, keys)]}.get(mask, [])
    return lambda *x: F.scaled_dot_product_attention(*x, is_causal=mask == "causal"), shapes


def layer(draw, scale):
    rows, depth, columns = (draw.choice([1, 8, 32]) * draw.randint(1, 8 * scale) for _ in "mkn")
    shapes = (rows, depth), (columns, depth), (columns,)
    return lambda *x: F.linear(*x).relu(), shapes


def convolution(draw, scale):
    channels, filters = (draw.choice([1, 8, 64]) * draw.randint(1, 5) for _ in "cf")
    taps, stride, padding = draw.choice([1, 3, 5]), draw.randint(1, 2), draw.randint(0, 2)
    image = draw.randint(1, 3), channels, *(draw.randint(5, 4 * scale + 5) for _ in "hw")
    shapes = image, (filters, channels, taps, taps)
    return lambda x, weight: F.conv2d(x, weight, None, stride, padding), shapes


@pytest.mark.parametrize("seed", range(600))
def test_it_gives_the_answer_of_float64(seed):
    draw = random.Random(seed)
    make = draw.choice([attention, attention, attention, layer, convolution])
    function, shapes = make(draw, 2 if standin_control.is_active() else 24)
    dtype = draw.choice([torch.float16, torch.bfloat16])
    inputs = [torch.randn(shape, device=GPU).to(dtype) for shape in shapes]
    if draw.random() < 0.2:
        for each in inputs[: 3 if make is attention else 1]:
            torch._dynamo.maybe_mark_dynamic(each, each.dim() - 2)
    actual = compile_on_gpu(function)(*inputs)
    assert_near(actual, function(*in_dtype(inputs, torch.float64)))
