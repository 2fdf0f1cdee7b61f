"""A settled call goes past Dynamo, and does not look its weights up."""

import sys

import pytest
import torch
from checks import assert_runs_like_eager
from torch import nn

import vitrify
from vitrify import releases

pytestmark = pytest.mark.usefixtures("no_gradients")
needs_shortcuts = pytest.mark.skipif(
    not releases.is_newest(torch.__version__), reason="older releases always enter Dynamo"
)


def functions_called_by(function, *args, **kwargs):
    names = set()
    sys.setprofile(lambda frame, *_: names.add(frame.f_code.co_name))
    try:
        function(*args, **kwargs)
    finally:
        sys.setprofile(None)
    return names


def layers():
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(5)))


def settle(model, *inputs):
    for _ in range(4):
        model(*inputs)
    return model


@needs_shortcuts
def test_a_settled_call_enters_no_wrapper_and_fetches_no_weight():
    model, x = vitrify.compile(layers()), torch.randn(3, 4)
    assert {"compile_wrapper", "follow"} <= functions_called_by(model, x)
    assert not {"compile_wrapper", "follow"} & functions_called_by(settle(model, x), x)


@needs_shortcuts
def test_every_kind_of_parameter_reaches_the_guards():
    offset = 1

    def function(x, /, y, scale=2, *rest, power=1, **named):
        return (x + y + offset + sum(rest) + sum(named.values())) ** power * scale

    compiled, x = vitrify.compile(function, dynamic=False), torch.randn(3)
    calls = [((x, 1), {}), ((x, 1, 3, 4), {}), ((x,), {"y": 2, "power": 2, "x": 5})]
    for offset, function.__defaults__ in ((1, (2,)), (2, (2,)), (2, (7,))):  # noqa: B007
        for args, kwargs in calls * 2:
            torch.testing.assert_close(compiled(*args, **kwargs), function(*args, **kwargs))
    assert "compile_wrapper" not in functions_called_by(compiled, x, 1)
    with pytest.raises(TypeError, match=r"function\(\) missing"):
        compiled(x)


def test_what_follows_a_graph_break_is_still_compiled():
    def function(x):
        x = x.sin() + 1
        torch._dynamo.graph_break()
        return x.cos() + 1

    x = torch.randn(3)
    compiled = settle(vitrify.compile(function), x)
    runs = vitrify.statistics().runs
    torch.testing.assert_close(compiled(x), function(x))
    assert vitrify.statistics().runs == runs + 2


def test_a_stance_and_a_reset_are_obeyed():
    x = torch.randn(3, 4)
    model = settle(vitrify.compile(layers()), x)
    before = vitrify.statistics()
    with torch.compiler.set_stance("force_eager"):
        model(x)
    assert vitrify.statistics().runs == before.runs
    torch.compiler.reset()
    model(x)
    assert vitrify.statistics().graphs == before.graphs + 1


@pytest.mark.parametrize("compile_", [vitrify.compile, torch.compile(backend="vitrify")])
def test_a_weight_that_is_replaced_is_seen_however_often(compile_):
    model, plain, x = layers(), layers(), torch.randn(3, 4)
    compiled = compile_(model)
    for call in range(40):
        if call % 7 in (3, 4):
            model[call % 5].weight = nn.Parameter(torch.randn(4, 4))
        plain.load_state_dict(model.state_dict())
        assert_runs_like_eager(compiled, plain, x)
