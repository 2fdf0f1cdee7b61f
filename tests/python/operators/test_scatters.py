"""Writes at indices, and through views."""

import math

import pytest
import torch
from agreement import assert_agrees, check, compiled
from checks import assert_runs_like_eager, compile_fully
from torch.nn import functional

DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.bool]


def whole_numbers(dtype, *shape):
    """Their sums are exact, in whatever order."""
    return torch.randint(-3, 4, shape).to(dtype)


def assigned(x, index, values):
    x = x.clone()
    x[index] = values
    return x


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_index_put_in_each_form(dtype):
    def put(x, i, j, repeated):
        every = slice(None)
        return (
            assigned(x, i, x[:3]),
            assigned(x, (every, i), x[0, 0]),
            assigned(x, (i, every, j.int()), x[:3, :, 0]),
            assigned(x, (every, i[:, None], j), 1),
            assigned(x, i[0], x[1]),
            assigned(x, i[:0], x[:0]),
            x.index_put((repeated, repeated.flip(0)), x[0, 0], accumulate=True),
        )

    indices = torch.tensor([[3, -1, 0], [-19, 7, 18]])
    check(put, whole_numbers(dtype, 5, 6, 19), *indices, torch.randint(-5, 5, (40,)), exact=True)


def test_a_mask_takes_one_value_or_one_for_each_true_element():
    def put(x, mask, rows):
        return (
            assigned(x, x > 0, 0.5),
            assigned(x, mask, rows[0]),
            assigned(x, (slice(None), mask[0]), x[:, :1]),
            assigned(x, mask, rows),
            x.index_put((mask,), rows, accumulate=True),
            x.masked_scatter(mask[..., None], rows),
        )

    mask = torch.rand(9, 11) < 0.4
    inputs = [torch.randn(9, 11, 5), mask, torch.randn(int(mask.sum()), 5)]
    optimized = compiled(put)
    assert_agrees(put, optimized, inputs, exact=True)
    for wrong in (torch.ones_like(mask), torch.zeros_like(mask)):
        with pytest.raises(RuntimeError):
            optimized(inputs[0], wrong, inputs[2])


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32], ids=str)
def test_each_reduction_with_and_without_the_old_value(dtype):
    def reduce(x, index, source):
        return [
            (
                x.scatter_reduce(1, index, source, how, include_self=own),
                how != "sum" and x.index_reduce(1, index[0], source[:4, :9], how, include_self=own),
            )
            for how in ("sum", "prod", "mean", "amax", "amin")
            for own in (True, False)
        ]

    x, source = whole_numbers(dtype, 4, 7), whole_numbers(dtype, 5, 10)
    if dtype.is_floating_point:
        x[0, 1] = source[1, 2] = math.nan
    check(reduce, x, torch.randint(7, (3, 9)), source, exact=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_many_updates_of_few_elements(dynamic):
    def count(x, index, source):
        return (
            x.index_add(0, index, source, alpha=2),
            x.scatter_add(0, index[:, None].expand_as(source), source),
            x.scatter(0, index[:, None].expand_as(source), source),
            x.put(index, source[:, 0], accumulate=True),
        )

    x, source = whole_numbers(torch.float32, 5, 70), whole_numbers(torch.float32, 3000, 70)
    check(count, x, torch.randint(5, (3000,)), source, exact=True, dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [False, True])
def test_writes_through_views_of_views(dynamic):
    def write(x, y, i):
        x = x.clone()
        x[1:, 2:5] = y[:3]
        x[2, 1::2][1] += y[0]
        x[1, 1:-1:2].index_copy_(0, i, y[:2])
        x[0].index_fill_(1, i, 7)
        x[-1].t()[i] = x[0, :, :2].t().clone()
        x.view(-1)[5:9] = y[0, :4]
        x.diagonal(1, 1, 2).mul_(2)
        return x

    x, y = torch.randn(4, 9, 17), torch.randn(5, 17)
    check(write, x, y, torch.tensor([2, 0]), exact=True, dynamic=dynamic)


def into_a_window(x, i):
    x = x.clone()
    x[1:4].index_fill_(0, i, 1)
    return x


WRITES = {
    "index_put": (lambda x, i: x.index_put((i,), x[0]), -5, 4),
    "index_copy": (lambda x, i: x.index_copy(0, i, x[:3]), 0, 4),
    "index_add": (lambda x, i: x.index_add(0, i, x[:3]), 0, 4),
    "scatter": (lambda x, i: x.scatter(0, i[:, None], 2.0), 0, 4),
    "put": (lambda x, i: x.put(i, x[0]), -15, 14),
    "window": (into_a_window, -3, 2),
}


@pytest.mark.parametrize("name", WRITES)
def test_an_index_out_of_range_raises(name):
    write, lowest, highest = WRITES[name]
    function, x = compiled(write), torch.randn(5, 3)
    for bad in (highest + 1, lowest - 1, 2**40, -(2**63)):
        index = torch.tensor([0, bad, 1])
        with pytest.raises((IndexError, RuntimeError)) as eager:
            write(x, index)
        with pytest.raises(eager.type):
            function(x, index)
    index = torch.tensor([lowest, highest, 1])
    assert torch.equal(function(x, index), write(x, index))


def test_bags_that_are_empty_padded_or_hold_nan():
    def bags(weight, indices, offsets, scales):
        plain = [
            functional.embedding_bag(indices, weight, offsets[:-1], mode=mode, padding_idx=padding)
            for mode in ("sum", "mean", "max")
            for padding in (None, 2)
        ]
        scaled = functional.embedding_bag(
            indices,
            weight,
            offsets,
            mode="sum",
            per_sample_weights=scales,
            include_last_offset=True,
        )
        return plain, scaled, functional.embedding_bag(indices.view(3, 3), weight)

    weight = torch.randn(6, 19)
    weight[5, 3] = math.nan
    indices, offsets = (
        torch.tensor([0, 5, 2, 2, 5, 1, 2, 3, 3]),
        torch.tensor([0, 0, 3, 4, 6, 9, 9]),
    )
    check(bags, weight, indices, offsets, torch.randn(9))


@pytest.mark.parametrize("dynamic", [False, True])
def test_folding_and_unpooling_undo_their_windows(dynamic):
    def undo(x):
        window = {"kernel_size": (2, 3), "dilation": (2, 1), "padding": (1, 2), "stride": (1, 2)}
        pooled, places = functional.max_pool2d(x, 2, return_indices=True)
        return (
            functional.fold(functional.unfold(x, **window), x.shape[2:], **window),
            functional.max_unpool2d(pooled, places, 2),
        )

    check(undo, torch.randn(2, 3, 8, 10), dynamic=dynamic)


def test_a_histogram_takes_both_ends_of_its_range():
    x = torch.cat([torch.randn(500) * 3, torch.arange(-3.0, 9), torch.tensor([math.nan, math.inf])])
    check(lambda x: (x.histc(8, 0, 7), x.double().histc(5, -2.5, 0.1)), x, exact=True)


def test_repeats_must_add_up_to_the_size_that_was_promised():
    def repeat(x, repeats):
        return x.repeat_interleave(repeats, 0, output_size=6)

    optimized, x = compiled(repeat), torch.randn(4, 3)
    for repeats in ([1, 2, 0, 3], [0, 0, 6, 0]):
        assert_agrees(repeat, optimized, [x, torch.tensor(repeats)], exact=True)
    for repeats in ([1, 1, 1, 1], [2, 2, 2, 2], [4, -1, 2, 1]):
        with pytest.raises(RuntimeError):
            optimized(x, torch.tensor(repeats))


def test_indices_beyond_the_last_offset_count_as_they_do_in_eager():
    def bags(weights, indices, offsets):
        return [
            functional.embedding_bag(
                indices, weight, offsets, mode=mode, include_last_offset=True, padding_idx=padding
            )
            for weight in weights
            for mode in ("sum", "mean", "max")
            for padding in (None, 0)
        ]

    weights = [torch.randn(6, 3), torch.randn(3, 6).T, torch.randn(6, 3).double()]
    inputs = weights, torch.tensor([1, 2, 3, 0, 5]), torch.tensor([0, 1, 3])
    assert_runs_like_eager(compile_fully(bags), bags, *inputs)
