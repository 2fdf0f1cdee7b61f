"""Positions must be eager's too, among ties and NaNs."""

import math

import pytest
import torch
from agreement import assert_agrees, check, compiled


def with_ties(dtype, *shape):
    x = torch.randint(-4, 5, shape).to(dtype)
    if dtype.is_floating_point:
        for special in (math.nan, math.inf, -math.inf, -0.0):
            x[torch.rand(shape) < 0.02] = special
    return x


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64, torch.uint8], ids=str)
def test_sorts_and_selections(dtype):
    def order(x):
        sorts = x.sort(), x.sort(0, True), x.sort(stable=True, dim=1), x.argsort(descending=True)
        # A few of many and many of few take different algorithms in eager.
        selections = [
            x.topk(k, -1, largest, ordered)
            for k, largest, ordered in ((1, True, True), (3, False, True), (4, True, False))
        ]
        return sorts, selections, x.topk(150), x.topk(40, sorted=False), x.topk(2, 1), x.topk(0)

    check(order, with_ties(dtype, 3, 5, 300), exact=True)


def test_long_vectors_of_integers():
    def order(x):
        return x.argsort(), x[1:].argsort(), x.argsort(descending=True), x.to(torch.int8).argsort()

    check(order, with_ties(torch.int64, 32768), exact=True)


def test_bools_and_scalars():
    check(
        lambda x, y: (x.sort(), y.sort(), y.topk(1), y.median(0)),
        torch.rand(40) < 0.5,
        torch.ones(()),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32], ids=str)
def test_medians_and_ranks(dtype):
    def middles(x):
        return (
            (x.median(), x[0].median(), x.median(0), x.median(1, keepdim=True)),
            (x.nanmedian(), x.nanmedian(1).values, x.kthvalue(7).values, x.kthvalue(20).values),
        )

    x = with_ties(dtype, 9, 20)
    x[0] = x[0].nan_to_num()
    if dtype.is_floating_point:
        x[1] = math.nan
    check(middles, x, exact=True)


def test_the_length_and_the_count_may_change():
    def order(x, k):
        return x.sort(), x.topk(k), x.median(1)

    optimized = compiled(order, dynamic=True)
    for length, k in ((9, 3), (700, 5), (40, 40)):
        assert_agrees(order, optimized, [with_ties(torch.float32, 4, length), k], exact=True)
