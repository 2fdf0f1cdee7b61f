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
def only_compiled_work(but=()):
    """In the block compiled code runs, nothing compiles, and PyTorch does none of the heavy work.

    The profiler also sees what a graph break or a skipped frame leaves to PyTorch, of which the
    backend never hears. `but` names exactly the operations that are known to be left so.
    """
    before = vitrify.statistics()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield
    after = vitrify.statistics()
    assert after.runs > before.runs
    assert after.graphs == before.graphs, "something was compiled again"
    names = Counter(event.name.removeprefix("aten::") for event in profile.events())
    left = {name: names[name] for name in HEAVY if names[name]}
    assert set(left) == set(but), f"PyTorch ran {left}"


def compile_fully(target, **options):
    """An operation left to PyTorch is an error. The graph may break."""
    return vitrify.compile(target, require_full_compilation=True, **options)


def run_example(name, *arguments):
    path = Path(__file__).parents[3] / "examples" / name
    runs = vitrify.statistics().runs
    with mock.patch("sys.argv", [name, *map(str, arguments)]):
        runpy.run_path(str(path), run_name="__main__")
    assert vitrify.statistics().runs > runs
