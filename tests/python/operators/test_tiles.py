"""Seeded operations at sizes that cross vectors and tiles, which the database's samples do not."""

import random

import pytest
import torch
from agreement import check
from torch.nn import functional

SIZES = (1, 2, 3, 7, 8, 9, 16, 17, 24, 33, 64, 70)


def tensor(draw, dtype, *shape):
    """Its axes lie in memory in any order."""
    order = draw.sample(range(len(shape)), len(shape)) if draw.random() < 0.5 else range(len(shape))
    x = torch.empty_permuted(shape, tuple(order), dtype=dtype)
    return x.normal_() if dtype.is_floating_point else x.random_(0, 5)


def any_float(draw):
    return draw.choice([torch.float32] * 4 + [torch.float64, torch.bfloat16, torch.float16])


def convolution(draw):
    dtype, spatial = any_float(draw), draw.choice((1, 2, 2, 2, 3))
    groups = draw.choice((1, 1, 1, 2, 3, 19, 32))
    inputs, outputs = (draw.choice(SIZES if groups < 4 else (1, 1, 1, 2)) for _ in range(2))
    kernel = draw.choices((1, 2, 3, 5), k=spatial) if draw.random() < 0.6 else [3] * spatial
    stride, dilation = (draw.choices((1, 2, 3), (6, 2, 1), k=spatial) for _ in range(2))
    padding = [draw.randint(0, size // 2 + 1) for size in kernel]
    transposed = draw.random() < 0.25
    extra = [draw.randrange(step) if transposed else 0 for step in stride]
    pixels = [
        k * d + draw.randint(4, 60 // spatial**2 + 6) for k, d in zip(kernel, dilation, strict=True)
    ]
    channels = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    operands = (
        tensor(draw, dtype, draw.choice((1, 1, 3)), groups * inputs, *pixels),
        tensor(draw, dtype, *channels, *kernel) / (inputs * kernel[0] ** spatial) ** 0.5,
        tensor(draw, dtype, groups * outputs),
    )
    settings = (stride, padding, dilation, transposed, extra, groups)
    return lambda x, w, b: torch.convolution(x, w, b, *settings), operands


def matmul(draw):
    dtype = draw.choice([any_float(draw)] * 5 + [torch.int32, torch.int64, torch.int8])
    rows, depth, columns = draw.choices((*SIZES, 130, 517), k=3)
    batch = draw.choice(((), (), (3,), (2, 3)))
    left = tensor(draw, dtype, *draw.choice((batch, batch[1:])), rows, depth)
    right = tensor(draw, dtype, *draw.choice((batch, ())), depth, columns)
    return lambda a, b: a @ b, (left, right)


def attention(draw):
    dtype, (queries, keys) = any_float(draw), draw.choices((*SIZES, 130, 300), k=2)
    features, heads, sharing = draw.choice(SIZES), draw.choice((1, 3)), draw.choice((1, 2))
    query = torch.randn(2, queries, heads * sharing, features, dtype=dtype).transpose(1, 2)
    key, value = (torch.randn(2, heads, keys, features, dtype=dtype) for _ in range(2))
    mask = torch.rand(draw.choice(((queries, keys), (2, 1, 1, keys)))) < 0.5
    masks = draw.choice(((), (), (mask,), (mask.to(dtype),)))
    causal = not masks and draw.random() < 0.5

    def attend(*inputs):
        return functional.scaled_dot_product_attention(*inputs, is_causal=causal, enable_gqa=True)

    return attend, (query, key, value, *masks)


def reduction(draw):
    rank = draw.randint(1, 4)
    shape = draw.choices((*SIZES, 1000)[: 9 if rank > 2 else None], k=rank)
    dims = draw.sample(range(rank), draw.randint(1, rank))
    dtype = draw.choice([any_float(draw)] * 3 + [torch.int64, torch.uint8])

    def reduce(x):
        folds = x.sum(dims), x.amax(dims), x.argmin(dims[0]), (x > 3).any(dims), x.cumsum(dims[0])
        return folds, x.float().softmax(dims[0]), x.float().var(dims, correction=0)

    return reduce, (tensor(draw, dtype, *shape),)


def image(draw):
    groups, pixels = draw.choice((1, 2, 8)), draw.choices(SIZES[2:-2], k=2)
    x = tensor(draw, torch.float32, draw.choice((1, 2)), groups * draw.choice(SIZES[:7]), *pixels)
    steps = draw.choices(
        [
            lambda x: functional.max_pool2d(x, 3, 2, 1),
            lambda x: functional.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
            lambda x: functional.adaptive_avg_pool2d(x, (5, 4)),
            lambda x: functional.interpolate(x, scale_factor=2.0),
            lambda x: functional.interpolate(x, (9, 13), mode="bilinear"),
            lambda x: functional.pad(x, (1, 2, 0, 1), mode="replicate"),
            lambda x: functional.pad(x, (1, 0, 2, 1), value=0.5),
            lambda x: functional.group_norm(x, groups, eps=0.1),
            lambda x: functional.pixel_shuffle(x.repeat(1, 4, 1, 1), 2),
            lambda x: torch.cat([x, x.flip(3).tanh()], 1).roll(1, 2),
        ],
        k=3,
    )
    return lambda x: steps[2](steps[1](steps[0](x))), (x,)


SEEDS = [*range(5), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(5, 40))]


@pytest.mark.sweep
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("make", [convolution, matmul, attention, reduction, image])
def test_agrees_with_eager(make, seed):
    function, inputs = make(random.Random(seed))
    check(function, *inputs, dynamic=make is not convolution and seed % 4 == 3)


def test_bools_multiply_if_there_is_nothing_to_sum():
    check(
        torch.matmul, torch.ones(2, 4, 0, dtype=torch.bool), torch.ones(2, 0, 3, dtype=torch.bool)
    )
