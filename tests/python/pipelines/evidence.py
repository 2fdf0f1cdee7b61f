"""Proof that compiled code did a pipeline's work."""

import contextlib
import runpy
from collections import Counter
from pathlib import Path
from unittest import mock

import torch

import vitrify

TOLERANCE = 1e-4

HEAVY = ("mm", "addmm", "bmm", "baddbmm", "convolution", "scaled_dot_product_attention", "lstm")


@contextlib.contextmanager
def only_compiled_work():
    """In the block compiled code runs, nothing compiles, and PyTorch does none of the heavy work.

    The profiler also sees what a graph break or a skipped frame leaves to PyTorch, of which the
    backend never hears.
    """
    before = vitrify.statistics()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield
    after = vitrify.statistics()
    assert after.runs > before.runs
    assert after.graphs == before.graphs
    names = Counter(event.name.removeprefix("aten::") for event in profile.events())
    assert {name: names[name] for name in HEAVY if names[name]} == {}


def compile_fully(target, **options):
    """An operation left to PyTorch is an error. The graph may break."""
    return vitrify.compile(target, require_full_compilation=True, **options)


def run_example(name, *arguments):
    path = Path(__file__).parents[3] / "examples" / name
    runs = vitrify.statistics().runs
    with mock.patch("sys.argv", [name, *map(str, arguments)]):
        runpy.run_path(str(path), run_name="__main__")
    assert vitrify.statistics().runs > runs
