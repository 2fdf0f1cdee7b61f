"""Memory stays flat, however many calls, shapes and models a process has seen."""

import ctypes
import gc
import inspect
import logging
import weakref
from pathlib import Path

import pytest
import torch
from footprint import collect, resident_bytes
from serving import build, each_kind, frozen, perceptron
from torch import nn

import vitrify

pytestmark = pytest.mark.usefixtures("small_pages")

NOISE = 1 << 20
"""A single allocation left by each of 100,000 calls would take three times as much."""

PYTORCHS_RECORDS = 200 << 10
"""What PyTorch itself keeps for good of each graph that it has traced, with any backend."""


def private_bytes():
    collect()
    ctypes.CDLL(None).malloc_trim(0)
    return resident_bytes(with_files=False)


def code_bytes():
    """The executable memory that comes from no file."""
    collect()
    rows = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    spans = [row[0].split("-") for row in rows if "x" in row[1] and len(row) == 5]
    return sum(int(end, 16) - int(start, 16) for start, end in spans)


@pytest.mark.slow
@each_kind
def test_100_000_calls(kind):
    x = torch.randn(2, 64)
    served = build(kind, perceptron(32), x)

    def resident_after(calls):
        for _ in range(calls):
            served(x)
        return private_bytes()

    before = resident_after(2000)
    assert resident_after(100_000) - before < NOISE


@each_kind
def test_1000_shapes(kind):
    model, x = perceptron(32), torch.randn(1002, 64)
    served = build(kind, model, x[:64], most_rows=1002)
    for rows in (1002, 1001, 2):
        torch.testing.assert_close(served(x[:rows]), model(x[:rows]))
    code, resident = code_bytes(), private_bytes()
    for rows in range(2, 1002):
        served(x[:rows])
    assert code_bytes() == code
    assert private_bytes() - resident < NOISE / 2


def in_place(model, x):
    return vitrify.compile(model, require_full_compilation=True)


def after_a_reset(model, x):
    torch.compiler.reset()
    return build("compiled", model, x)


def exported(model, x):
    return build("program", model, x)


each_way = pytest.mark.parametrize("make", [in_place, after_a_reset, exported])


def use(make, width):
    if make is in_place and "isolate_recompiles" not in inspect.signature(torch.compile).parameters:
        pytest.skip("this release of PyTorch shares graphs among all models, and so keeps them")
    model, x = frozen(nn.Linear(512, width)), torch.randn(4, 512)
    expected, served = model(x), make(model, x)
    torch.testing.assert_close(served(x), expected)
    return served, model[0].weight


def held_by_vitrify(make):
    if make is after_a_reset:
        torch.compiler.reset()
    return code_bytes(), vitrify.statistics().prepared_bytes


@each_way
def test_a_model_that_is_dropped_takes_its_code_and_its_weights_with_it(make):
    empty = held_by_vitrify(make)
    served, weight = use(make, 1021)
    assert code_bytes() > empty[0]
    reference = weakref.ref(weight)
    del served, weight
    assert held_by_vitrify(make) == empty
    assert reference() is None


@pytest.mark.slow
@each_way
def test_200_models_that_are_dropped(make, monkeypatch):
    """The first hundred fill PyTorch's bounded caches, and the second must add little."""

    def resident_after(widths):
        for width in widths:
            use(make, width)
            if width % 10 == 0:
                gc.collect()
        return private_bytes()

    # With pytest listening, Dynamo would write a trace of each compile, and both would keep it.
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])
    empty, halfway = held_by_vitrify(make), resident_after(range(1024, 1124))
    growth = resident_after(range(1124, 1224)) - halfway
    assert held_by_vitrify(make) == empty
    assert growth < 100 * PYTORCHS_RECORDS


@pytest.mark.slow
def test_a_program_that_is_loaded_and_dropped_200_times(tmp_path, monkeypatch):
    """PyTorch has no part in this, so nothing at all may stay."""
    x = torch.randn(4, 512)
    build("program", frozen(nn.Linear(512, 1024)), x).save(tmp_path / "model.vitrify")
    monkeypatch.setenv("VITRIFY_CACHE_MB", "0")

    def state_after(loads):
        for _ in range(loads):
            vitrify.load(tmp_path / "model.vitrify")(x)
        return code_bytes(), len(list(Path("/proc/self/fd").iterdir())), private_bytes()

    *before, resident_before = state_after(20)
    *after, resident_after = state_after(200)
    assert after == before
    assert resident_after - resident_before < NOISE
