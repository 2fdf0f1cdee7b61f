"""The search is tested on made-up times, since real ones would make its choices vary."""

import math

import pytest
import torch
from checks import compile_fully, last_record
from eager_schemes import decibels, layers, schemes
from torch import nn

from vitrify.quantization import autoquant
from vitrify.quantization.segment import QuantizedSegment

TIMES = {None: 10.0, "int8wo": 4.0, "int8dq": 5.0, "int4wo": 2.0}
NOISE = {None: 0, "int8wo": 1e-5, "int8dq": 2e-5, "int4wo": 1e-2}


def search(timings, least, sensitivities=None):
    tried = []

    def measure(plan):
        tried.append(plan)
        factors = sensitivities or [1] * len(plan)
        return -10 * math.log10(sum(NOISE[s] * f for s, f in zip(plan, factors, strict=True)))

    return *autoquant.search(timings, measure, least), tried


def test_the_fastest_plan_is_taken_at_once_if_it_is_accurate_enough():
    plan, _, tried = search([TIMES, {**TIMES, "int8dq": 1.0}], least=10)
    assert [plan] == tried == [("int4wo", "int8dq")]


def test_a_layer_that_nothing_speeds_up_stays_in_float():
    plan, accuracy, tried = search([{None: 1.0, "int8wo": 0.99, "int4wo": 3.0}], least=0)
    assert (plan, accuracy, tried) == ((None,), math.inf, [])


def test_the_best_single_scheme_is_the_worst_outcome():
    plan, accuracy, tried = search([TIMES] * 40, least=30)
    assert set(plan) == {"int8wo"} and accuracy >= 30
    assert len(tried) <= 2 + autoquant.MOST_MIXTURES


def test_a_sensitive_layer_does_not_hold_back_the_others():
    plan, accuracy, _ = search([TIMES] * 8, least=30, sensitivities=[1, 1, 1e4, 1, 1, 1, 1, 1])
    assert plan == ("int8wo",) * 2 + (None,) + ("int8wo",) * 5 and accuracy >= 30


def test_a_layer_does_not_move_for_a_gain_that_may_be_noise():
    barely = {None: 10.0, "int8wo": 4.0, "int4wo": 3.95}
    plan, _, _ = search([TIMES, barely, TIMES], least=30, sensitivities=[1e-3, 1e-3, 1])
    assert plan == ("int4wo", "int8wo", "int8wo")


def test_the_worst_float_output_counts_and_masks_do_not():
    x, ids = torch.tensor([3.0, 4.0, -torch.inf]), torch.tensor([1, 2])
    noisy = x + torch.tensor([0.05, 0, 0])
    assert autoquant.sqnr([x, noisy, ids + 1], [x, x, ids]) == pytest.approx(40, abs=1e-3)
    assert autoquant.sqnr([x * torch.nan], [x]) == -math.inf
    assert autoquant.sqnr([ids], [ids]) == math.inf
    assert autoquant.sqnr([ids + 1], [ids]) == -math.inf


@pytest.fixture
def made_up_times(monkeypatch):
    monkeypatch.setattr(QuantizedSegment, "_time", lambda *_: TIMES)


def perceptron():
    return nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 32))


@pytest.mark.parametrize(("least", "scheme"), [(10, "int4wo"), (35, "int8wo"), (90, "none")])
def test_the_bound_decides(made_up_times, least, scheme):
    model, x = perceptron(), torch.randn(4, 64)
    result = compile_fully(model, quantization="autoquant", min_sqnr=least)(x)
    assert schemes() == {"0": scheme, "2": scheme}
    assert decibels(result, model(x)) >= least
    if scheme != "none":
        assert last_record().segments[0].sqnr == pytest.approx(decibels(result, model(x)), abs=0.1)


def test_accuracy_is_measured_on_the_calibration_if_there_is_one(made_up_times):
    layer, silence = nn.Linear(64, 64), torch.zeros(4, 64)
    compile_fully(layer, quantization="autoquant")(silence)
    assert layers()[0].scheme == "int4wo"

    x = torch.randn(4, 64)
    compiled = compile_fully(layer, quantization="autoquant", calibration=[torch.randn(9, 64)])
    compiled(silence)
    assert 30 < decibels(compiled(x), layer(x)) < 60


def test_a_choice_is_cached_and_only_checked_the_next_time(made_up_times, monkeypatch):
    model, x = perceptron(), torch.randn(4, 64)
    first = compile_fully(model, quantization="autoquant", min_sqnr=36)(x)
    torch.compiler.reset()
    monkeypatch.setattr(autoquant, "search", None)
    assert torch.equal(compile_fully(model, quantization="autoquant", min_sqnr=36)(x), first)


class Accumulating(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.total = nn.Linear(64, 64), nn.Buffer(torch.zeros(64))

    def forward(self, x):
        self.total.add_(1)
        return self.layer(x + self.total)


def test_the_trials_leave_no_trace_in_the_models_state(made_up_times):
    model = Accumulating()
    compile_fully(model, quantization="autoquant")(torch.randn(4, 64))
    assert layers()[0].scheme != "none"
    assert torch.equal(model.total, torch.ones(64))


def test_each_scheme_that_suits_a_layer_is_really_timed():
    model = nn.Sequential(nn.Conv1d(16, 8, 3), nn.Linear(64, 32), nn.Linear(32, 8))
    x, rules = torch.randn(2, 16, 66), {"*": "autoquant", "2": None}
    result = compile_fully(model, quantization=rules, calibration=[x])(x)
    assert decibels(result, model(x)) >= 30
    timed = [[entry.split()[0] for entry in layer.note.split(", ")] for layer in layers()]
    assert timed == [["none", "int8dq", "int8sq"], ["none", *autoquant.CANDIDATES], ["exempted"]]
