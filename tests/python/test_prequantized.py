"""Models that torchao or PT2E has quantized run on their codes, and match their own results."""

import re

import pytest
import torch
from checks import assert_runs_like_eager, compile_fully, relative_error
from footprint import prepared_bytes
from torch import nn
from torch.nn import functional
from torchao import quantization as ao
from torchao.quantization.pt2e import quantize_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

import vitrify

ops = torch.ops.quantized_decomposed
INT8 = -128, 127, torch.int8
UINT8 = 0, 255, torch.uint8


@pytest.fixture
def run(tmp_path):
    """Checks a model against itself. Gives the first line of each product, and the bytes kept."""

    def check(model, *inputs, dynamic=None):
        before = prepared_bytes()
        with torch.no_grad():
            actual = compile_fully(model, dynamic, debug=tmp_path)(*inputs)
            assert relative_error(actual, model(*inputs)) < 1e-5
        (plan,) = tmp_path.glob("*/*-plan.txt")
        products = re.findall(r"\btile\b.*", plan.read_text())
        assert products
        return products, vitrify.statistics().prepared_bytes - before

    return check


def are_integer(products):
    return all(" dot" in line for line in products)


def assert_kept_as_bytes(kept, weights):
    """In float32 it would be four times as many. Scales, sums and padding are the rest."""
    assert weights <= kept < 1.5 * weights


TORCHAO = {
    "weights": ao.Int8WeightOnlyConfig(set_inductor_config=False),
    "weights_per_tensor": ao.Int8WeightOnlyConfig(
        granularity=ao.PerTensor(), set_inductor_config=False
    ),
    "weights_in_groups": ao.Int8WeightOnlyConfig(
        granularity=ao.PerGroup(64), set_inductor_config=False
    ),
    "dynamic": ao.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False),
    "dynamic_asymmetric": ao.Int8DynamicActivationInt8WeightConfig(
        act_mapping_type=ao.MappingType.ASYMMETRIC, set_inductor_config=False
    ),
}


@pytest.mark.parametrize("name", TORCHAO)
def test_torchao(run, name):
    model = nn.Sequential(nn.Linear(256, 128), nn.ReLU()).eval()
    ao.quantize_(model, TORCHAO[name])
    products, kept = run(model, torch.randn(2, 5, 256))
    assert are_integer(products) == name.startswith("dynamic")
    assert_kept_as_bytes(kept, 256 * 128)


def test_torchao_weights_follow_a_new_state():
    first, second = (nn.Sequential(nn.Linear(64, 32)) for _ in range(2))
    for model in (first, second):
        ao.quantize_(model, TORCHAO["weights"])
    compiled, x = compile_fully(first), torch.randn(3, 64)
    assert_runs_like_eager(compiled, first, x)
    first.load_state_dict(second.state_dict())
    assert_runs_like_eager(compiled, second, x)


def by_pt2e(model, x, **settings):
    quantizer = x86.X86InductorQuantizer()
    quantizer.set_global(x86.get_default_x86_inductor_quantization_config(**settings))
    prepared = quantize_pt2e.prepare_pt2e(
        torch.export.export(model.eval(), (x,)).module(), quantizer
    )
    with torch.no_grad():
        prepared(x)
    return quantize_pt2e.convert_pt2e(prepared)


@pytest.mark.parametrize("is_dynamic", [False, True], ids=["static", "dynamic"])
def test_pt2e_linear(run, is_dynamic):
    x = torch.randn(7, 256)
    model = by_pt2e(nn.Sequential(nn.Linear(256, 128), nn.ReLU()), x, is_dynamic=is_dynamic)
    products, kept = run(model, x)
    assert are_integer(products)
    assert_kept_as_bytes(kept, 256 * 128)


def test_pt2e_convolutions(run):
    layers = nn.Conv2d(32, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 64, 1)
    x = torch.randn(1, 32, 6, 6)
    products, kept = run(by_pt2e(nn.Sequential(*layers), x), x)
    assert len(products) == 2 and are_integer(products)
    assert_kept_as_bytes(kept, 64 * 32 * 9 + 64 * 64)


class Quantized(nn.Module):
    """A layer as PT2E spells it, with zero points on both sides that are not zero."""

    def __init__(self, layer, shape, is_dynamic):
        super().__init__()
        self.layer, self.is_dynamic = layer, is_dynamic
        self.codes = nn.Buffer(torch.randint(-128, 128, shape, dtype=torch.int8))
        self.scales = nn.Buffer(torch.rand(shape[0]) / 100)
        self.zeros = nn.Buffer(torch.randint(-20, 20, shape[:1]))
        self.bias = nn.Buffer(torch.randn(shape[0]))

    def forward(self, x):
        if self.is_dynamic:
            grid = ops.choose_qparams.tensor(x, 0, 255, 1e-6, torch.uint8)
            x = ops.quantize_per_tensor.tensor(x, *grid, *UINT8)
            x = ops.dequantize_per_tensor.tensor(x, *grid, *UINT8)
        else:
            x = ops.quantize_per_tensor(x, 0.03, -9, *INT8)
            x = ops.dequantize_per_tensor(x, 0.03, -9, *INT8)
        weights = ops.dequantize_per_channel(self.codes, self.scales, self.zeros, 0, *INT8)
        return self.layer(x, weights, self.bias)


@pytest.mark.parametrize("is_dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize(
    ("layer", "weights", "x"),
    [
        (functional.linear, (19, 45), (3, 2, 45)),
        (lambda *args: functional.conv2d(*args, 2, (1, 2), 1, 2), (6, 16, 3, 3), (2, 32, 7, 5)),
    ],
    ids=["linear", "convolution"],
)
def test_zero_points_keep_the_integer_product(run, layer, weights, x, is_dynamic):
    products, _ = run(Quantized(layer, weights, is_dynamic), torch.randn(x), dynamic=is_dynamic)
    # The offsets of the images are convolved apart, as floats with one channel to a group.
    assert sum(" dot" in line for line in products) == 1


class ByHand(nn.Module):
    def __init__(self, scales):
        super().__init__()
        self.codes = nn.Buffer(torch.randint(-128, 128, (128, 256), dtype=torch.int8))
        self.scales = nn.Buffer(torch.rand(scales))

    def forward(self, x):
        return functional.linear(x, self.scales * self.codes.float())


def test_weights_that_are_scaled_by_hand_stay_bytes(run):
    assert_kept_as_bytes(run(ByHand((128, 1)), torch.randn(3, 256))[1], 128 * 256)


def test_a_scale_for_each_element_is_multiplied_ahead(run):
    assert run(ByHand((128, 256)), torch.randn(3, 256))[1] == 4 * 128 * 256


def every_operation(x, scales, zeros):
    results = []
    for grid in (INT8, UINT8, (-1000, 1000, torch.int16), (-(2**20), 2**20, torch.int32)):
        codes = ops.quantize_per_tensor(x, 0.02, 3, *grid)
        results += [codes, ops.dequantize_per_tensor(codes, 0.02, 3, *grid)]
        for each in (scales, scales.double()):
            codes = ops.quantize_per_channel(x, each, zeros, 0, *grid)
            results += [codes, ops.dequantize_per_channel(codes, each, zeros, 0, *grid)]
    for choose in (ops.choose_qparams.tensor, ops.choose_qparams_symmetric.tensor):
        for data in (x, x.abs() + 1, x * 0, x.bfloat16()):
            for low, high, dtype in (INT8, UINT8):
                results += choose(data, low, high, 1e-5, dtype)

    grid = ops.choose_qparams_per_token_asymmetric(x, torch.int8)
    codes = ops.quantize_per_token(x, *grid, *INT8)
    results += [*grid, codes, ops.dequantize_per_token(codes, *grid, *INT8, torch.float32)]
    scales, zeros = scales[:, None].repeat(1, 4), zeros[:, None].repeat(1, 4)
    codes = ops.quantize_per_channel_group(x, scales, zeros, *INT8, 16)
    results.append(codes)
    # Eager subtracts zero points of int8 in int8, where they wrap.
    for points in (zeros, zeros.to(torch.int8), None):
        results.append(
            ops.dequantize_per_channel_group(codes, scales, points, *INT8, 16, torch.float32)
        )
    return results


def test_each_operation_gives_eagers_values():
    x = torch.randn(5, 64) * 2
    x[0, :32] = torch.arange(-16, 16) * 0.01  # Every other one is close to a tie.
    inputs = x, torch.rand(5) / 50 + 0.01, torch.randint(1, 30, (5,))
    assert_runs_like_eager(compile_fully(every_operation), every_operation, *inputs)


def tiny_bert():
    from transformers import BertConfig, BertModel

    config = BertConfig(
        vocab_size=99,
        hidden_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=128,
    )
    return BertModel(config).eval()


@pytest.mark.parametrize("name", ["weights", "dynamic"])
def test_a_transformer_from_torchao_with_symbolic_sizes(name):
    model, ids = tiny_bert(), torch.randint(99, (2, 9))
    with torch.no_grad():
        original = model(ids).last_hidden_state
        ao.quantize_(model, TORCHAO[name])
        expected = model(ids).last_hidden_state
        actual = compile_fully(model, dynamic=True)(ids).last_hidden_state
    # An activation that rounds the other way is off by a whole step, which later layers spread.
    bound = relative_error(expected, original) if name == "dynamic" else 1e-5
    assert relative_error(actual, expected) < bound
