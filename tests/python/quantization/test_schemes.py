"""Each scheme against its definition."""

import warnings

import eager_schemes as eager
import pytest
import torch
import torch.nn.functional as F
from checks import compile_fully
from eager_schemes import SAME, decibels, layers, schemes
from footprint import prepared_bytes
from torch import nn

import vitrify
from vitrify.schemes import SCHEMES


class Apart(nn.ModuleList):
    """Layers that each have an input of their own, so that one compile tests them all."""

    def forward(self, *inputs):
        return [layer(x) for layer, x in zip(self, inputs, strict=True)]


def assorted():
    """Few rows and many; depths of whole groups, of short ones, and odd; rows of zeros."""
    model = Apart([nn.Linear(576, 40), nn.Linear(131, 19, bias=False), nn.Linear(3, 1)])
    model[0].weight[5] = 0
    inputs = torch.randn(2, 130, 576), torch.randn(1, 131), torch.randn(4, 3)
    inputs[0].mul_(torch.randn(576).exp())[1, 2] = 0
    return model, inputs


def if_static(scheme, *samples):
    """With a calibration, 4-bit weights would get other codes than their nearest."""
    return list(samples) if scheme and SCHEMES[scheme].is_static else None


def check_against_eager(scheme, model, inputs, **options):
    samples = if_static(scheme, inputs)
    results = compile_fully(model, quantization=scheme, calibration=samples, **options)(*inputs)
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


def test_sparsity_keeps_a_nan():
    layer = nn.Linear(4, 1, bias=False)
    layer.weight.copy_(torch.tensor([1, 2, torch.nan, 3]))
    with pytest.warns(vitrify.AccuracyWarning):
        assert compile_fully(layer, sparsify=True)(torch.ones(1, 4)).isnan().all()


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


def convolved(layer, x, peaks, highest):
    scale = peaks / highest
    codes = (x * (1 / scale)).round().clamp(-128, int(highest))
    weights = eager.int8(layer.weight.flatten(1)).view_as(layer.weight)
    return torch.func.functional_call(layer, {"weight": weights}, codes * scale)


@pytest.mark.parametrize("scheme", ["int8dq", "int8sq"])
def test_convolutions_take_signed_bytes_or_unsigned_ones_after_a_relu(scheme):
    rectify = nn.Sequential(nn.ReLU(), nn.MaxPool2d(3, 1, padding=1))
    plain, grouped = nn.Conv2d(19, 24, 3, stride=2, padding=1), nn.Conv1d(32, 6, 2, groups=2)
    model = Apart([nn.Sequential(rectify, plain), grouped])
    inputs = torch.randn(2, 19, 9, 8), torch.randn(3, 32, 5)
    samples = [x * 0.9 for x in inputs]
    results = compile_fully(model, quantization=scheme, calibration=[samples])(*inputs)
    assert schemes() == {"0.1": scheme, "1": scheme}

    def peaks(x):
        each = x.abs().amax(tuple(range(1, x.dim())), keepdim=True)
        return each if scheme == "int8dq" else each.max() * 0.9

    images, signals = rectify(inputs[0]), inputs[1]
    assert decibels(results[0], convolved(plain, images, peaks(images), 255)) > SAME
    assert decibels(results[1], convolved(grouped, signals, peaks(signals), 127.5)) > SAME


def test_a_batch_norm_is_folded_before_the_weights_are_encoded():
    model, x = (
        nn.Sequential(nn.Conv2d(16, 8, 1), nn.BatchNorm2d(8)).eval(),
        torch.randn(1, 16, 4, 4),
    )
    # Powers of two fold exactly.
    model[1].running_var.fill_(1 - model[1].eps)
    model[1].weight.copy_(-(2.0 ** torch.arange(8)))
    model[1].running_mean.normal_()
    result = compile_fully(model, quantization="int8dq")(x)
    folded = nn.utils.fuse_conv_bn_eval(*model)
    assert decibels(result, convolved(folded, x, x.abs().max(), 127.5)) > SAME


def test_thin_convolutions_stay_in_float_without_a_calibration():
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.Conv2d(32, 32, 3, groups=32))
    x = torch.randn(1, 3, 6, 6)
    torch.testing.assert_close(compile_fully(model, quantization="int8dq")(x), model(x))
    assert schemes() == {"0": "none", "1": "none"}
    with pytest.warns(vitrify.AccuracyWarning, match="but zeros"):
        result = compile_fully(model[0], quantization="int8sq", calibration=[x * 0])(x)
    torch.testing.assert_close(result, model[0](x))


def test_a_static_scheme_covers_convolutions_of_few_channels():
    model = Apart(
        [
            nn.Conv2d(3, 20, 7, stride=2, padding=3),
            nn.Conv2d(3, 8, 3, dilation=(2, 1)),
            nn.Conv2d(4, 8, 3, dilation=2),
            nn.Conv1d(7, 5, 5, padding=1),
            nn.Conv2d(3, 8, 4, stride=4),
        ]
    )
    inputs = [
        torch.randn(2, each.in_channels, *(13, 18)[: each.weight.dim() - 2]) for each in model
    ]
    results = compile_fully(model, quantization="int8sq", calibration=[inputs])(*inputs)
    for layer, x, result in zip(model, inputs, results, strict=True):
        scale = x.abs().max() / 127.5
        codes = (x * (1 / scale)).round().clamp(-128, 127)
        weights = eager.int8(layer.weight.flatten(1) * scale).view_as(layer.weight)
        expected = torch.func.functional_call(layer, {"weight": weights}, codes)
        assert decibels(result, expected) > SAME


@pytest.mark.parametrize(("channels", "groups"), [(4, 1), (32, 32)])
def test_the_channels_of_a_thin_convolution_may_be_in_different_units(channels, groups):
    layer = nn.Conv2d(channels, 32, 3, groups=groups, bias=False)
    units = torch.logspace(-2, 3, channels)[:, None, None]
    layer.weight.div_(units if groups == 1 else units[:, None])
    x = torch.randn(2, channels, 16, 16) * units
    result = compile_fully(layer, quantization="int8sq", calibration=[x], quantize_depthwise=True)(
        x
    )
    assert 25 < decibels(result, layer(x)) < SAME


def thin_scales(x, gains, highest):
    peaks = x.transpose(0, 1).flatten(1).abs().amax(1)
    ranges = torch.maximum(4 * peaks, (peaks * gains).max() / (4 * gains)).clamp_max(peaks.max())
    return (ranges / highest).view(-1, *[1] * (x.dim() - 2))


@pytest.mark.parametrize("highest", [127.5, 255])
def test_a_static_scheme_gives_each_channel_of_a_depthwise_layer_its_own_bytes(highest):
    layer = nn.Conv2d(19, 19, 5, stride=2, padding=2, groups=19)
    model = nn.Sequential(nn.ReLU() if highest == 255 else nn.Identity(), layer)
    x = torch.randn(2, 19, 13, 12) * torch.logspace(-2, 0, 19)[:, None, None]
    options = {"quantization": "int8sq", "calibration": [x]}
    torch.testing.assert_close(compile_fully(model, **options)(x), model(x))
    result = compile_fully(model, quantize_depthwise=True, **options)(x)
    scales = thin_scales(model[0](x), layer.weight.flatten(1).abs().amax(1), highest)
    codes = (model[0](x) * (1 / scales)).round().clamp(-128, int(highest))
    assert decibels(result, layer(codes * scales)) > SAME


class Residual(nn.Module):
    def __init__(self, before, is_joined):
        super().__init__()
        self.before, self.layer, self.is_joined = before, nn.Conv2d(16, 16, 1), is_joined

    def forward(self, x):
        branch = self.layer(y := self.before(x))
        return (branch + y,) if self.is_joined else (branch, x.sin() + y)


@pytest.mark.parametrize(
    ("before", "is_joined"), [(nn.ReLU(), True), (nn.Tanh(), True), (nn.ReLU(), False)]
)
def test_only_a_rectified_shortcut_is_read_from_its_bytes(before, is_joined):
    model, x = Residual(before, is_joined), torch.randn(2, 16, 8, 8)
    model.layer.weight.zero_()
    compiled = compile_fully(model, quantization="int8sq", calibration=[x.clone()])
    expected = model(x)[-1]
    if is_joined and isinstance(before, nn.ReLU):
        scale = x.max() / 255
        expected += (x.relu() / scale).round() * scale - x.relu()
    assert decibels(compiled(x)[-1], expected) > SAME
    x[1, 2, 3, 4] = torch.nan
    assert compiled(x)[-1][1, 2, 3, 4].isnan() and not compiled(x)[-1][0].isnan().any()


@pytest.mark.parametrize("scheme", ["int8dq", "int4dq", "fp8dq", "int8sq"])
def test_a_new_size_compiles_nothing(scheme):
    layer, sample = nn.Linear(384, 24, bias=False), torch.randn(3, 5, 384)
    compiled = compile_fully(
        layer, dynamic=True, quantization=scheme, calibration=if_static(scheme, sample)
    )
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
        start = torch.tensor(0), torch.zeros_like(x)
        _, y = torch.while_loop(
            lambda i, y: i < 2, lambda i, y: (i + 1, y + self.step(x + i)), start
        )
        return y, torch.cond(flag, lambda x: self.left(x), lambda x: self.right(x), (x,))


def test_layers_within_branches_and_loops_find_their_scales_in_each_call():
    model, x = Steps(), torch.randn(3, 32)
    compiled = compile_fully(model, quantization="int8sq", calibration=[(x, torch.tensor(True))])
    for flag, side in [(True, model.left), (False, model.right)]:
        looped, chosen = compiled(x, torch.tensor(flag))
        steps = [eager.linear("int8dq", x + i, model.step.weight) for i in range(2)]
        assert decibels(looped, sum(steps)) > SAME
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
    rows, scores = compile_fully(model, quantization="int4wo")(ids)
    x, weights = model.norm(rows), model.head.weight
    rest = scores - F.linear(x * (1 - mask), weights)
    assert decibels(rest, eager.linear("int4wo", x * mask, weights * mask)) > SAME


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


@pytest.mark.parametrize("scheme", ["int8dq", "int4dq"])
def test_finding_scales_takes_no_kernel_of_its_own_after_a_norm(scheme):
    model, x = nn.Sequential(nn.LayerNorm(768), nn.Linear(768, 64)), torch.randn(300, 768)
    result = compile_fully(model, quantization=scheme)(x)
    expected = eager.linear(scheme, model[0](x), model[1].weight, []) + model[1].bias
    assert decibels(result, expected) > SAME
    assert vitrify.statistics().records[-1].segments[0].report.steps == 2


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
    with_them, programs = prepared_bytes(), vitrify.statistics().programs
    vitrify.refresh(layer)
    assert 0 < with_them - vitrify.statistics().prepared_bytes < share * layer.weight.nbytes

    compiled(x)
    layer.weight.normal_()
    scheme, sparse = options.get("quantization"), "sparsify" in options
    assert decibels(compiled(x), eager.linear(scheme, x, layer.weight, sparse=sparse)) > SAME
    assert vitrify.statistics().programs == programs


def test_each_use_of_a_layer_has_its_own_calibrated_range():
    class Thrice(nn.Linear):
        def forward(self, x):
            return [F.linear(x * scale, self.weight) for scale in (1, 30, 1000)]

    model, x = Thrice(64, 32), torch.randn(300, 64)
    results = compile_fully(model, quantization="int8sq", calibration=[x])(x)
    assert all(decibels(*pair) > 35 for pair in zip(results, model(x), strict=True))


@pytest.mark.parametrize("scheme", ["int8sq", "fp8sq"])
def test_a_static_scheme_passes_a_nan_on_in_its_own_row(scheme):
    model, x = nn.Linear(64, 8), torch.randn(4, 64)
    compiled = compile_fully(model, quantization=scheme, calibration=[x.clone()])
    x[2, 5] = torch.nan
    assert torch.equal(compiled(x).isnan(), model(x).isnan())


def test_static_convolutions_pass_a_nan_on_in_its_own_image():
    model = nn.Sequential(nn.Conv2d(16, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 8, 3))
    x = torch.randn(3, 16, 8, 8)
    compiled = compile_fully(model, quantization="int8sq", calibration=[x.clone()])
    x[1, 5, 3, 3] = torch.nan
    assert torch.equal(compiled(x).isnan(), model(x).isnan())
