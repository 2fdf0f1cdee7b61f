"""Bounds what 64 cores would gain over one, for the plan that Vitrify makes for so many.

That plan runs here, to time its steps. The gain is over one core with this machine's own plan.
"""

import argparse
import copy
import functools
import math
import os
import statistics
from typing import Any
from unittest import mock

import torch

import vitrify
from benchmarks.results import MANY_CORES, Breakdown
from benchmarks.workloads import WORKLOADS, build
from vitrify import _core

Steps = list[tuple[int, float, bool]]


def on_one_core(steps: Steps, threads: int) -> float:
    return sum(seconds * tasks / math.ceil(tasks / threads) for tasks, seconds, _ in steps if tasks)


def median_steps(runs: list[Any]) -> Steps:
    return [
        (step[0][1], statistics.median(each[3] for each in step), step[0][4])
        for step in zip(*runs, strict=True)
    ]


@torch.no_grad()
def measure(name: str, rounds: int) -> tuple[float, float]:
    """The bound, and the work of the plan for many cores over that of this machine's."""
    model, inputs = build(name)
    threads, plans = torch.get_num_threads(), []
    for cores in (threads, MANY_CORES):
        torch.compiler.reset()
        with mock.patch.dict(os.environ, VITRIFY_CORES=str(cores)):
            compiled = vitrify.compile(copy.deepcopy(model))
            compiled(*inputs)
            runs = [_core.time_steps(functools.partial(compiled, *inputs)) for _ in range(rounds)]
        plans.append(median_steps(runs))
        del compiled
    work = on_one_core(plans[1], threads) / on_one_core(plans[0], threads)
    return Breakdown.of(plans[1], threads, 0, 0).speedup_bound / work, work


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    print("| workload | bound | work |\n|---|--:|--:|")
    for name in options.workloads:
        bound, work = measure(name, options.rounds)
        print(f"| `{name}` | {bound:.0f} | {work:.2f} |", flush=True)


if __name__ == "__main__":
    main()
