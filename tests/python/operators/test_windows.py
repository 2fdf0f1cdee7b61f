"""Convolution, pooling, padding and resizing, over grids of their settings and over sizes."""

import itertools
from functools import partial

import pytest
import torch
from agreement import assert_agrees, check, compiled
from checks import compile_fully
from torch.nn import functional


def test_transposed_convolution_for_each_relation_of_kernel_stride_and_padding():
    settings = [
        (kernel, stride, padding, extra, dilation)
        for kernel, stride, padding, dilation in itertools.product(
            (1, 2, 5), (1, 3), (0, 2), (1, 2)
        )
        for extra in {0, max(stride, dilation) - 1}
    ]

    def convolve(x, weight, bias):
        return [
            functional.conv_transpose1d(
                x, weight[..., :kernel], bias, stride, padding, extra, 2, dilation
            )
            for kernel, stride, padding, extra, dilation in settings
        ]

    check(convolve, torch.randn(2, 4, 7), torch.randn(4, 3, 5), torch.randn(6))


def test_pooling_for_each_way_that_a_window_meets_the_edge():
    settings = list(itertools.product((2, 3), (1, 2, 4), (0, 1), (False, True)))

    def pool(x):
        return [
            (
                functional.avg_pool2d(x, kernel, stride, padding, ceil_mode),
                functional.avg_pool2d(x, kernel, stride, padding, ceil_mode, False),
                functional.max_pool2d(x, kernel, stride, padding, (1, 2), ceil_mode, True),
            )
            for kernel, stride, padding, ceil_mode in settings
        ]

    check(pool, torch.randn(1, 2, 7, 8))


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_resizing_by_sizes_and_by_factors_that_they_round(mode):
    settings = [{"size": size} for size in ((1, 1), (7, 10), (3, 41), (21, 410))]
    settings += [{"scale_factor": factor} for factor in (0.5, 1.05, 1.5, 2, 2.05, 3, (1, 7))]
    if mode.startswith("bi"):
        settings += [{**setting, "align_corners": True} for setting in settings[:6]]
        settings += [{**setting, "antialias": True} for setting in settings[:7]]

    def resize(x):
        return [functional.interpolate(x, mode=mode, **setting) for setting in settings]

    check(resize, torch.randn(1, 2, 7, 10))


def needs(operation):
    return pytest.mark.skipif(not hasattr(torch.ops.aten, operation), reason="PyTorch lacks it")


@needs("_upsample_lanczos2d_aa")
def test_lanczos_resizing():
    def resize(x):
        settings = [{"size": size} for size in ((1, 1), (7, 23), (3, 41))] + [{"scale_factor": 0.7}]
        return [functional.interpolate(x, mode="lanczos", antialias=True, **s) for s in settings]

    check(resize, torch.randn(1, 2, 17, 23))


@needs("_upsample_inter_area2d")
def test_resizing_by_areas_that_shrinks_grows_or_does_both():
    def resize(x, settings):
        return [functional.interpolate(x, mode="inter-area", **setting) for setting in settings]

    settings = [{"size": size} for size in ((1, 1), (6, 7), (5, 20), (12, 49), (30, 9), (36, 63))]
    settings += [{"scale_factor": factor} for factor in (0.3, 0.5, 0.95, 1.01, 1.5, 3, (0.4, 2))]
    check(resize, torch.randn(1, 2, 12, 21), settings)
    optimized = compiled(resize, dynamic=True)
    for size in ((9, 31), (4, 30), (5, 20), (50, 1001)):
        assert_agrees(resize, optimized, [torch.randn(2, 3, *size), settings[2:3]])


def test_fractional_pooling_follows_its_random_numbers():
    def pool(x, samples):
        planar = partial(functional.fractional_max_pool2d, return_indices=True)
        return (
            planar(x[:, :, 0], (2, 3), (5, 4), _random_samples=samples[..., :2]),
            planar(x[0, :, 0], 2, (1, 7), _random_samples=samples[:1, :, 1:]),
            functional.fractional_max_pool3d(x, 2, (2, 4, 9), None, True, samples),
        )

    check(pool, torch.randn(2, 3, 5, 11, 14), torch.rand(2, 3, 3), exact=True)


ON_ANY_SIZE = {
    "transposed": lambda x: functional.conv_transpose2d(x, x[0, :, None, :3, :3], None, 2, 1, 1),
    "max_pool": partial(functional.max_pool2d, kernel_size=3, stride=2, ceil_mode=True),
    "avg_pool": partial(functional.avg_pool2d, kernel_size=3, stride=2, padding=1, ceil_mode=True),
    "adaptive_avg_pool": partial(functional.adaptive_avg_pool2d, output_size=(3, 5)),
    "adaptive_max_pool": partial(functional.adaptive_max_pool2d, output_size=3),
    "nearest": partial(functional.interpolate, scale_factor=2.0),
    "nearest_to_a_size": partial(functional.interpolate, size=(11, 20)),
    "bilinear": partial(functional.interpolate, scale_factor=1.5, mode="bilinear"),
    "reflect": partial(functional.pad, pad=(2, 1, 0, 3), mode="reflect"),
    "replicate": partial(functional.pad, pad=(2, -1, 0, 3), mode="replicate"),
    "circular": partial(functional.pad, pad=(2, 1, 0, 3), mode="circular"),
    "pad_to_a_multiple": lambda x: functional.pad(x, (0, -x.size(3) % 7)),
    "roll": lambda x: x.roll((-2, 3), (2, 3)),
    "slices": lambda x: x[..., -3:, 1::2].flip(3) + x[..., -1:, :1],
    "cumsum": lambda x: x.flatten(2).cumsum(2),
    "group_norm": partial(functional.group_norm, num_groups=2),
}


@pytest.mark.parametrize("name", ON_ANY_SIZE)
def test_symbolic_sizes_hold_beyond_the_traced_ones(name):
    def function(x):
        return ON_ANY_SIZE[name](x)

    optimized = compiled(function, dynamic=None)
    for height, width in ((8, 9), (10, 13), (11, 20), (6, 5), (15, 14), (23, 31)):
        assert_agrees(function, optimized, [torch.randn(2, 4, height, width)])


def test_an_empty_batch_is_resized():
    def resize(volume):
        parts = volume, volume[:, :, 0], volume[:, :, 0, 0]
        return [functional.interpolate(x, scale_factor=2.0) for x in parts]

    check(resize, torch.randn(0, 2, 1, 12, 1))


def test_an_infinity_reaches_only_the_outputs_of_a_transposed_convolution_that_see_it():
    def upsample(x, weight, bias):
        return [
            functional.conv_transpose2d(x, weight[..., :size, :size], bias, stride, padding)
            for size, stride, padding in [(3, 2, 0), (3, 2, 2), (1, 2, 0), (5, 3, 1), (4, 2, 1)]
        ]

    x, weight, bias = torch.randn(1, 4, 6, 6), torch.randn(4, 3, 5, 5), torch.randn(3)
    x[0, 1, 2, 3] = torch.inf
    expected = [y.float() for y in upsample(x.double(), weight.double(), bias.double())]
    assert not any(y.isnan().any() for y in expected)
    torch.testing.assert_close(compile_fully(upsample)(x, weight, bias), expected)
