"""Random programs against eager.

VITRIFY_RANDOM_GRAPHS says which seeds to run under each instruction set: a count, such as `5000`,
or a range, such as `1234:1235`. Run with `-s` to see the seed of a program that kills the process.
"""

import os

import pytest
import torch
from generator import generate
from programs import Line, Program, failure_of, shrink, tolerances

import vitrify
from vitrify import _core

X86 = ["sse4", "avx2", "avx512"]
# These programs use no dot product, which is all that a suffix adds.
HOST = _core.host_isa().partition("_")[0]
ISAS = X86[: X86.index(HOST) + 1] if HOST in X86 else [HOST]
QUICK_GRAPHS = 120
"""Shared out among the instruction sets."""


def seeds_for(isa):
    if setting := os.environ.get("VITRIFY_RANDOM_GRAPHS"):
        return range(*map(int, setting.split(":")))
    return range(ISAS.index(isa), QUICK_GRAPHS, len(ISAS))


def report(seed, program, kind):
    small = shrink(program, lambda candidate: isinstance(failure_of(candidate), kind))
    return f"seed {seed} fails, and shrinks to\n{small}\n{failure_of(small)}\n"


@pytest.mark.parametrize("isa", ISAS)
def test_random_programs_give_eagers_answers(isa, monkeypatch):
    monkeypatch.setenv("VITRIFY_ISA", isa)
    runs = vitrify.statistics().runs
    failures = []
    for seed in seeds_for(isa):
        print(f"seed {seed}", flush=True)
        program = generate(seed)
        if failure := failure_of(program):
            failures.append(report(seed, program, type(failure)))
            print(failures[-1], flush=True)
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
    assert vitrify.statistics().runs > runs


def test_a_seed_always_gives_the_same_program():
    first, second = generate(7), generate(7)
    assert str(first) == str(second) != str(generate(8))
    assert torch.equal(first.lines[0].examples[0], second.lines[0].examples[0])


def test_a_failure_shrinks_to_the_line_that_causes_it():
    def fails(program):
        return "F.conv" in program.source()

    programs = map(generate, range(1000))
    small = shrink(next(p for p in programs if fails(p) and len(p.lines) > 12), fails)
    assert len([line for line in small.lines if line.expression]) == 1


def test_a_small_error_is_noticed():
    x = torch.randn(5, 7)
    for error, is_noticed in ((0, False), (1e-3, True)):
        lines = Line("v0", (x,)), Line("v1", (x.tanh() + error,), "v0.tanh()", rounds=True)
        assert (failure_of(Program(lines, ("v1",), {})) is not None) == is_noticed


def test_only_rounding_is_tolerated():
    x = torch.randn(5, 7)
    moved = Line("v1", (x.flip(0),), "v0.flip(0)")
    rounded = Line("v2", (x.flip(0).tanh(),), "v1.tanh()", rounds=True)
    allowed = tolerances(Program((Line("v0", (x,)), moved, rounded), ("v2",), {}), 0)
    assert allowed["v1"] == 0 < allowed["v2"] < 1e-3
