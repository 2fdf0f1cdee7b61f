"""Every operation that PyTorch tags as Core ATen compiles, but for those that are listed here."""

import pytest
import torch
from agreement import check
from torch.nn import functional

from vitrify import _core, _torch

aten = torch.ops.aten

LEFT_TO_TORCH = {
    "random numbers": {"rand", "randn", "randperm"},
    "complex numbers": {"_fft_c2r", "_fft_r2c"},
    "sizes that depend on data": {"nonzero"},
    "`item`, which computes nothing and hands a number to Python": {"_local_scalar_dense"},
}


def statistics_in_training(x):
    mean, variance = x[0, :, 0, 0].clone(), x[0, :, 0, 1].abs()
    normed = aten._native_batch_norm_legit(x, None, None, mean, variance, True, 0.1, 1e-5)
    return normed, mean, variance


def convolution_gradients(x):
    weight, results = x[..., :3, :2].repeat(2, 1, 1, 1)[:, :2], []
    for transposed, extra in ((False, [0, 0]), (True, [1, 0])):
        settings = [2, 1], [1, 2], [1, 2], transposed, extra, 2
        gradient = torch.convolution(x, weight, None, *settings).sin()
        results += aten.convolution_backward(
            gradient, x, weight, [4], *settings, [True, True, True]
        )
    return results


def layer_norm_gradients(x):
    weight = x[0, 0, 0]
    y, mean, scale = aten.native_layer_norm(x, [7], weight, weight, 1e-5)
    return aten.native_layer_norm_backward(y, x, [7], mean, scale, weight, weight, [True] * 3)


def group_norm_gradients(x):
    weight, sizes = x[0, :, 0, 0].clone(), (2, 4, 42, 2)
    y, mean, scale = aten.native_group_norm(x, weight, weight, *sizes, 1e-5)
    return aten.native_group_norm_backward(y, x, mean, scale, weight, *sizes, [True] * 3)


def max_pool_gradient(x):
    window = [3, 2], [2, 1], [1, 1], [1, 1], True
    y, places = aten.max_pool2d_with_indices(x, *window)
    return aten.max_pool2d_with_indices_backward(y, x, *window, places)


def embedding_gradient(x):
    rows = (x[..., 0].abs() * 2).long().clamp(max=4)
    return [aten.embedding_dense_backward(x, rows, 5, 1, scaled) for scaled in (False, True)]


CALLS = {
    "_native_batch_norm_legit.default": statistics_in_training,
    "_pdist_forward.default": lambda x: [functional.pdist(x.view(8, 42), p) for p in (0, 1, 2, 3)],
    "adaptive_avg_pool1d.default": lambda x: aten.adaptive_avg_pool1d(x[0], [3]),
    "as_strided.default": lambda x: [
        aten.as_strided(x, [5, 3], [2, 9]) + 1,
        aten.as_strided(x.mT * 2, [4, 4], [1, 3], 7) + 1,
    ],
    "atan2.out": lambda x: torch.atan2(x, x.flip(0), out=torch.empty_like(x)),
    "avg_pool1d.default": lambda x: aten.avg_pool1d(x[0], [3], [2], [1]),
    "convolution_backward.default": convolution_gradients,
    "embedding_dense_backward.default": embedding_gradient,
    "max_pool2d_with_indices_backward.default": max_pool_gradient,
    "native_group_norm_backward.default": group_norm_gradients,
    "native_layer_norm_backward.default": layer_norm_gradients,
    "resize_.default": lambda x: aten.resize_(x * 2, [5, 6]) + 1,
    "sym_is_contiguous.default": lambda x: x + aten.sym_is_contiguous(x),
    "sym_numel.default": lambda x: x + aten.sym_numel(x),
    "sym_size.int": lambda x: x + aten.sym_size(x, 1),
    "sym_storage_offset.default": lambda x: x + aten.sym_storage_offset(x[1]),
    "sym_stride.int": lambda x: x + aten.sym_stride(x, 1),
    "var.dim": lambda x: aten.var.dim(x, [1], False),
}
"""For each operation that capture or a decomposition turns into others."""


def core_operations():
    names = (name.split(".") for name in _torch.operation_names())
    overloads = (parts[1:] for parts in names if parts[0] == "aten" and len(parts) == 3)
    return {
        f"{name}.{overload}"
        for name, overload in overloads
        if torch.Tag.core in getattr(getattr(getattr(aten, name), overload, None), "tags", ())
    }


def test_each_has_a_lowering_or_a_call_here():
    lowered = {name.removeprefix("aten.") for name in _core.supported_operations()}
    rest = core_operations() - lowered - CALLS.keys()
    assert {name.partition(".")[0] for name in rest} == set().union(*LEFT_TO_TORCH.values())


@pytest.mark.parametrize("name", CALLS)
def test_those_without_a_lowering_compile(name):
    if "max_pool2d_with_indices_backward" in name and torch.__version__ < "2.12":
        pytest.skip("PyTorch has no decomposition of it")
    call = torch.compiler.allow_in_graph(CALLS[name])
    check(lambda x: call(x), torch.randn(2, 4, 6, 7))


def test_gradients_of_average_pooling():
    def gradients(x):
        windows = [([3, 2], [2, 1], [1, 1], ceil, pad, None) for ceil in (0, 1) for pad in (0, 1)]
        return [
            aten._adaptive_avg_pool2d_backward(functional.adaptive_avg_pool2d(x, (3, 4)), x),
            *(aten.avg_pool2d_backward(aten.avg_pool2d(x, *w), x, *w) for w in windows),
        ]

    check(gradients, torch.randn(2, 4, 6, 7))
