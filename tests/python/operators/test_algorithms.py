"""Sizes at which the planner changes its algorithm. The plan must show that it did."""

import pytest
import torch
from checks import assert_runs_like_eager, compile_fully, relative_error
from torch import nn
from torch.nn import functional

from vitrify import _core


def stage(folder, name):
    return "".join(path.read_text() for path in sorted(folder.glob(f"*/*-{name}.txt")))


def error_of(compiled, model, x):
    with torch.no_grad():
        actual, expected = compiled(x), model(x)
    assert actual.stride() == expected.stride()
    return relative_error(actual, expected)


def convolutions(channels, filters, padding=1):
    return nn.Sequential(nn.Conv2d(channels, filters, 3, padding=padding), nn.ReLU()).eval()


@pytest.mark.parametrize(
    ("shape", "filters", "padding"),
    [
        ((1, 64, 28, 28), 64, 1),
        ((1, 67, 29, 23), 75, 1),
        ((3, 48, 13, 18), 96, 0),
        ((1, 64, 21, 22), 64, (2, 0)),
        ((1, 35, 97, 91), 47, 1),
        ((5, 32, 41, 43), 48, 1),
    ],
    ids=["even", "odd", "unpadded", "uneven padding", "many patches", "many in a batch"],
)
def test_winograd_agrees_with_eager(shape, filters, padding, tmp_path):
    model = convolutions(shape[1], filters, padding)
    assert error_of(compile_fully(model, debug=tmp_path), model, torch.randn(shape)) < 2e-5
    assert "winograd" in stage(tmp_path, "plan")


@pytest.mark.parametrize("traced", [(2, 20, 22), (2, 70, 75)], ids=["few patches", "many"])
def test_winograd_holds_at_sizes_far_from_the_traced_ones(traced, tmp_path):
    model = convolutions(48, 48)
    compiled = compile_fully(model, dynamic=True, debug=tmp_path)
    for batch, height, width in (traced, (3, 5, 7), (2, 3, 3), (2, 90, 61), (7, 16, 17)):
        assert error_of(compiled, model, torch.randn(batch, 48, height, width)) < 2e-5
    assert "winograd" in stage(tmp_path, "plan")


@pytest.mark.parametrize(
    "options", [{"extra_weight_memory": 0}, {"disabled_passes": ["winograd"]}, {"freeze": False}]
)
def test_winograd_can_be_turned_off(options, tmp_path):
    model = convolutions(64, 64)
    compiled = compile_fully(model, debug=tmp_path, **options)
    assert error_of(compiled, model, torch.randn(1, 64, 28, 28)) < 2e-6
    assert stage(tmp_path, "plan") and "winograd" not in stage(tmp_path, "plan")


@pytest.mark.parametrize("outlier", [1e3, 1e6, -3.4e38, float("inf"), float("nan")])
@pytest.mark.parametrize(
    ("shape", "filters", "scale", "form"),
    [
        ((1, 64, 29, 26), 75, 1, 1),
        ((1, 35, 97, 91), 47, 1, 1),
        ((1, 256, 10, 9), 256, 1, 0),
        ((1, 64, 15, 13), 64, 2, 2),
    ],
    ids=["few patches", "many", "small patches", "upsampled"],
)
def test_an_outlier_reaches_only_the_pixels_that_see_it(shape, filters, scale, form, outlier):
    torch.manual_seed(0)
    layer = nn.Conv2d(shape[1], filters, 3, padding=1).requires_grad_(False)
    layer.weight[::2, :, 1] = 0

    def model(x, weight=layer.weight, bias=layer.bias):
        return functional.conv2d(functional.interpolate(x, scale_factor=scale), weight, bias, 1, 1)

    x = torch.randn(shape)
    x[0, 5, 2, 2] = x[0, 9, -1, -1] = x[0, 0, 6, 0] = outlier
    compiled = compile_fully(model)
    runs = []
    ((plan, sizes, _),) = _core.time_runs(lambda: runs.append(compiled(x)))
    assert f"form {form}" in plan.ir(len(plan.describe(sizes)) - 1)
    exact = model(x.double(), layer.weight.double(), layer.bias.double())
    seen = model(x.double().abs(), layer.weight.abs().mean().double().expand_as(layer.weight), None)
    is_finite = exact.isfinite()
    torch.testing.assert_close(runs[0][~is_finite], exact[~is_finite].float(), equal_nan=True)
    assert ((runs[0] - exact).abs() <= 1e-5 * seen)[is_finite].all()


def test_winograd_sees_new_weights():
    model, x = convolutions(64, 64), torch.randn(1, 64, 28, 28)
    compiled = compile_fully(model)
    assert error_of(compiled, model, x) < 2e-5
    model.load_state_dict(convolutions(64, 64).state_dict())
    assert error_of(compiled, model, x) < 2e-5


@pytest.mark.parametrize("dynamic", [False, True])
def test_depthwise_convolution_with_rows_that_would_crowd_the_cache(dynamic):
    layers = [
        nn.Conv2d(channels, channels, kernel, stride, padding, groups=channels)
        for channels, kernel, stride, padding in ((128, 3, 1, 1), (256, 7, 2, 3), (384, 5, 1, 0))
    ]

    def model(x):
        return [layer(x[:, : layer.groups].relu()).tanh() for layer in layers]

    compiled = compile_fully(model, dynamic)
    for size in ((9, 11), (14, 7)):
        assert_runs_like_eager(compiled, model, torch.randn(2, 384, *size))


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int8], ids=str
)
def test_maps_whose_operands_lie_across_their_results(dtype):
    def model(x, y):
        last = x.contiguous(memory_format=torch.channels_last)
        return last, y.mT.contiguous(), (y + y.mT).relu(), x.permute(3, 1, 0, 2).contiguous() * 2

    compiled = compile_fully(model)
    for shape, side in (((2, 32, 16, 24), 64), ((3, 19, 7, 45), 131), ((2, 70, 3, 5), 9)):
        x, y = (torch.randint(-9, 9, size).to(dtype) for size in (shape, (side, side)))
        assert_runs_like_eager(compiled, model, x, y)


@pytest.mark.parametrize("dynamic", [False, True])
def test_attention_with_many_queries(dynamic, tmp_path):
    def attend(packed, mask):
        query, key, value = packed.unflatten(2, (3, 2, 24)).permute(2, 0, 3, 1, 4)
        return (
            functional.scaled_dot_product_attention(query, key, value, is_causal=True),
            functional.scaled_dot_product_attention(
                query, key[:, :1, 5:], value[:, :1, 5:], mask[:, 5:], enable_gqa=True
            ),
        )

    compiled = compile_fully(attend, dynamic, debug=tmp_path)
    for length in (1030, 257):
        mask = torch.rand(length, length) < 0.7
        assert_runs_like_eager(compiled, attend, torch.randn(2, length, 144), mask)
    assert "materialize(" in stage(tmp_path, "algorithms")
