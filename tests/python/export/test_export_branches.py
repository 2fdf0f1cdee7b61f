"""Control flow becomes part of the program, and what cannot is listed."""

import pytest
import torch
from checks import OPAQUE, opaque
from exports import Call, assert_agrees, refusal, rows, stage
from torch import nn

import vitrify
from vitrify import Input
from vitrify.frontend.export.exploring import MOST_PATHS

X = torch.tensor([0.5, 1.0, 2.0])

TESTS = {
    "tensor": lambda x: x.sum() > 0,
    "float": lambda x: x.sum().item() / 2 > 0.5,
    "int": lambda x: (x > 0).sum().item() + 1 == 4,
    "equal": lambda x: torch.equal(x, x.abs()),
    "and": lambda x: x[0] > 0 and not x[1] < 0,
}


@pytest.mark.parametrize("test", TESTS.values(), ids=TESTS)
def test_a_python_if_takes_either_side(test):
    def choose(x):
        return x.exp() + torch.tensor([1.0, 2, 3]) if test(x) else x * torch.tensor([4.0, 5, 6])

    program = vitrify.export(choose, (X,))
    for x in (X, -X):
        assert_agrees(program, choose, x)


def test_nested_ifs_serve_a_range():
    def ladder(x):
        if x.mean() > 0:
            return x * 2 if x.max() > 1 else x + 5
        x = x.abs()
        return x.sqrt() if x.min() > 1 else x.cumsum(0)

    program = vitrify.export(ladder, (rows(1, 3, 6),))
    for x in (X, X[:1], -X, -X[2:]):
        assert_agrees(program, ladder, x)


def test_what_comes_before_an_if_is_computed_once(tmp_path):
    def forward(model, x):
        y = model.recurrent(model.first(x))[0]
        return y.sin() if y.sum() > 0 else y.cos()

    model = Call(forward, first=nn.Linear(4, 4), recurrent=nn.GRU(4, 4))
    program = vitrify.export(model, (Input((3, 4)),), debug=tmp_path / "if")
    assert_agrees(program, model, torch.randn(3, 4))
    model.function = lambda m, x: m.recurrent(m.first(x))[0]
    vitrify.export(model, (Input((3, 4)),), debug=tmp_path / "plain")
    branched, plain = (stage(tmp_path / name, "lowered") for name in ("if", "plain"))
    assert "branch" in branched
    for operation in ("matmul", "loop"):
        assert branched.count(operation) == plain.count(operation) > 0


def test_state_may_change_on_one_side():
    def forward(model, x):
        model.calls += 1
        if model.calls % 2 == 0:
            model.total += x
        return model.total * 2

    model = Call(forward, calls=torch.tensor(0), total=torch.zeros(3))
    program = vitrify.export(model, (X,))
    for _ in range(4):
        assert_agrees(program, model, torch.randn(3))


def test_a_repeated_test_is_one_decision():
    def repeat(x, flag):
        for _ in range(2 * MOST_PATHS):
            x = x + 1 if flag else x - 2
        return x

    program = vitrify.export(repeat, (X, torch.tensor(True)))
    for flag in (True, False):
        assert_agrees(program, repeat, X, torch.tensor(flag))


def test_a_side_that_raises_makes_the_program_raise():
    def root(_, x):
        if (x < 0).any():
            raise ValueError("negative")
        assert x.max() < 100, "too large"
        return x.sqrt()

    program = vitrify.export(Call(root), (Input((3,)),))
    assert_agrees(program, Call(root), X)
    for x, message in ((-X, "ValueError: negative"), (X * 100, "AssertionError: too large")):
        with pytest.raises(IndexError, match=message):
            program(x)


def test_only_the_side_that_is_taken_runs():
    def look_up(table, index):
        return table[index] if index.max() < 3 else table[:2]

    with pytest.warns(vitrify.AccuracyWarning, match="could not check .* True at"):
        program = vitrify.export(look_up, (X, torch.tensor([7, 1])))
    for index in ([7, 1], [2, 0]):
        assert_agrees(program, look_up, X, torch.tensor(index))


def test_the_side_that_the_example_does_not_take_is_checked():
    def rare(x):
        if x.sum() > 1000:
            return x if x.shape[0] == 1 else x * 2
        return x + 1

    assert "on the side that is True at" in refusal(rare, (rows(1, 3, 4),))


def test_both_sides_of_a_cond_are_checked():
    def rare(x):
        wrong_at_one = lambda x: x * (3 if x.shape[0] == 1 else 2)  # noqa: E731
        return torch.cond(x.sum() > 1000, wrong_at_one, lambda x: x + 1, (x,))

    assert "True in torch.cond" in refusal(rare, (rows(1, 3, 4),))


def test_cond_and_while_loop():
    def forward(model, x):
        x = torch.cond(x.sum() > 0, lambda x: model.layer(x), lambda x: x - 1, (x,))
        x = torch.cond(x.shape[0] > 2, torch.sin, torch.cos, (x,))
        return torch.while_loop(lambda x: x.abs().sum() < 50, lambda x: (x.abs() * 2 + 1,), (x,))[0]

    model = Call(forward, layer=nn.Linear(3, 3))
    program = vitrify.export(model, (rows(1, 2, 4, 3),))
    with torch.compiler.set_stance("force_eager"):
        for x in (X[None], -X.repeat(4, 1)):
            assert_agrees(program, model, x)


def test_a_number_from_a_tensor_may_scale_another():
    def normalise(x):
        return x / x.max().item() + (x > 0).sum().item()

    assert_agrees(vitrify.export(normalise, (X,)), normalise, X - 0.7)


def test_a_python_loop_on_data_is_refused():
    def grow(x):
        while x.sum() < 100:
            x = x * 2
        return x

    message = refusal(grow, (X,))
    assert f"more than {MOST_PATHS} paths" in message
    assert "while x.sum() < 100:" in message
    assert "torch.while_loop" in message


@pytest.mark.slow
def test_as_many_paths_as_the_limit_export():
    def ladder(x, steps):
        for step in range(steps):
            if x[0] < step:
                return x * step
        return x

    program = vitrify.export(ladder, (X, MOST_PATHS - 1))
    assert_agrees(program, ladder, X + 9, MOST_PATHS - 1)
    assert "paths" in refusal(ladder, (X, MOST_PATHS))


def test_sides_of_different_shapes_are_refused():
    message = refusal(lambda x: x if x.sum() > 0 else x[:2], (X,))
    assert "float32[3]" in message and "float32[2]" in message and "x.sum() > 0" in message


def test_every_obstacle_is_listed_with_its_line():
    def hopeless(model, x):
        y = model.dropout(opaque(x))
        if y.sum() > 0:
            return y[y > 1].sum()
        z = torch.cond(y.sum() > 1, lambda y: opaque(y + 1), torch.sin, (y,))
        return torch.from_numpy(z.numpy()).sum()

    message = refusal(Call(hopeless, dropout=nn.Dropout()).train(), (X,))
    for obstacle in (
        (OPAQUE, "y = model.dropout(opaque(x))", "register_decomposition"),
        ("model.eval()",),
        ("return y[y > 1].sum()", "torch.where"),
        ("z = torch.cond(",),
        ("z.numpy()", "move it out of the model"),
    ):
        assert all(text in message for text in obstacle), message
    assert message.startswith("5 obstacles"), message


def test_a_loop_over_a_number_from_data_is_refused():
    def repeat(x):
        for _ in range(int(x[0])):
            x = x * 2
        return x

    message = refusal(repeat, (X,))
    assert "range(int(x[0]))" in message and "torch.while_loop" in message
