"""A program serves the whole range that was asked for, or export says why it cannot."""

import contextlib
import itertools
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from exports import Call, assert_agrees, refusal, rows
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import vitrify
from vitrify import Input


@pytest.mark.parametrize("opt", [1, 4, 8])
def test_a_range_includes_size_one_whatever_the_optimum(opt):
    model = nn.Sequential(nn.Linear(6, 5), nn.GELU()).eval()
    program = vitrify.export(model, (rows(1, opt, 8, 6),))
    (port,) = program.inputs
    assert (port.min_shape, port.opt_shape, port.max_shape) == ((1, 6), (opt, 6), (8, 6))
    for batch in (1, 2, 7, 8):
        assert_agrees(program, model, torch.randn(batch, 6))
    with pytest.raises(vitrify.InputError, match="input"):
        program(torch.randn(9, 6))


def test_images_may_shrink_to_one_pixel_inside_the_model():
    model = nn.Sequential(nn.Conv2d(2, 3, 3, 2, 1), nn.MaxPool2d(2), nn.Conv2d(3, 2, 1)).eval()
    spec = Input(min_shape=(1, 2, 4, 4), opt_shape=(2, 2, 12, 16), max_shape=(3, 2, 20, 20))
    program = vitrify.export(model, (spec,))
    assert_agrees(program, model, torch.randn(1, 2, 5, 19))


def test_a_table_is_used_up_to_its_last_row():
    model = Call(lambda m, x: x + m.table[:, : x.shape[1]], table=torch.randn(2, 8, 3))
    spec = Input(min_shape=(2, 1, 3), opt_shape=(2, 8, 3), max_shape=(2, 8, 3))
    program = vitrify.export(model, (spec,))
    for length in (1, 5, 8):
        assert_agrees(program, model, torch.randn(2, length, 3))


def test_a_stated_range_may_start_at_zero():
    def extend(past, new):
        return torch.cat([past, new]).softmax(0)

    program = vitrify.export(extend, (rows(0, 3, 6, 2), Input((1, 2))))
    assert_agrees(program, extend, torch.randn(0, 2), torch.randn(1, 2))


def test_dims_are_shared_and_derived():
    def mix(a, b, c):
        return a.sum() + b.view(-1, 2).sum(1), c[1:] * 2

    n = Dim("n", max=6)
    shapes = {"a": {0: n}, "b": (2 * n,), "c": [n + 1]}
    program = vitrify.export(
        mix, (torch.randn(3), torch.randn(6), torch.randn(4)), dynamic_shapes=shapes
    )
    assert program.inputs[0].shape == program.outputs[0].shape == ("n",)
    for size in (1, 6):
        assert_agrees(program, mix, torch.randn(size), torch.randn(2 * size), torch.randn(size + 1))
    with pytest.raises(vitrify.InputError, match="'c'"):
        program(torch.randn(2), torch.randn(4), torch.randn(4))


def test_a_dim_ties_inputs_that_bring_their_own_range():
    batch = Dim("batch")
    specs = rows(1, 2, 5, 3), rows(1, 2, 5)
    program = vitrify.export(
        lambda x, y: (x * 2, y * 3), specs, dynamic_shapes=({0: batch}, {0: batch})
    )
    assert [(port.shape[0], port.max_shape[0]) for port in program.inputs] == [("batch", 5)] * 2


def test_sizes_that_the_model_ties_become_one():
    spec = rows(1, 4, 9, 2)
    program = vitrify.export(lambda x, y: x + y, (spec, spec))
    assert program.inputs[0].shape == program.inputs[1].shape


def test_an_example_of_size_one_may_vary_without_bound():
    shapes = torch.export.ShapesCollection()
    x = torch.randn(1, 3)
    shapes[x] = {0: Dim.DYNAMIC, 1: Dim.AUTO}
    model = nn.Linear(3, 2)
    program = vitrify.export(model, (x,), dynamic_shapes=shapes)
    assert program.inputs[0].max_shape == (None, 3)
    assert_agrees(program, model, torch.randn(100, 3))


def test_dim_auto_varies_only_what_can():
    model, x = nn.Conv1d(2, 3, 3), torch.randn(1, 2, 9)
    (port,) = vitrify.export(model, (x,), dynamic_shapes=([Dim.AUTO] * 3,)).inputs
    assert port.max_shape == (1, 2, None)
    assert 3 <= port.min_shape[2] <= 4


def test_a_size_of_two_may_be_shortened():
    program = vitrify.export(lambda x: x[1:] * x[:-1].sum(), (rows(2, 2, 9, 3),))
    assert program(torch.ones(9, 3)).tolist() == [[24] * 3] * 8


def test_numbers_are_computed_from_sizes():
    def scale(x):
        n = x.shape[0]
        return x * n**-0.5 + 1 / n, n * 2

    program = vitrify.export(scale, (rows(1, 3, 5),))
    assert_agrees(program, scale, torch.randn(4))
    assert program(torch.randn(5))[1] == 10


def test_a_model_that_is_wrong_at_size_one_is_refused():
    def center(x):
        if x.shape[0] == 1:
            return x
        return x - x.mean(0)

    message = refusal(center, (rows(1, 4, 8, 3),))
    assert "the smallest shape (x.shape[0] = 1)" in message
    assert "if x.shape[0] == 1:" in message
    assert_agrees(vitrify.export(center, (rows(2, 4, 8, 3),)), center, torch.randn(2, 3))


def test_a_squeeze_that_only_size_one_meets_is_refused():
    assert "has the shape [1, 3], not [3]" in refusal(
        lambda x: x.squeeze() * 2, (rows(1, 4, 8, 3),)
    )


def test_one_size_of_one_is_checked_beside_larger_ones():
    def center(x):
        return x - x.mean(1, keepdim=True) if x.shape[0] > 1 else x * (x.shape[1] - 1)

    spec = Input(min_shape=(1, 1), opt_shape=(3, 3), max_shape=(4, 4))
    assert "a size of 1 for x.shape[0]" in refusal(center, (spec,))


def test_a_test_for_size_one_that_changes_nothing_is_harmless():
    def attend(x):
        x = x[None, None]
        return nn.functional.scaled_dot_product_attention(x, x, x, is_causal=bool(x.shape[2] > 1))

    assert_agrees(vitrify.export(attend, (rows(1, 4, 8, 4),)), attend, torch.randn(1, 4))


def test_a_decision_on_a_size_within_the_range_is_refused():
    def clip(x):
        return x.clamp(max=100) if x.shape[0] > 6 else x

    message = refusal(clip, (rows(2, 4, 8),))
    assert "only if x.shape[0] <= 6, which is false at the largest shape" in message
    assert "x.clamp(max=100) if" in message


def test_what_the_model_assumes_of_a_size_is_checked_on_each_call():
    def halve(x):
        return x * 2 if x.shape[0] % 4 == 0 else x

    program = vitrify.export(halve, (rows(4, 8, 16),))
    assert_agrees(program, halve, torch.randn(12))
    with pytest.raises(vitrify.InputError, match="the model, which needs"):
        program(torch.randn(6))


def test_a_view_refuses_a_size_that_it_cannot_divide():
    program = vitrify.export(lambda x: x.view(-1, 2).sum(1), (rows(2, 6, 10),))
    assert program(torch.ones(4)).tolist() == [2, 2]
    with pytest.raises(vitrify.InputError):
        program(torch.ones(5))


def test_a_size_that_python_fixes_is_refused_with_its_line():
    def scale(x):
        return x / math.sqrt(len(x))

    message = refusal(scale, (rows(2, 4, 8),))
    assert "x.shape[0] should vary" in message
    assert "math.sqrt(len(x))" in message


def test_a_range_that_the_model_cannot_take_is_refused():
    spec = Input(min_shape=(1, 1, 2), opt_shape=(1, 1, 8), max_shape=(1, 1, 9))
    assert "the model itself fails at the smallest shape" in refusal(nn.Conv1d(1, 1, 3), (spec,))


@pytest.mark.parametrize(
    ("keywords", "error", "text"),
    [
        ({}, TypeError, "takes a shape, or else"),
        ({"shape": (1,), "max_shape": (2,)}, TypeError, "takes a shape, or else"),
        ({"shape": 3}, TypeError, "tuple of integers"),
        ({"shape": (-1, 3)}, ValueError, "negative"),
        ({"min_shape": (2,), "opt_shape": (1,), "max_shape": (3,)}, ValueError, "axis 0"),
        ({"min_shape": (1,), "opt_shape": (1, 1), "max_shape": (3,)}, ValueError, "number of axes"),
        ({"shape": (1,), "dtype": torch.complex64}, ValueError, "dtype must be"),
        ({"shape": (1,), "name": ""}, TypeError, "name must be"),
    ],
)
def test_a_bad_input_is_refused(keywords, error, text):
    with pytest.raises(error, match=text):
        Input(**keywords)


def test_a_dtype_may_be_anyones():
    dtypes = torch.int64, np.int64, np.dtype("int64"), "int64"
    assert {Input((1,), dtype=dtype).dtype for dtype in dtypes} == {"int64"}


def test_an_input_needs_no_pytorch():
    code = f"import sys; sys.path = {sys.path}; import vitrify; vitrify.Input((1,))"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"], check=True)


@pytest.mark.parametrize(
    ("shapes", "text"),
    [
        ({"z": {0: Dim("n")}}, r"an entry for each of \['x', 'y', 'k'\]"),
        ({"x": {2: Dim("n")}}, "which has 1 axes"),
        ({"x": {0: "n"}}, "not a Dim"),
        ({"x": {0: 5}}, "contradict"),
        ({"x": {0: Dim("n", max=2)}}, "does not allow"),
        ({"x": {0: 2 * Dim("n")}}, "does not allow"),
        ({"x": {0: Dim("n")}, "y": {0: Dim("n")}}, "an earlier axis makes it 3"),
        ({"k": Dim.DYNAMIC}, "pass a tensor"),
    ],
)
def test_bad_dynamic_shapes_are_refused(shapes, text):
    with pytest.raises(vitrify.OptionError, match=text):
        vitrify.export(
            lambda x, y, k: x * k, (torch.ones(3), torch.ones(4), 2), dynamic_shapes=shapes
        )


def assign_ends(x):
    y = x.clone()
    y[..., -4:] = 0
    y[..., :3] += 1
    return y


AT_EVERY_WIDTH = {
    "max_pool": lambda x: F.max_pool2d(x, 2, 2, 1, ceil_mode=True),
    "avg_pool": lambda x: F.avg_pool2d(x, 2, 3, 1, ceil_mode=True),
    "slices": lambda x: (x[..., :5] * 2, x[..., -4:] + 1, x[:, 0, ..., 3:6].sum(-1), x[..., 3::2]),
    "assignments": assign_ends,
}


@pytest.mark.parametrize("opt", [4, 7])
@pytest.mark.parametrize("name", AT_EVERY_WIDTH)
def test_an_operation_that_tests_a_size_is_right_at_every_size(name, opt):
    spec = Input(min_shape=(1, 2, 4, 2), opt_shape=(1, 2, 4, opt), max_shape=(1, 2, 4, 8))
    program = vitrify.export(AT_EVERY_WIDTH[name], (spec,))
    for width in range(2, 9):
        assert_agrees(program, AT_EVERY_WIDTH[name], torch.randn(1, 2, 4, width))


@pytest.mark.parametrize("opts", [(3, 5), (5, 3), (4, 4)])
def test_a_slice_by_another_inputs_size_is_right_for_every_pair(opts):
    def head(a, b):
        return b[: a.shape[0]] * 2

    program = vitrify.export(head, tuple(rows(1, opt, 6) for opt in opts))
    for sizes in itertools.product(range(1, 7), repeat=2):
        assert_agrees(program, head, *map(torch.randn, sizes))


@pytest.mark.parametrize(
    ("function", "refused"), [(lambda x: x[2:].squeeze() * 2, 3), (lambda x: x.chunk(4), 6)]
)
def test_a_size_at_which_an_operation_would_go_another_way_is_refused(function, refused):
    program = vitrify.export(function, (torch.randn(8),), dynamic_shapes=({0: Dim("n", max=12)},))
    assert_agrees(program, function, torch.randn(11))
    with pytest.raises(vitrify.InputError):
        program(torch.randn(refused))


@pytest.mark.parametrize("dim", [Dim("n", min=0, max=40), Dim("n"), Dim.DYNAMIC(min=0)])
def test_a_dim_may_start_at_zero(dim):
    def running(x):
        return x.cumsum(0), x.cummax(0).values, x[:3].sum(0)

    program = vitrify.export(running, (torch.randn(4, 2),), dynamic_shapes=({0: dim},))
    for length in (0, 1, 2, 17, 40):
        assert_agrees(program, running, torch.randn(length, 2))


@pytest.mark.parametrize(
    "function", [lambda x: x.max(), lambda x: x.sum() + (x.shape[0] > 0 and 1)]
)
def test_a_dim_starts_at_one_if_the_trace_does_not_hold_at_zero(function):
    program = vitrify.export(function, (torch.randn(4),), dynamic_shapes=({0: Dim("n", max=9)},))
    assert_agrees(program, function, torch.randn(1))
    with contextlib.suppress(vitrify.InputError):
        assert_agrees(program, function, torch.randn(0))


@pytest.mark.parametrize(
    ("factor", "mode"), [(0.7, "nearest"), (0.7, "bilinear"), (2**0.5, "nearest")]
)
def test_a_scale_factor_rounds_as_eagers_does_at_every_size(factor, mode):
    def resize(x):
        return F.interpolate(x, scale_factor=factor, mode=mode)

    spec = Input(min_shape=(1, 1, 2, 2), opt_shape=(1, 1, 8, 9), max_shape=(1, 1, 1024, 1024))
    program = vitrify.export(resize, (spec,))
    for size in [*range(2, 24), *range(30, 400, 10)]:
        # The coordinates of a long axis round, so its values change slowly.
        x = torch.linspace(0, 1, size)[:, None] + torch.rand(3)
        assert_agrees(program, resize, x[None, None])


def test_an_example_that_is_halved_to_one_does_not_fix_the_result():
    def halve(x):
        return F.max_pool2d(x, 2) + torch.ones(2, 1, 1)

    spec = Input(min_shape=(2, 4, 2), opt_shape=(2, 4, 3), max_shape=(2, 4, 9))
    program = vitrify.export(halve, (spec,))
    for width in range(2, 10):
        assert_agrees(program, halve, torch.randn(2, 4, width))
