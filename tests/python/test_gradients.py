"""Calls without `no_grad`."""

import copy

import pytest
import torch
from checks import assert_same, compile_fully, compile_partly, fallback_warnings, last_record
from torch import nn

import vitrify


def build():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.LayerNorm(8), nn.Linear(8, 3))


def gradients(outputs, inputs, **settings):
    loss = sum(output.square().sum() for output in outputs if output.requires_grad)
    return torch.autograd.grad(loss, inputs, allow_unused=True, **settings)


def assert_differentiates_like_eager(compiled, eager, inputs, leaves):
    runs = vitrify.statistics().runs
    actual, expected = compiled(*inputs), eager(*inputs)
    assert vitrify.statistics().runs > runs
    assert_same(actual, expected)
    assert [y.requires_grad for y in actual] == [y.requires_grad for y in expected]
    torch.testing.assert_close(
        gradients(actual, leaves, retain_graph=True), gradients(expected, leaves, retain_graph=True)
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_forward_is_compiled_and_backward_is_eagers(dynamic):
    layers, unused = build(), torch.ones(2, requires_grad=True)

    def model(x):
        y = layers(x)
        with torch.no_grad():
            scale = y.abs().sum() + unused.sum()
        return y / scale, y[:, 0], y, y > 0, y.detach(), x.detach()

    compiled = compile_fully(model, dynamic)
    for rows in (4, 7):
        x = torch.randn(rows, 6, requires_grad=True)
        assert_differentiates_like_eager(compiled, model, [x], [x, unused, *layers.parameters()])


def test_an_input_that_came_from_another_counts_once():
    def model(a, b):
        return (a * b,)

    a = torch.randn(3, requires_grad=True)
    assert_differentiates_like_eager(compile_fully(model), model, [a, a.exp()], [a])


def test_second_derivatives():
    def second(model):
        (first,) = gradients([model(x)], [x], create_graph=True)
        return gradients([first], [x])

    model, x = build().double(), torch.randn(4, 6, dtype=torch.float64, requires_grad=True)
    torch.testing.assert_close(second(compile_fully(model)), second(model))


def test_backward_recomputes_under_the_autocast_of_forward():
    def run(model):
        with torch.autocast("cpu", torch.bfloat16):
            y = model(x)
        return y.dtype, torch.autograd.grad(y.sum(), layer.weight)

    layer, x = nn.Linear(6, 8), torch.randn(4, 6)
    (dtype, actual), (_, expected) = run(compile_fully(layer)), run(layer)
    assert dtype == torch.bfloat16
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_an_output_may_be_updated_in_place():
    model, x = build(), torch.randn(4, 6)
    actual, expected = (
        gradients([function(x).mul_(3)], list(model.parameters()))
        for function in (compile_fully(model), model)
    )
    torch.testing.assert_close(actual, expected)


def test_a_write_to_an_aliased_output_is_an_error_and_not_a_wrong_gradient():
    whole, row = compile_fully(lambda x: (y := x * 2, y[0]))(torch.ones(2, 2, requires_grad=True))
    row.mul_(3)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        whole.sum().backward()


def test_a_model_that_turns_gradients_off_may_update_its_state():
    layer, state = nn.Linear(6, 6), torch.ones(6)

    @torch.no_grad()
    def advance():
        return state.copy_(layer(state)) * 2

    with torch.no_grad():
        expected = layer(state)
    assert_same((compile_fully(lambda: advance())(), state), (expected * 2, expected))
    assert torch.is_grad_enabled()


def test_a_graph_may_turn_gradients_off_for_its_caller():
    def model(x):
        torch.set_grad_enabled(False)
        return x + 1

    with torch.enable_grad():
        assert compile_fully(model)(torch.ones(2)).tolist() == [2, 2]
        assert not torch.is_grad_enabled()


def test_forgetting_no_grad_costs_no_warning():
    model = build()
    compiled, runs = compile_partly(model), vitrify.statistics().runs
    with fallback_warnings() as messages:
        for _ in range(3):
            compiled(torch.randn(4, 6))
    assert (messages, vitrify.statistics().runs) == ([], runs + 3)


@pytest.mark.parametrize(
    ("layer", "reason", "compiled_calls"),
    [
        (nn.Identity, "is being trained", 1),
        (nn.Dropout, "draws random numbers", 0),
        (lambda: nn.BatchNorm1d(3), "has side effects", 0),
    ],
)
def test_training_runs_in_torch_with_one_warning(layer, reason, compiled_calls):
    def train(model, call):
        torch.manual_seed(1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(4):
            optimizer.zero_grad()
            call(torch.randn(5, 6)).square().mean().backward()
            optimizer.step()
        return model.state_dict()

    ours = nn.Sequential(build(), layer())
    theirs, runs = copy.deepcopy(ours), vitrify.statistics().runs
    with fallback_warnings() as messages:
        torch.testing.assert_close(train(ours, compile_partly(ours)), train(theirs, theirs))
    (message,) = messages
    assert reason in message
    assert vitrify.statistics().runs == runs + compiled_calls


@pytest.mark.filterwarnings("ignore::vitrify.FallbackWarning")
def test_graphs_that_cannot_be_recomputed_keep_eagers_gradients():
    def turns_gradients_on(x):
        with torch.enable_grad():
            return x * 3

    x = torch.ones(2, 2, requires_grad=True)
    with torch.no_grad():
        y = compile_partly(turns_gradients_on)(x)
    assert "turns gradients on" in last_record().declined
    assert_same(torch.autograd.grad(y.sum(), x)[0].contiguous(), torch.full((2, 2), 3.0))

    total = torch.zeros(2, 2)
    assert compile_partly(lambda x: total.add_(x * 2).detach().sum())(x) == 8
    assert torch.autograd.grad(total.sum(), x)[0].tolist() == [[2, 2], [2, 2]]

    z = x * 1
    compile_partly(lambda z: z[0])(z).mul_(5)
    assert "view of an input" in last_record().declined
    assert torch.autograd.grad(z.sum(), x)[0].tolist() == [[5, 5], [1, 1]]
