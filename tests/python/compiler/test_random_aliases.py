"""Random programs that write to their inputs, on strided views that may share one memory.

The numbers are small and whole, so every answer is exact. VITRIFY_RANDOM_GRAPHS says which seeds to
run, as it does for test_random_graphs.py.
"""

import os
import random

import numpy as np
import pytest
import torch

import vitrify

SEEDS = range(*map(int, os.environ.get("VITRIFY_RANDOM_GRAPHS", "12").split(":")))
SHAPES = ((3, 4), (4, 6), (5, 3))
PARTS = ("", "", "[1:]", "[:, 1:]", "[:, ::2]", ".t()", "[1]", "[:, -1]")
WRITES = (".add_(1)", ".mul_(2)", ".neg_()", ".add_({other}.sum())", ".copy_({other}.amax())")
READS = ("{x}", "{x} * 2", "{x} + {other}.amin()", "{x}.unsqueeze(0)", "{x}.view({x}.shape)")


def draw_function(draw):
    def fill(template):
        x, other = (draw.choice("ab") + draw.choice(PARTS) for _ in range(2))
        return template.format(x=x, other=other)

    lines = []
    for number in range(3):
        if number == 1 or draw.random() < 0.5:
            lines.append(fill("{x}" + draw.choice(WRITES)))
        lines.append(f"y{number} = {fill(draw.choice(READS))}")
    source = "\n    ".join(["def function(a, b):", *lines, "return y0, y1, y2"])
    print(source)
    exec(source, scope := {})
    return scope["function"]


def draw_views(draw):
    """A function from two memories and a shape to the two inputs."""
    ways = [
        (draw.random() < 0.7, draw.randint(0, 2), draw.choice((1, 1, 2)), draw.random() < 0.3)
        for _ in "ab"
    ]
    print(ways)

    def view(memories, shape, is_first, start, step, is_turned):
        memory = memories[0 if is_first else 1]
        return (memory.t() if is_turned else memory)[start:, start::step][: shape[0], : shape[1]]

    return lambda memories, shape: [view(memories, shape, *way) for way in ways]


def outcome(function, views, shape):
    values = torch.randint(-9, 10, (2, 16, 16), generator=torch.Generator().manual_seed(0))
    memories = [memory.float() for memory in values]
    with torch.no_grad():
        return function(*views(memories, shape)), memories


@pytest.mark.filterwarnings("ignore::vitrify.FallbackWarning")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_compiled_function_gives_and_writes_what_eager_does(seed):
    draw = random.Random(seed)
    function, views = draw_function(draw), draw_views(draw)
    compiled = torch.compile(function, backend="vitrify")
    runs = vitrify.statistics().runs
    apart = [lambda memories, shape: [x[: shape[0], 1 : shape[1] + 1] for x in memories]]
    for each in [views, *apart][:: draw.choice((1, -1))]:
        for shape in SHAPES:
            actual, expected = (outcome(f, each, shape) for f in (compiled, function))
            torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert vitrify.statistics().runs > runs


@pytest.mark.parametrize("seed", SEEDS)
def test_a_saved_program_does_too_or_refuses_inputs_that_overlap(seed):
    draw = random.Random(seed)
    function, views = draw_function(draw), draw_views(draw)
    spec = vitrify.Input(min_shape=(3, 3), opt_shape=(4, 5), max_shape=(5, 6))
    program = vitrify.export(function, (spec, spec))
    for shape in SHAPES:
        if np.shares_memory(*(x.numpy() for x in views(torch.zeros(2, 16, 16), shape))):
            with pytest.raises(vitrify.InputError, match="shares memory"):
                outcome(program, views, shape)
        else:
            actual, expected = (outcome(f, views, shape) for f in (program, function))
            torch.testing.assert_close(actual, expected, rtol=0, atol=0)
