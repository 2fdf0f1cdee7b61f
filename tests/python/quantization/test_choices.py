"""Which layer gets which scheme: patterns, calibration, and the options' errors."""

import copy
import gc
import pickle
import weakref

import eager_schemes as eager
import pytest
import torch
from checks import compile_fully
from eager_schemes import SAME, decibels, layers, schemes
from torch import nn

import vitrify
from vitrify.calibration import Calibration
from vitrify.options import parse


class Block(nn.Module):
    def __init__(self, breaks):
        super().__init__()
        self.up, self.down = nn.Linear(32, 64, bias=False), nn.Linear(64, 32, bias=False)
        self.breaks = breaks

    def forward(self, x):
        x = self.up(x)
        if self.breaks:
            torch._dynamo.graph_break()
        return self.down(x)


class Stack(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.blocks = nn.ModuleList([Block(breaks), Block(breaks)])

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x

    def expected(self, x, choices, samples=()):
        linears = [layer for layer in self.modules() if isinstance(layer, nn.Linear)]
        for layer, scheme in zip(linears, choices, strict=True):
            x = eager.linear(scheme, x, layer.weight, samples)
            samples = [layer(sample) for sample in samples]
        return x


def with_breaks(model, **options):
    options = {"require_full_compilation": True, **options}
    return torch.compile(model, backend="vitrify", options=options)


PATTERNS = {"blocks.1.up": None, "*": "int8wo", "*.down": "fp6", "blocks.1": "int4wo-128"}
CHOSEN = ["int8wo", "fp6", None, "int4wo"]


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: lambda x: model(x)])
def test_the_most_specific_pattern_decides(wrap):
    model, x = Stack(), torch.randn(3, 32)
    result = compile_fully(wrap(model), quantization=PATTERNS)(x)
    assert decibels(result, model.expected(x, CHOSEN)) > SAME
    assert list(schemes().items()) == [
        ("blocks.0.up", "int8wo"),
        ("blocks.0.down", "fp6"),
        ("blocks.1.up", "none"),
        ("blocks.1.down", "int4wo"),
    ]
    assert layers()[2].note == "exempted by 'blocks.1.up'"
    assert layers()[2].shape == (3, 32, 64)


def test_patterns_tell_apart_blocks_that_share_a_graph():
    model, x = Stack(breaks=True), torch.randn(3, 32)
    assert decibels(with_breaks(model, quantization=PATTERNS)(x), model.expected(x, CHOSEN)) > SAME
    model = vitrify.compile(Stack(), regional=True, quantization=PATTERNS)
    assert decibels(model(x), model.expected(x, CHOSEN)) > SAME


def twice(model, **options):
    return with_breaks(with_breaks(model, **options), **options)


def through_a_function(model, **options):
    backend = torch._dynamo.lookup_backend("vitrify")
    return torch.compile(model, backend=lambda *graph: backend(*graph, options=options))


@pytest.mark.parametrize("compiler", [twice, through_a_function])
def test_patterns_and_calibration_find_the_model_however_it_was_compiled(compiler):
    model, x = Stack(breaks=True), torch.randn(3, 32)
    assert decibels(compiler(model, quantization=PATTERNS)(x), model.expected(x, CHOSEN)) > SAME
    model = Stack()
    compiled = compiler(model, quantization="fp8sq", calibration=[x * 9])
    assert decibels(compiled(x), model.expected(x, ["fp8sq"] * 4, [x * 9])) > SAME


def test_layers_that_no_pattern_matches_stay_in_float():
    model, x = (
        nn.Sequential(nn.Conv1d(16, 4, 1), nn.Linear(5, 5), nn.Linear(5, 5)),
        torch.randn(16, 5),
    )
    compile_fully(model, quantization={"[01]": "int4wo"})(x)
    assert schemes() == {"0": "none", "1": "int4wo", "2": "none"}
    assert layers()[0].note == "int4wo does not cover convolutions"


@pytest.mark.parametrize("breaks", [False, True])
def test_scales_come_from_all_the_samples_and_not_from_the_call(breaks):
    model, x = Stack(breaks), torch.randn(3, 32)
    samples = [torch.randn(2, 32) * 3, torch.randn(9, 32), torch.randn(5, 32) * 2]
    given = [(samples[0],), {"x": samples[1]}, samples[2]]
    compiled = with_breaks(model, quantization="fp8sq", calibration=iter(given))
    for call in (x, x * 50, torch.randn(7, 32)):
        assert decibels(compiled(call), model.expected(call, ["fp8sq"] * 4, samples)) > SAME


def test_each_model_of_a_class_has_its_own_calibration():
    x = torch.randn(3, 32)
    for size in (1, 100):
        model, samples = Stack(), [torch.randn(3, 32) * size]
        options = {"quantization": "fp8sq", "calibration": samples}
        result = torch.compile(model, backend="vitrify", options=options)(x)
        assert decibels(result, model.expected(x, ["fp8sq"] * 4, samples)) > SAME
        assert options["calibration"] is samples


def test_a_function_may_run_the_calibration():
    model, x, sample = Stack(), torch.randn(3, 32), torch.randn(3, 32) * 9
    compiled = compile_fully(model, quantization="fp8sq", calibration=lambda run: run(sample))
    assert decibels(compiled(x), model.expected(x, ["fp8sq"] * 4, [sample])) > SAME


def test_calibration_works_in_a_call_without_no_grad():
    model, x, sample = Stack(), torch.randn(3, 32), torch.randn(3, 32) * 9
    with torch.enable_grad():
        result = compile_fully(model, quantization="fp8sq", calibration=[sample])(x)
    assert decibels(result, model.expected(x, ["fp8sq"] * 4, [sample])) > SAME


@pytest.mark.parametrize("factor", [torch.inf, 0])
def test_a_layer_that_saw_no_telling_sample_finds_its_scales_in_each_call(factor):
    layer, x = nn.Linear(32, 8, bias=False), torch.randn(3, 32)
    compiled = compile_fully(layer, quantization="int8sq", calibration=[x * factor])
    with pytest.warns(vitrify.AccuracyWarning, match="int8dq instead of int8sq"):
        assert decibels(compiled(x), eager.linear("int8dq", x, layer.weight)) > SAME


@pytest.mark.parametrize(
    ("samples", "message"), [([], "no samples"), ([(1, 2, 3)], "failed on a sample")]
)
def test_bad_samples_are_named(samples, message):
    compiled = with_breaks(Stack(), quantization="int8sq", calibration=samples)
    with pytest.raises(vitrify.OptionError, match=message):
        compiled(torch.randn(3, 32))


def test_a_calibration_keeps_no_weight_alive():
    model, x = Stack(), torch.randn(3, 32)
    calibration = Calibration([x])
    compile_fully(model, quantization="autoquant", calibration=calibration)(x)
    weight = weakref.ref(model.blocks[0].up.weight)
    del model
    torch.compiler.reset()
    gc.collect()
    assert weight() is None
    assert pickle.loads(pickle.dumps(calibration)).has_started


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantization": "int8w"}, "the nearest is 'int8wo'"),
        ({"quantization": {"head": "int4"}}, "unknown quantization scheme 'int4'"),
        ({"quantization": ["int8wo"]}, "unknown quantization scheme"),
        ({"quantization": {nn.Linear: "int8wo"}}, "must be a pattern"),
        ({"quantization": "int8sq"}, "needs sample inputs"),
        ({"quantization": "int4wo", "sparsify": True}, "not int4wo"),
        ({"sparsify": True, "freeze": False}, "need freeze"),
        ({"calibration": "photos"}, "list of sample inputs"),
        ({"min_sqnr": "high"}, "number of decibels"),
        ({"enabled_precisions": torch.bfloat16}, "must be a list or a set"),
        ({"enabled_precisions": {torch.int8}}, "use quantization"),
    ],
)
def test_a_bad_option_is_explained(options, message):
    with pytest.raises(vitrify.OptionError, match=message):
        parse(options)


def test_bfloat16_is_used_only_if_it_is_enabled_and_the_processor_has_it():
    layer, x = nn.Linear(64, 48, bias=False), torch.randn(9, 64)
    torch.testing.assert_close(compile_fully(layer)(x), layer(x))
    result = compile_fully(layer, enabled_precisions={torch.float32, torch.bfloat16})(x)
    dtype = torch.bfloat16 if "bfloat16" in vitrify._core.host_instructions() else torch.float32
    torch.testing.assert_close(result, x.to(dtype).float() @ layer.weight.to(dtype).float().T)


def test_blocks_that_share_a_graph_are_calibrated_apart_and_a_copy_says_that_it_is_not():
    model, x, samples = Stack(), torch.randn(3, 32), [torch.randn(3, 32) * 9]
    expected = model.expected(x, ["fp8sq"] * 4, samples)
    vitrify.compile(model, regional=True, quantization="fp8sq", calibration=samples)
    assert decibels(model(x), expected) > SAME
    with pytest.warns(vitrify.AccuracyWarning, match="fp8dq instead of fp8sq"):
        copy.deepcopy(model)(x)


@pytest.mark.parametrize("is_exported", [False, True])
def test_a_pattern_that_matches_no_module_gets_a_warning(is_exported):
    model = nn.Sequential(Block(breaks=False))
    model.again = model[0]
    patterns = {"*.up": "int8wo", "again.down": None, "0.dwon": None}
    with pytest.warns(vitrify.AccuracyWarning) as caught:
        if is_exported:
            vitrify.export(model, (torch.randn(2, 32),), quantization=patterns)
        else:
            vitrify.compile(model, quantization=patterns)
    assert [str(each.message) for each in caught if each.category is vitrify.AccuracyWarning] == [
        "the pattern '0.dwon' in quantization matches no module; did you mean '0.down'?"
    ]
