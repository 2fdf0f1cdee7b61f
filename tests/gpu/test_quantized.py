"""Each scheme on each kind of card, against the scheme written again in eager PyTorch."""

import copy
import gc
import warnings

import eager_schemes
import pytest
import standin_control
import torch
from checks import can_offload
from eager_schemes import decibels, layers
from gpu_checks import GPU, assert_near, compile_on_gpu, kernels_of, on_gpu
from torch import nn, randn

import vitrify
from vitrify.execution.gpu import offload, timing

pytestmark = [
    pytest.mark.usefixtures("no_gradients"),
    pytest.mark.filterwarnings("ignore:sparsify=True"),
]

SAME = {torch.float32: eager_schemes.SAME, torch.float16: 58, torch.bfloat16: 42}
"""In decibels. In 16 bits, the result is rounded, and so are the weights of int4."""

INSTRUCTIONS = {
    # What multiplies in float16 on Hopper, Ada and Ampere.
    "int8wo": ["wgmma of f16", "mma of f16", "mma of f16"],
    "int4wo": ["wgmma of f16", "mma of f16", "mma of f16"],
    "fp8wo": ["wgmma of f16", "mma of f16", "mma of f16"],
    "fp6": ["wgmma of f16", "mma of f16", "mma of f16"],
    "int8dq": ["wgmma of s8", "mma of s8", "mma of s8"],
    "int8sq": ["wgmma of s8", "mma of s8", "mma of s8"],
    "fp8dq": ["wgmma of e4m3", "mma of e4m3", "mma of f16"],
    "fp8sq": ["wgmma of e4m3", "mma of e4m3", "mma of f16"],
    "int4dq-64": ["wgmma of f16", "mma of f16", "mma of f16"],
}


def check_layer(scheme, dtype, rows, depth, columns, sparse=False):
    """Gives the kernels of a call."""
    layer, x = nn.Linear(depth, columns).to(dtype), randn(rows, depth).to(dtype)
    samples = [x, randn(300, depth).to(dtype)] if "sq" in (scheme or "") else None
    options = {"calibration": [(each,) for each in on_gpu(samples)]} if samples else {}
    model, given = on_gpu(layer), on_gpu(x)
    vitrify.compile(
        model,
        gpu="vitrify",
        gpu_kernels="vitrify",
        require_full_compilation=True,
        quantization=scheme,
        sparsify=sparse,
        **options,
    )
    actual = model(given).cpu()
    samples = samples and [each.float() for each in samples]
    expected = (
        eager_schemes.linear(scheme, x, layer.weight, samples, sparse, on_gpu=True) + layer.bias
    )
    assert actual.dtype == dtype and decibels(actual, expected) > SAME[dtype]
    return kernels_of(model, given)


@pytest.mark.parametrize("card", [90, 89, 80])
@pytest.mark.parametrize("scheme", INSTRUCTIONS)
def test_each_scheme_takes_the_best_instruction_that_a_card_has(scheme, card, plan_for):
    plan_for(card, multiprocessors=1, shared_bytes=99 << 10 if card == 89 else None)
    kernels = check_layer(scheme, torch.float16, 100, 200, 136)
    assert f"by {INSTRUCTIONS[scheme][[90, 89, 80].index(card)]}" in kernels[-1]


@pytest.mark.parametrize("scheme", ["int8wo", "int4wo-32", "int4wo", "fp8wo", "fp6"])
@pytest.mark.parametrize(("dtype", "rows"), [(torch.bfloat16, 3), (torch.float16, 1)], ids=str)
def test_weights_are_decoded_in_the_registers_of_one_kernel(scheme, dtype, rows):
    (kernel,) = check_layer(scheme, dtype, rows, 264, 77)
    assert "codes from" in kernel


@pytest.mark.parametrize("scheme", ["int8wo", "int4wo", "fp6", "int8dq", "fp8dq"])
@pytest.mark.parametrize("rows", [1, 20])
def test_a_model_in_float32_keeps_its_precision(scheme, rows):
    before = vitrify.statistics().prepared_bytes
    check_layer(scheme, torch.float32, rows, 256, 96)
    assert vitrify.statistics().prepared_bytes - before < 1.1 * 256 * 96


@pytest.mark.parametrize("scheme", ["int4wo", "fp6", "int8dq"])
def test_a_deep_layer_is_split(scheme):
    assert any(
        "parallel i0" in x
        for x in check_layer(scheme, torch.float16, 2, 16384, 40)
        if x.startswith("tile")
    )


@pytest.mark.parametrize(
    ("scheme", "dtype", "instruction"),
    [
        (None, torch.float16, "f16"),
        (None, torch.bfloat16, "bf16"),
        ("int8wo", torch.float16, "f16"),
        ("int8dq", torch.float16, "s8"),
        ("int8sq", torch.float32, "s8"),
    ],
)
@pytest.mark.parametrize("rows", [5, 130])
def test_sparse_layers_take_the_sparse_tensor_cores(scheme, dtype, instruction, rows, plan_for):
    plan_for(multiprocessors=1)
    assert f"mma.sp of {instruction}" in check_layer(scheme, dtype, rows, 202, 140, sparse=True)[-1]


def test_an_old_driver_multiplies_the_zeros_too(plan_for):
    plan_for(driver=12020)
    assert "mma.sp" not in check_layer("int8dq", torch.float16, 5, 128, 64, sparse=True)[-1]


@pytest.mark.parametrize("scheme", ["int8dq", "int8sq", "fp8sq"])
@pytest.mark.parametrize("rows", [(300,), (3, 100)], ids=str)
def test_a_norm_encodes_what_it_gives_to_a_layer(scheme, rows):
    model = on_gpu(nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 64)).half())
    x = on_gpu(randn(*rows, 128).half())
    expected = model(x)
    vitrify.compile(
        model, gpu="vitrify", quantization=scheme, calibration=[(x,)] if "sq" in scheme else None
    )
    assert decibels(model(x).cpu(), expected.cpu()) > 25
    norm, layer = kernels_of(model, x)
    assert "store float16" not in norm and "int8 b" in norm and layer.startswith("tile")


def test_a_few_rows_are_split_until_the_card_is_full_of_blocks(plan_for):
    plan_for(multiprocessors=8)
    layer, x = nn.Linear(4096, 256, bias=False).half(), randn(1, 4096).half()
    compiled = compile_on_gpu(on_gpu(layer), quantization="int4wo")
    expected = eager_schemes.linear("int4wo", x, layer.weight, on_gpu=True)
    assert decibels(compiled(on_gpu(x)).cpu(), expected) > 55
    assert "parallel i0 < 8" in kernels_of(compiled, on_gpu(x))[0]


def test_a_norm_finds_its_rows_peaks_for_a_tensors_scale():
    model = nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 64)).half()
    compiled, x = compile_on_gpu(on_gpu(model), quantization="fp8dq"), randn(3, 100, 128).half()
    expected = eager_schemes.linear("fp8dq", model[0](x), model[1].weight, on_gpu=True)
    assert decibels(compiled(on_gpu(x)).cpu(), expected + model[1].bias) > 45
    norm, *others = kernels_of(compiled, on_gpu(x))
    assert "reduce max" in norm and len(others) == 3


@pytest.mark.parametrize("scheme", ["int4wo-32", "int8dq", "fp8dq"])
def test_a_quantized_geglu_is_still_an_epilogue(scheme):
    class Gated(nn.Linear):
        def forward(self, x):
            value, gate = super().forward(x).chunk(2, -1)
            return value * gate.sigmoid()

    layer, x = Gated(128, 160, bias=False).half(), randn(40, 128).half()
    compiled = compile_on_gpu(on_gpu(layer), quantization=scheme)
    value, gate = eager_schemes.linear(scheme, x, layer.weight, on_gpu=True).chunk(2, -1)
    assert decibels(compiled(on_gpu(x)).cpu(), value * gate.sigmoid()) > 55
    assert "gated" in kernels_of(compiled, on_gpu(x))[-1]


@pytest.mark.parametrize("card", [90, 80])
@pytest.mark.parametrize("scheme", ["int8dq", "int8sq"])
def test_convolutions_give_what_the_cpu_gives(scheme, card, plan_for):
    plan_for(card, multiprocessors=1)
    model = nn.Sequential(nn.Conv2d(16, 64, 3, padding=1), nn.ReLU(), nn.Conv2d(64, 72, 3, 2, 1))
    x, twin = randn(2, 16, 12, 12), on_gpu(model)
    for each, given in ((model, x), (twin, on_gpu(x))):
        samples = [(given,)] if "sq" in scheme else None
        vitrify.compile(
            each,
            gpu="vitrify",
            require_full_compilation=True,
            quantization=scheme,
            calibration=samples,
        )
    assert decibels(twin(on_gpu(x)).cpu(), model(x)) > 60
    tiles = [text.split(",")[0] for text in kernels_of(twin, on_gpu(x)) if text.startswith("tile")]
    assert [tile.split()[-1] for tile in tiles] == ["s8", "u8"]


@pytest.mark.parametrize("scheme", ["int8dq", "int8sq", "fp8dq", "fp8sq", "int4wo"])
def test_a_nan_reaches_its_row(scheme):
    model, x = on_gpu(nn.Linear(64, 32).half()), randn(300, 64).half()
    vitrify.compile(
        model,
        gpu="vitrify",
        quantization=scheme,
        calibration=[(on_gpu(x),)] if "sq" in scheme else None,
    )
    x[7, 3] = torch.nan
    assert model(on_gpu(x))[7].isnan().all()


def test_gptq_beats_the_nearest_codes():
    layer, x = on_gpu(nn.Linear(128, 32).half()), on_gpu((randn(600, 8) @ randn(8, 128)).half())
    expected, scores = layer(x).cpu(), []
    for samples in (None, [(x,)]):
        model = copy.deepcopy(layer)
        vitrify.compile(model, gpu="vitrify", quantization="int4wo", calibration=samples)
        scores.append(decibels(model(x).cpu(), expected))
    assert scores[1] > scores[0] + 3


def test_autoquant_takes_the_fastest_scheme_that_is_accurate_enough(monkeypatch):
    real = timing.time_steps

    def prefers_later_schemes(calls, device):
        assert all(sum(steps) > 0 for steps in real(calls, device))
        return [[1 / (1 + number)] for number in range(len(calls))]

    monkeypatch.setattr(timing, "ROUNDS", 1)
    monkeypatch.setattr(timing, "time_steps", prefers_later_schemes)
    layer, x = on_gpu(nn.Linear(128, 64).half()), on_gpu(randn(16, 128).half())
    compiled = compile_on_gpu(layer, quantization="autoquant", min_sqnr=38)
    assert decibels(compiled(x).cpu(), layer(x).cpu()) > 38
    assert [each.scheme for each in layers()] == ["int8dq"]


def test_a_calibration_outlasts_a_write_that_changes_nothing_and_no_other():
    model, x = on_gpu(nn.Linear(64, 32).half()), on_gpu(randn(300, 64).half())
    vitrify.compile(model, gpu="vitrify", quantization="int8sq", calibration=[(x,)])
    first = model(x)
    model.weight.mul_(1)
    with warnings.catch_warnings():
        warnings.simplefilter("error", vitrify.AccuracyWarning)
        assert torch.equal(model(x), first)
    model.weight.copy_(model.weight.flip(0))
    with pytest.warns(vitrify.AccuracyWarning, match="changed since the calibration"):
        model(x)


@can_offload
@pytest.mark.caching
@pytest.mark.parametrize("scheme", ["int4wo", "int8sq"])
def test_offloaded_weights_leave_the_card_and_stay_usable(scheme):
    model = on_gpu(nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 256)).half())
    x, weights = on_gpu(randn(300, 512).half()), model[0].weight.cpu()
    gc.collect()
    before, expected = torch.cuda.memory_allocated(), model(x).cpu()
    samples = [(x,)] if "sq" in scheme else None
    vitrify.compile(
        model,
        gpu="vitrify",
        gpu_kernels="vitrify",
        quantization={"0": scheme},
        calibration=samples,
        offload_weights=True,
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error", vitrify.AccuracyWarning)
        for _ in range(2):
            assert decibels(model(x).cpu(), expected) > 20
    assert [offload.is_offloaded(layer.weight) for layer in model] == [True, False]
    assert torch.cuda.memory_allocated() < before - 0.4 * weights.nbytes
    if standin_control.is_active():
        standin_control.reset_counters()
        model(x)
        assert standin_control.counters().launches <= len(kernels_of(model, x))
    assert model[0].weight.device == torch.device(GPU) and torch.equal(
        model[0].weight.cpu(), weights
    )


@can_offload
@pytest.mark.caching
def test_an_offloaded_weight_sees_writes_and_returns_to_a_program_that_reads_it():
    layer, x = on_gpu(nn.Linear(512, 256, bias=False).half()), on_gpu(randn(4, 512).half())
    compiled = compile_on_gpu(layer, quantization="int8wo", offload_weights=True)
    first = compiled(x)
    layer.weight.neg_()
    assert decibels(compiled(x).cpu(), -first.cpu()) > 40 and offload.is_offloaded(layer.weight)
    assert_near(compile_on_gpu(lambda x: layer(x), offload_weights=True)(x), layer(x))
    compiled(x)
    assert not offload.is_offloaded(layer.weight)
