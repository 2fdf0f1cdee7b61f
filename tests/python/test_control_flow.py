"""`torch.cond` and `torch.while_loop` run inside the generated program."""

import pytest
import torch
from checks import (
    assert_runs_like_eager,
    assert_same,
    compile_fully,
    compile_partly,
    last_record,
    left_to_torch,
    opaque,
)
from torch import nn
from torch.nn import functional

import vitrify

pytestmark = pytest.mark.filterwarnings("ignore::vitrify.FallbackWarning")


def python_cond(predicate, then, otherwise, operands=()):
    return (then if predicate else otherwise)(*operands)


def python_loop(goes_on, body, state):
    while goes_on(*state):
        state = body(*state)
    return state


def check(model, *calls, dynamic=None, segments=1):
    """`model` takes the two operations first, so that the reference is plain Python."""
    compiled = compile_fully(lambda *x: model(torch.cond, torch.while_loop, *x), dynamic)
    for inputs in calls:
        assert_runs_like_eager(compiled, lambda *x: model(python_cond, python_loop, *x), *inputs)
    assert len(last_record().segments) == segments


def both_signs(*shape):
    return [torch.rand(shape)], [-torch.rand(shape)]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_branch_with_closures_weights_and_constants(dynamic):
    first, second = nn.Linear(19, 19), nn.Linear(19, 19)

    def model(cond, _, x):
        y, rows = x * 2, x.size(0)
        a, b = cond(
            y.sum() > 0,
            lambda y: (first(y).relu() + x, y.sum(1) * rows),
            lambda y: (
                second(y) * torch.tensor([0.5] * 19),
                functional.huber_loss(y, x, reduction="none")[:, 0] + 1,
            ),
            (y,),
        )
        return a + 1, b

    check(model, *both_signs(4, 19), *both_signs(7, 19), dynamic=dynamic)
    assert last_record().segments[0].report.prepared_weights > 0


def test_new_weights_reach_a_branch():
    layer, x = nn.Conv2d(3, 8, 3), torch.rand(1, 3, 9, 9)
    compiled = compile_fully(lambda x: torch.cond(x.sum() > 0, layer, lambda x: -layer(x), (x,)))
    for _ in range(2):
        assert_runs_like_eager(compiled, layer, x)
        layer.reset_parameters()


def test_branches_nest():
    def model(cond, _, x):
        def inner(x):
            return cond(x[:1] > 0.5, torch.sin, torch.cos, (x + 0.1,))

        return cond(x.sum() > 0, inner, lambda x: inner(-x) * 2, (x,))

    check(model, *([torch.full((5,), value)] for value in (0.1, 0.9, -0.1, -0.9)))


def test_only_the_chosen_side_runs():
    def model(cond, _, x, i):
        return cond(i.max() < 4, lambda: x[i], lambda: x[i % 4] * 2)

    check(model, *([torch.randn(4, 3), torch.tensor([1, i])] for i in (2, 9)))


def test_a_predicate_from_sizes_needs_one_graph():
    def model(cond, _, x):
        return cond(x.size(0) > 4, torch.exp, torch.neg, (x,))

    graphs = vitrify.statistics().graphs
    check(model, *([torch.randn(size)] for size in (3, 9, 4, 5)), dynamic=True)
    assert vitrify.statistics().graphs == graphs + 1


def test_a_predicate_from_an_item_and_a_number_as_a_result():
    def model(cond, _, x):
        y, number = cond(x.sum().item() > 0, lambda: (x + 1, 3), lambda: (x - 1, 5))
        return y * number, number

    check(model, *both_signs(6), segments=3)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_loop_with_weights_runs_any_number_of_times(dynamic):
    layer = nn.Linear(19, 19)

    def model(_, loop, x, count):
        def body(done, a, b):
            return done + 1, layer(b).tanh() + x, a.flip(0) * done

        return loop(lambda done, *_: done < count, body, (torch.tensor(0), x + 1, x * 2))

    calls = (
        [torch.randn(rows, 19), torch.tensor(count)] for rows, count in ((4, 3), (4, 0), (6, 1))
    )
    check(model, *calls, dynamic=dynamic)


def test_a_loop_ends_on_its_data_and_leaves_its_inputs_alone():
    def model(_, loop, x):
        return loop(lambda x: x.abs().max() > 0.01, lambda x: (x / 2,), (x,)), x + 0

    check(model, [torch.randn(3, 5)], [torch.randn(3, 5) * 1e6])


def test_a_loop_carries_integers_and_indexes_with_them():
    def model(_, loop, x):
        def body(i, total, rows):
            torch._check(i >= 0)
            torch._check(i < x.size(0))
            rows = rows.clone()
            rows[i] = x[i] * (total % 3)
            return i + 1, total * 2 + i // 2 - 5, rows

        return loop(lambda i, *_: i < x.size(0), body, (0, 1, torch.zeros_like(x)))

    check(model, [torch.randn(5, 4)], [torch.randn(9, 4)])


def test_an_assertion_in_a_loop_raises():
    def model(x, count):
        def body(i, y):
            torch._check(i < 3)
            return i + 1, y * 2

        return torch.while_loop(lambda i, _: count > i, body, (0, x))[1]

    compiled = compile_fully(model)
    assert compiled(torch.ones(2), torch.tensor(3)).tolist() == [8, 8]
    with pytest.raises(RuntimeError):
        compiled(torch.ones(2), torch.tensor(4))


def test_an_assertion_in_a_branch_keeps_its_message():
    def root(x):
        torch._assert_async((x >= 0).all(), "a negative has no root")
        return x.sqrt()

    compiled = compile_fully(lambda x: torch.cond(x.sum() > 0, root, torch.neg, (x,)))
    assert compiled(torch.tensor([4.0, 1])).tolist() == [2, 1]
    with pytest.raises(RuntimeError, match="a negative has no root"):
        compiled(torch.tensor([4.0, -1]))


def test_loops_and_branches_nest_in_each_other():
    def model(cond, loop, x):
        def inner(outer, y):
            def body(i, y):
                return i + 1, cond(i % 2 == 0, lambda: y + x, lambda: y * 0.5 + outer)

            return loop(lambda i, _: outer > i, body, (0, y))[1].clone()

        def nested():
            start = torch.tensor(0), x + 1
            return loop(lambda i, _: i < 4, lambda i, y: (i + 1, inner(i, y)), start)[1].clone()

        return cond(x.sum() > 0, nested, lambda: x * 3)

    check(model, *both_signs(7))


@pytest.mark.parametrize(
    ("side", "reason"),
    [
        (lambda x: opaque(x), "it holds vitrify_tests.opaque.default"),
        (lambda x: x[:2] * 2, "the sizes of its results depend on data"),
    ],
)
def test_what_cannot_compile_leaves_the_whole_branch_to_torch(side, reason):
    def model(cond, x):
        return cond(x.sum() > 0, side, torch.cos, (x * 2,)) + 1

    compiled = compile_partly(lambda x: model(torch.cond, x))
    for inputs in both_signs(4):
        assert_runs_like_eager(compiled, lambda x: model(python_cond, x), *inputs)
    assert left_to_torch() == ["higher_order.cond"]
    assert reason in last_record().fallbacks[0].reason


def test_a_loop_with_a_size_that_it_computes_runs_in_torch():
    def model(loop, x):
        def body(i, y):
            torch._check(i >= 0)
            return i + 1, y + torch.arange(i).sum()

        return loop(lambda i, _: i < 4, body, (0, x * 2))[1]

    compiled = compile_partly(lambda x: model(torch.while_loop, x))
    assert_runs_like_eager(compiled, lambda x: model(python_loop, x), torch.randn(3))
    assert left_to_torch() == ["higher_order.while_loop"]


def test_gradients_pass_through_a_branch():
    layer = nn.Linear(4, 4)

    def model(cond, x):
        return cond(x.sum() > 0, layer, lambda x: layer(x).sin(), (x,)).sum()

    compiled = compile_fully(lambda x: model(torch.cond, x))
    for (x,) in both_signs(3, 4):
        actual, expected = compiled(x), model(python_cond, x)
        torch.testing.assert_close(
            *(torch.autograd.grad(y, layer.weight) for y in (actual, expected))
        )


def test_a_recurrent_layer_and_a_convolution_within_a_loop():
    gru, convolution = nn.GRU(8, 8).eval(), nn.Conv1d(3, 3, 3, padding=1)

    def model(_, loop, x):
        def body(i, y):
            return i + 1, convolution(gru(y)[0]).sort().values

        return loop(lambda i, _: i < 3, body, (torch.tensor(0), x * 2))

    check(model, [torch.randn(5, 3, 8)])


def test_a_branch_reads_a_view_of_an_updated_input():
    def model(x, row):
        x[1, 2:5].copy_(row)
        view = x.T
        return torch.cond(row.sum() > 0, lambda: view.sum(1), lambda: view.amax(1))

    compiled = compile_fully(model)
    for row in (torch.ones(3), -torch.ones(3)):
        x = torch.randn(2, 6)
        assert_same(compiled(x.clone(), row), model(x.clone(), row))
