"""What it means for a model to work."""

import pytest
import torch
from checks import relative_error

import vitrify

TOLERANCE = 1e-4


def cases(names, fast):
    """Parameters for a test, all slow but those in `fast`."""
    assert set(fast) <= set(names)
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in fast)) for name in names]


@torch.no_grad()
def assert_compiles_whole_and_agrees(model, inputs, graphs=1):
    """Gives the compiled model. A model of one graph may not break it, which could hide work."""
    compiled = torch.compile(
        model, backend="vitrify", fullgraph=graphs == 1, options={"require_full_compilation": True}
    )
    before = vitrify.statistics()
    actual = compiled(*inputs)
    after = vitrify.statistics()
    assert (after.graphs - before.graphs, after.runs - before.runs) == (graphs, graphs)
    assert relative_error(actual, model(*inputs)) <= TOLERANCE
    return compiled
