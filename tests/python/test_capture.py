"""Most graphs reach ATen without AOTAutograd. The rest go through it. Both give eager's answers."""

import pytest
import torch
from checks import assert_same, compile_fully
from torch import nn

from vitrify._torch import aot


def write_to_a_temporary(x):
    y = x + 1
    before = y * 2
    y.relu_().mul_(3)
    return before, y


def write_through_views(x):
    y = x + 1
    row, columns = y[1], y[:, 2:]
    y[0] = 5
    row += 1
    columns[:, ::2] *= row[0]
    return y * 1, row + 0, columns.sum()


def read_a_view_after_a_write(x):
    y = x + 1
    turned = y.T[1:]
    y.neg_()
    return turned + 1


def write_to_a_reshaped_result(x):
    return (x + 1).view(-1).add_(2).view(2, -1)


def write_keeps_its_type_and_layout(x):
    y = x.T.clone()
    y += torch.ones(y.shape, dtype=torch.float64)
    return y


def results_that_share_memory(x):
    y = x + 1
    return y, y[1:], y.T


def several_results(x):
    first, second = x.chunk(2, 1)
    return (first * second).max(1), nn.functional.layer_norm(x, x.shape[1:])


def one_tensor_twice(x):
    return x * x, x * (x + 1), torch.where(x > 0, x, x)


def numbers_that_compare_equal(x):
    counts = (x * 4).long()
    return counts + 1, counts + 1.0, counts + True, 1 / (x * 0.0), 1 / (x * -0.0)


def under_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        low = x.round() @ x.round().T
    return low, x.round() @ x.round().T


def product_with_two_batch_axes(x):
    heads = x.view(2, 2, -1, 3).sin()
    return (heads @ heads.mT).softmax(-1)


def pooling_channels_last(x):
    image = torch.stack([x, x.sin(), x.cos()], -1)[None].permute(0, 3, 1, 2)
    return nn.functional.adaptive_avg_pool2d(image, 1)


def write_to_an_input(x):
    return x.add_(1) * 2


def view_of_an_input(x):
    return x[1:], x + 1


def read_after_a_write_to_a_reshaped_view(x):
    y = x + 1
    y.view(-1)[3:7] = 0
    return y


def change_of_shape_in_place(x):
    return (x + 1).unsqueeze_(0) * 2


DIRECT = [
    write_to_a_temporary,
    write_through_views,
    read_a_view_after_a_write,
    write_to_a_reshaped_result,
    results_that_share_memory,
    several_results,
    one_tensor_twice,
    numbers_that_compare_equal,
    under_autocast,
    product_with_two_batch_axes,
    pooling_channels_last,
]
OTHERS = [
    write_keeps_its_type_and_layout,
    write_to_an_input,
    view_of_an_input,
    read_after_a_write_to_a_reshaped_view,
    change_of_shape_in_place,
]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("function", DIRECT + OTHERS, ids=lambda function: function.__name__)
def test_either_way_gives_eagers_answer(function, dynamic, monkeypatch, no_gradients):
    calls, capture = [], aot.capture
    monkeypatch.setattr(aot, "capture", lambda *a, **k: calls.append(1) or capture(*a, **k))
    ours = torch.randn(4, 6)
    theirs = ours.clone()
    assert_same((compile_fully(function, dynamic)(ours), ours), (function(theirs), theirs))
    assert bool(calls) == (function in OTHERS)


def test_results_share_memory_as_in_eager(no_gradients):
    whole, rows, turned = compile_fully(results_that_share_memory)(torch.randn(4, 6))
    whole.zero_()
    assert not rows.any() and not turned.any()
