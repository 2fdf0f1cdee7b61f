"""Each scheme against its definition."""

import warnings

import eager_schemes as eager
import pytest
import torch
import torch.nn.functional as F
from checks import compile_fully
from eager_schemes import decibels, layers, schemes
from torch import nn

import vitrify
from vitrify.schemes import SCHEMES

SAME = 65
"""In decibels. It allows a rounding that goes the other way, and no other scheme."""


class Apart(nn.ModuleList):
    """Layers that each have an input of their own, so that one compile tests them all."""

    def forward(self, *inputs):
        return [layer(x) for layer, x in zip(self, inputs, strict=True)]


def assorted():
    """Few rows and many; depths of whole groups, of short ones, and odd; rows of zeros."""
    model = Apart([nn.Linear(576, 40), nn.Linear(131, 19, bias=False), nn.Linear(3, 1)])
    model[0].weight[5] = 0
    inputs = torch.randn(2, 7, 576), torch.randn(1, 131), torch.randn(4, 3)
    inputs[0][1, 2] = 0
    return model, inputs


def check_against_eager(scheme, model, inputs, **options):
    results = compile_fully(model, quantization=scheme, calibration=[inputs], **options)(*inputs)
    for layer, x, result in zip(model, inputs, results, strict=True):
        expected = eager.linear(scheme, x, layer.weight, [x], options.get("sparsify", False))
        assert decibels(result, expected + (0 if layer.bias is None else layer.bias)) > SAME


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_scheme_matches_its_definition(scheme):
    check_against_eager(scheme, *assorted())
    assert schemes() == {"0": scheme, "1": scheme, "2": scheme}


@pytest.mark.parametrize("scheme", [None, "int8wo", "int8dq", "int8sq"])
def test_sparsity_keeps_the_larger_two_of_four_and_warns(scheme):
    with pytest.warns(vitrify.AccuracyWarning, match="not trained") as caught:
        check_against_eager(scheme, *assorted(), sparsify=True)
    assert len([w for w in caught if w.category is vitrify.AccuracyWarning]) == 1
    assert set(schemes().values()) == {f"{scheme}+2:4" if scheme else "2:4"}


def test_weights_that_are_sparse_already_lose_nothing():
    layer = nn.Linear(70, 33, bias=False)
    layer.weight.copy_(eager.prune(layer.weight) * (torch.rand(33, 70) > 0.3))
    with warnings.catch_warnings():
        warnings.simplefilter("error", vitrify.AccuracyWarning)
        assert torch.equal(compile_fully(layer, sparsify=True)(torch.eye(70)), layer.weight.T)
    assert layers()[0].scheme == "2:4"


def decoded(scheme, weights):
    """The weights as the compiled layer holds them."""
    layer = nn.Linear(*reversed(weights.shape), bias=False)
    layer.weight.copy_(weights)
    return compile_fully(layer, quantization=scheme)(torch.eye(weights.shape[1])).T


def assert_same_codes(actual, expected):
    """Neighbouring codes lie thousands of times further apart than this."""
    assert ((actual - expected).abs() <= 1e-6 * expected.abs().amax(1, keepdim=True)).all()


def test_int8_codes_are_torchaos():
    quantization = pytest.importorskip("torchao.quantization")
    layer = nn.Linear(256, 200, bias=False)
    ours = decoded("int8wo", layer.weight)
    quantization.quantize_(layer, quantization.Int8WeightOnlyConfig())
    assert_same_codes(ours, layer.weight.dequantize())


@pytest.mark.parametrize("group", [32, 64, 128])
def test_int4_codes_are_torchaos(group):
    utils = pytest.importorskip("torchao.quantization.utils")
    weights = torch.randn(200, 256)
    factors = utils.get_groupwise_affine_qparams(weights, 4, group, dtype=torch.float32)
    primitives = pytest.importorskip("torchao.quantization.quant_primitives")
    arguments = (1, group), *factors, torch.int32, 0, 15
    codes = primitives._quantize_affine_tinygemm(weights, *arguments)
    expected = primitives._dequantize_affine_tinygemm(codes, *arguments)
    assert_same_codes(decoded(f"int4wo-{group}", weights), expected)


def test_fp8_codes_are_those_of_pytorchs_cast():
    weights = torch.randn(200, 256) * torch.logspace(-6, 0, 256)
    torch.testing.assert_close(decoded("fp8wo", weights), eager.fp8(weights), rtol=1e-6, atol=0)


def test_fp6_codes_are_torchaos():
    kernels = pytest.importorskip("torchao.prototype.mx_formats.kernels")
    weights = torch.randn(200, 256) * torch.logspace(-3, 0, 256)
    scale = weights.abs().amax(1, keepdim=True) / 28
    codes = kernels.f32_to_f6_e3m2_unpacked(weights / scale)
    expected = kernels.f6_e3m2_unpacked_to_f32(codes) * scale
    torch.testing.assert_close(decoded("fp6", weights), expected, rtol=1e-6, atol=0)


def test_fp8_activations_are_those_of_pytorchs_cast():
    values = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (values[1:] + values[:-1]) / 2
    x = torch.cat([values, ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2)])
    x = torch.stack([x, -x], 1)
    layer = nn.Linear(2, 2, bias=False)
    layer.weight.copy_(448 * torch.eye(2))
    result = compile_fully(layer, quantization="fp8dq")(x)
    assert torch.equal(result, 448 * x.to(torch.float8_e4m3fn).float())


@pytest.mark.parametrize("scheme", ["int8dq", "int8sq"])
def test_convolutions_are_quantized_after_their_batch_norms_fold(scheme):
    norm = nn.BatchNorm2d(24).eval()
    norm.weight.normal_()
    norm.running_mean.normal_()
    model = Apart(
        [
            nn.Sequential(nn.Conv2d(19, 24, 3, stride=2, padding=1), norm),
            nn.Conv1d(32, 6, 2, groups=2),
            nn.Conv2d(32, 32, 3, groups=32),
            nn.Conv2d(3, 8, 3),
        ]
    )
    inputs = [torch.randn(2, 19, 9, 8), torch.randn(3, 32, 5) * torch.rand(32, 1)]
    inputs += [torch.randn(1, 32, 4, 4), torch.randn(1, 3, 4, 4)]
    results = compile_fully(model, quantization=scheme, calibration=[inputs])(*inputs)
    assert schemes() == {"0.0": scheme, "1": scheme}

    for layer, x, result, after in zip(
        [model[0][0], model[1]], inputs, results, [norm, nn.Identity()], strict=False
    ):
        weights, spatial = layer.weight, (1,) * (x.dim() - 2)
        if scheme == "int8dq":
            x = eager.int8(x.flatten(1)).view_as(x)
        else:
            gains = norm.weight.view(-1, 1, 1, 1) if after is norm else 1
            grouped = (weights * gains).abs().flatten(2).unflatten(0, (layer.groups, -1))
            peaks = x.abs().transpose(0, 1).flatten(1).amax(1)
            scales = eager.smoothed_scales(peaks, grouped.amax((1, 3)).flatten())
            x = (x / scales.view(-1, *spatial)).round()
            by_group = scales.view(layer.groups, -1, *spatial)
            weights = weights * by_group.repeat_interleave(len(weights) // layer.groups, 0)
        weights = eager.int8(weights.flatten(1)).view_as(weights)
        expected = after(torch.func.functional_call(layer, {"weight": weights}, x))
        # A negative gain mirrors a filter's codes, whose range is not symmetric.
        assert decibels(result, expected) > 50
    for layer, x, result in list(zip(model, inputs, results, strict=True))[2:]:
        torch.testing.assert_close(result, layer(x))


@pytest.mark.parametrize("scheme", ["int8dq", "int4dq", "fp8dq", "int8sq"])
def test_a_new_size_compiles_nothing(scheme):
    layer, sample = nn.Linear(384, 24, bias=False), torch.randn(3, 5, 384)
    compiled = compile_fully(layer, dynamic=True, quantization=scheme, calibration=[sample])
    compiled(sample)
    programs = vitrify.statistics().programs
    for x in (torch.randn(2, 2, 384), torch.randn(4, 19, 384)):
        assert decibels(compiled(x), eager.linear(scheme, x, layer.weight, [sample])) > SAME
    assert vitrify.statistics().programs == programs


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        self.transposed = nn.Parameter(torch.randn(64, 20))
        self.shared = nn.Parameter(torch.randn(64, 12))
        self.experts = nn.Parameter(torch.randn(3, 64, 9))

    def forward(self, x):
        repeated = torch.bmm(x, self.shared.expand(x.shape[0], -1, -1))
        return x @ self.transposed, repeated, torch.bmm(x[:3], self.experts), x @ x.mT


@pytest.mark.parametrize("scheme", ["int8dq", "int4wo-32"])
def test_weights_may_be_transposed_repeated_or_batched_but_activations_are_no_weights(scheme):
    model, x = Unusual(), torch.randn(4, 5, 64)
    torch._dynamo.mark_dynamic(x, 0, min=4, max=99)
    transposed, repeated, experts, scores = compile_fully(model, quantization=scheme)(x)
    assert decibels(transposed, eager.linear(scheme, x, model.transposed.T)) > SAME
    assert decibels(repeated, eager.linear(scheme, x, model.shared.T)) > SAME
    for result, rows, weights in zip(experts, x, model.experts, strict=False):
        assert decibels(result, eager.linear(scheme, rows, weights.T)) > SAME
    torch.testing.assert_close(scores, x @ x.mT)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_model_is_quantized_and_keeps_its_dtype(dtype):
    layer, x = nn.Linear(128, 64, bias=False).to(dtype), torch.randn(5, 128, dtype=dtype)
    result = compile_fully(layer, quantization="int4dq")(x)
    torch.testing.assert_close(result, eager.linear("int4dq", x, layer.weight).to(dtype))


def test_float64_layers_stay_exact():
    layer, x = nn.Linear(32, 8).double(), torch.randn(3, 32).double()
    torch.testing.assert_close(compile_fully(layer, quantization="int4wo")(x), layer(x))
    assert layers() == []


class Steps(nn.Module):
    def __init__(self):
        super().__init__()
        self.step, self.left, self.right = (nn.Linear(32, 32, bias=False) for _ in range(3))

    def forward(self, x, flag):
        start = torch.tensor(0), x
        _, y = torch.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, self.step(y)), start)
        return y, torch.cond(flag, lambda x: self.left(x), lambda x: self.right(x), (x,))


def test_layers_within_branches_and_loops_find_their_scales_in_each_call():
    model, x = Steps(), torch.randn(3, 32)
    compiled = compile_fully(model, quantization="int8sq", calibration=[(x, torch.tensor(True))])
    for flag, side in [(True, model.left), (False, model.right)]:
        looped, chosen = compiled(x, torch.tensor(flag))
        once = eager.linear("int8dq", x, model.step.weight)
        assert decibels(looped, eager.linear("int8dq", once, model.step.weight)) > SAME
        assert decibels(chosen, eager.linear("int8dq", x, side.weight)) > SAME
    assert schemes() == {"step": "int8dq", "left": "int8dq", "right": "int8dq"}


def test_both_products_of_a_recurrent_layer_are_quantized():
    model, x = nn.LSTM(32, 32, bidirectional=True), torch.randn(6, 2, 32)
    result, _ = compile_fully(model, quantization="int8wo")(x)
    for weights in model.parameters():
        if weights.dim() == 2:
            weights.copy_(eager.int8(weights))
    assert decibels(result, model(x)[0]) > SAME


class TiedHead(nn.Module):
    def __init__(self, width, words):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(words, width), nn.LayerNorm(width)
        self.head = nn.Linear(width, words, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, ids):
        x = self.embedding(ids)
        return x, self.head(self.norm(x))


def test_a_tied_table_is_read_in_float_and_multiplied_as_codes():
    model, ids = TiedHead(32, 50), torch.tensor([3, 49, 0])
    rows, scores = compile_fully(model, quantization="int8wo")(ids)
    assert torch.equal(rows, model.embedding(ids))
    assert decibels(scores, eager.linear("int8wo", model.norm(rows), model.head.weight)) > SAME
    assert schemes() == {"head": "int8wo"}


def test_the_channels_of_greatest_gain_reach_a_vocabulary_in_float():
    model, ids = TiedHead(256, 4096), torch.tensor([3, 49, 0])
    mask = torch.ones(256).index_fill(0, torch.randperm(256)[:16], 0)
    model.norm.weight.copy_(mask - 40 * (1 - mask))
    rows, scores = compile_fully(model, quantization="int4dq")(ids)
    x, weights = model.norm(rows), model.head.weight
    rest = scores - F.linear(x * (1 - mask), weights)
    assert decibels(rest, eager.linear("int4dq", x * mask, weights * mask)) > SAME


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(64, 32) for _ in range(3))

    def forward(self, x):
        return F.scaled_dot_product_attention(self.q(x), self.k(x), self.v(x))


@pytest.mark.parametrize("scheme", ["int4wo-32", "int8dq", "int8sq"])
def test_quantized_projections_still_join(scheme):
    model, x = Projections(), torch.randn(1, 1, 20, 64)

    def steps(**options):
        result = compile_fully(model, quantization=scheme, calibration=[x], **options)(x)
        assert 15 < decibels(result, model(x)) < SAME
        return vitrify.statistics().records[-1].segments[0].report.steps

    assert steps() <= steps(disabled_passes=["join_projections"]) - 2


@pytest.mark.parametrize(
    ("options", "share"),
    [
        ({"quantization": "int8dq"}, 0.27),
        ({"quantization": "fp8wo"}, 0.26),
        ({"quantization": "fp6"}, 0.20),
        ({"quantization": "int4wo"}, 0.15),
        ({"sparsify": True}, 0.54),
    ],
)
@pytest.mark.filterwarnings("ignore::vitrify.AccuracyWarning")
def test_prepared_weights_are_small_and_follow_the_model(options, share):
    layer, x = nn.Linear(1024, 256, bias=False), torch.randn(1, 1024)
    compiled = compile_fully(layer, **options)
    compiled(x)
    with_them, programs = vitrify.statistics().prepared_bytes, vitrify.statistics().programs
    vitrify.refresh(layer)
    assert 0 < with_them - vitrify.statistics().prepared_bytes < share * layer.weight.nbytes

    compiled(x)
    layer.weight.normal_()
    scheme, sparse = options.get("quantization"), "sparsify" in options
    assert decibels(compiled(x), eager.linear(scheme, x, layer.weight, sparse=sparse)) > SAME
    assert vitrify.statistics().programs == programs
