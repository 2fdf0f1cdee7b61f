"""Compares the total throughput of four processes on two cores with that of one.

python -m benchmarks.sharing

Every process uses two threads, as it would by default. The exit status is 1 if Vitrify's four keep
less than 70 % of one's throughput.
"""

import argparse
import contextlib
import functools
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import vitrify
from vitrify.tools.sweep.rounds import interleave
from vitrify.tools.sweep.worker import Worker

CORES = 2
PROCESSES = 4
LEAST_SHARE = 0.7

REST_SECONDS = 2
"""Long enough for a process to forget that it was crowded."""

SHAPES = {"perceptron": (64, 256), "convolutions": (1, 64, 56, 56)}
"""A call of the first is far shorter than a time slice, and one of the second is longer."""

ENGINES = {"eager": True, "compiled": True, "program": True, "program, no PyTorch": False}
"""Whether each runs in a process that has imported PyTorch, and so has its threads."""


def make_model(workload: str) -> tuple[Any, Any]:
    import torch
    from torch import nn

    def layer() -> nn.Module:
        return nn.Linear(256, 256) if workload == "perceptron" else nn.Conv2d(64, 64, 3, padding=1)

    torch.manual_seed(0)
    depth = 3 if workload == "perceptron" else 12
    model = nn.Sequential(*(part for _ in range(depth) for part in (layer(), nn.ReLU())))
    return model.requires_grad_(False), torch.ones(SHAPES[workload])


@functools.cache
def make_call(engine: str, workload: str, folder: Path) -> Callable[[], object]:
    if not ENGINES[engine]:
        assert "torch" not in sys.modules
        return functools.partial(vitrify.load(folder / workload), np.ones(SHAPES[workload], "f4"))
    import torch

    model, x = make_model(workload)
    if engine == "compiled":
        options: Any = {"require_full_compilation": True}
        model = torch.compile(model, backend="vitrify", fullgraph=True, options=options)
    elif engine == "program":
        model = vitrify.load(folder / workload)
    return functools.partial(model, x)


class Caller:
    """What each worker holds."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def rate(self, engine: str, workload: str, deadline: float) -> float:
        call = make_call(engine, workload, self._folder)
        start, count = time.monotonic(), 0
        while count == 0 or time.monotonic() < deadline:
            call()
            count += 1
        return count / (time.monotonic() - start)


def start_worker(folder: Path, cleanup: contextlib.ExitStack) -> Worker:
    worker = Worker(folder / "log", {"OMP_NUM_THREADS": str(CORES)}, timeout=None)
    cleanup.callback(worker.close)
    worker.create(Caller, folder)
    return worker


def throughput(workers: Sequence[Worker], engine: str, workload: str, seconds: float) -> float:
    """Calls a second, of all the workers together."""
    deadline = time.monotonic() + seconds
    with ThreadPoolExecutor(len(workers)) as threads:
        rates = threads.map(lambda worker: worker.call("rate", engine, workload, deadline), workers)
        return float(sum(rates))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1, help="of each measurement")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    arguments = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])

    cases = [(engine, workload) for workload in SHAPES for engine in arguments.engines]
    rates: dict[tuple[str, str, int], list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as cleanup:
        for workload in SHAPES:
            model, x = make_model(workload)
            vitrify.export(model, (x,)).save(Path(name, workload))
        pools = {
            has_torch: [start_worker(Path(name), cleanup) for _ in range(PROCESSES)]
            for has_torch in {ENGINES[engine] for engine in arguments.engines}
        }
        for engine, workload in cases:
            throughput(pools[ENGINES[engine]], engine, workload, seconds=0)
        for order in interleave(cases, arguments.rounds):
            time.sleep(REST_SECONDS)
            for count in (1, PROCESSES):
                for engine, workload in order:
                    workers = pools[ENGINES[engine]][:count]
                    rate = throughput(workers, engine, workload, arguments.seconds)
                    rates[engine, workload, count].append(rate)

    print(f"{'calls a second, median':36}{'one':>8}{'four':>8}{'kept':>7}")
    shares = []
    for engine, workload in cases:
        one, four = (statistics.median(rates[engine, workload, count]) for count in (1, PROCESSES))
        print(f"{workload:14}{engine:22}{one:8.0f}{four:8.0f}{four / one:7.0%}")
        shares += [four / one] if engine != "eager" else []
    if min(shares, default=1) < LEAST_SHARE:
        raise SystemExit(f"Four processes keep less than {LEAST_SHARE:.0%} of one's throughput.")


if __name__ == "__main__":
    from benchmarks import sharing  # Workers find `Caller` by its module's name.

    sharing.main()
