"""Sizes that depend on data, compiled and saved."""

import pytest
import torch
from agreement import check
from torch.export import Dim
from torchvision import ops

import vitrify


def assigned(x):
    y = x.clone()
    y[x > 0] = x[x > 0] * 2
    return y


FUNCTIONS = {
    "nonzero": lambda x: (x > 0).nonzero() * 2,
    "mask": lambda x: x[x > 0].exp(),
    "rows": lambda x: x[x[:, 0] > 0].softmax(1) @ x.new_ones(3, 2),
    "masked_select": lambda x: x.masked_select(x[:, :1] > 0).sum(),
    "twice": lambda x: (y := x[x > 0])[y > 1].cumsum(0),
    "sorted": lambda x: x[x > 0].sort().values,
    "assigned": assigned,
    "unique": lambda x: x.round().unique(return_inverse=True, return_counts=True),
    "unique rows": lambda x: x.sign().unique(dim=0, return_inverse=True, return_counts=True),
    "consecutive": lambda x: x.sign().unique_consecutive(return_counts=True),
    "repeat_interleave": lambda x: x.repeat_interleave(x[:, 0].relu().mul(2).long(), 0),
    "bincount": lambda x: x.flatten().relu().long().bincount(minlength=1),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_compiled_and_saved(name):
    function, x = FUNCTIONS[name], torch.randn(9, 3)
    check(function, x)
    program = vitrify.export(function, (x,), dynamic_shapes=[{0: Dim("rows", min=1)}])
    for given in (x, -x.abs(), x.abs() + 1, torch.randn(1, 3), torch.randn(300, 3)):
        torch.testing.assert_close(program(given), function(given))


def boxes(count):
    corners = torch.rand(count, 2) * 20 - 2
    return torch.cat([corners, corners + torch.rand(count, 2) * 12], 1)


def test_non_maximum_suppression():
    def suppress(boxes, scores):
        return ops.nms(boxes, scores, 0.3)

    check(suppress, boxes(200), torch.rand(200))
    count = Dim("count", min=0)
    program = vitrify.export(suppress, (boxes(9), torch.rand(9)), dynamic_shapes=[{0: count}] * 2)
    for size in (0, 1, 500):
        given = boxes(size), torch.rand(size)
        assert torch.equal(program(*given), suppress(*given))


@pytest.mark.parametrize(("ratio", "aligned"), [(2, False), (-1, True), (-1, False)])
def test_roi_align(ratio, aligned):
    regions = torch.cat([torch.randint(2, (20, 1)), boxes(20)], 1)
    check(
        lambda x, regions: ops.roi_align(x, regions, (3, 2), 0.7, ratio, aligned),
        torch.randn(2, 5, 12, 15),
        regions,
    )


def test_deformable_convolution():
    def convolve(x, offsets, weight, bias, mask):
        settings = {"stride": (2, 1), "padding": (1, 0), "dilation": (1, 2)}
        return [
            ops.deform_conv2d(x, offsets, weight, bias, mask=m, **settings) for m in (mask, None)
        ]

    shapes = (2, 8, 9, 7), (2, 2 * 2 * 6, 5, 5), (6, 4, 3, 2), (6,), (2, 2 * 6, 5, 5)
    check(convolve, *map(torch.randn, shapes))
