"""Times models on a GPU, in eager, under Vitrify and its schemes, and in Inductor's modes.

Each trial starts with empty caches, and its answer is checked against eager's. Results are written
as JSON as soon as they are known.
"""

import argparse
import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks import full_size
from benchmarks.gpu_trial import ENGINES, OURS, SCHEMES, WORKLOADS, Trial
from benchmarks.pools import WorkerPool
from vitrify.tools.sweep.worker import Worker, WorkerError

TOLERANCE = 2e-2
"""Of the error's norm over the result's. Both sides round to float16 after each of many layers."""

Name = tuple[str, str]
"""A workload and an engine."""


def _run_together(
    pool: WorkerPool, names: Sequence[Name], profiles: bool
) -> Iterator[tuple[Name, dict[str, Any]]]:
    """All compile at once. Then each is timed while the others are stopped."""
    workers: dict[Name, Worker] = {name: pool.spawn("-".join(name)) for name in names}
    with ThreadPoolExecutor(len(names)) as threads:
        starts = {name: threads.submit(workers[name].create, Trial, *name) for name in names}
    for name, worker in workers.items():
        result: dict[str, Any] = {}
        try:
            starts[name].result()
            result |= worker.call("measure")
            result |= worker.call("profile") if profiles else {}
        except WorkerError as error:
            result["failure"] = str(error)
        yield name, result
    for name in names:
        pool.dismiss("-".join(name))


def _is_right(engine: str, result: dict[str, Any]) -> bool:
    return "failure" not in result and (engine in SCHEMES or result["relative_error"] <= TOLERANCE)


def _line(engine: str, result: dict[str, Any]) -> str:
    if "seconds" not in result:
        return str(result["failure"])
    verdict = "" if _is_right(engine, result) else f" ({result.get('failure', 'WRONG')})"
    return (
        f"{result['seconds'] * 1e3:9.3f} ms, first call {result['first_call_seconds']:5.1f} s, "
        f"error {result['relative_error']:.1e}{verdict}"
    )


def _parse() -> tuple[argparse.Namespace, list[Name]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads",
        nargs="*",
        metavar="NAME[:ENGINE]",
        default=[*full_size.WORKLOADS, *full_size.DIFFUSION],
        help=", ".join(WORKLOADS),
    )
    parser.add_argument("--engines", nargs="+", choices=list(ENGINES), default=list(ENGINES))
    parser.add_argument(
        "--together",
        type=int,
        default=1,
        metavar="N",
        help="compile N trials at once, which lengthens first calls and disturbs races",
    )
    parser.add_argument("--profile", action="store_true", help="record each kernel's time too")
    parser.add_argument("--timeout", type=float, default=3600, help="seconds for each compile")
    parser.add_argument("--json", type=Path, default=Path("build/bench-gpu.json"))
    arguments = parser.parse_args()
    names = []
    for workload, _, engine in (text.partition(":") for text in arguments.workloads):
        if workload not in WORKLOADS:
            parser.error(f"{workload!r} is unknown; choose from {', '.join(WORKLOADS)}")
        if engine and engine not in ENGINES:
            parser.error(f"{engine!r} is unknown; choose from {', '.join(ENGINES)}")
        names += [(workload, each) for each in ([engine] if engine else arguments.engines)]
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    return arguments, names


def main() -> None:
    arguments, names = _parse()
    results: dict[str, dict[str, Any]] = {}
    report = {
        "card": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "together": arguments.together,
        "results": results,
    }
    threads = max(len(os.sched_getaffinity(0)) // arguments.together, 2)
    # The driver has a cache of assembled PTX, which would shorten our first calls.
    os.environ |= {"CUDA_CACHE_DISABLE": "1", "TORCHINDUCTOR_COMPILE_THREADS": str(threads)}
    pool = WorkerPool(arguments.json.with_suffix(""), threads, arguments.timeout)
    is_wrong = False
    with contextlib.closing(pool):
        for first in range(0, len(names), arguments.together):
            group = names[first : first + arguments.together]
            for (workload, engine), result in _run_together(pool, group, arguments.profile):
                results.setdefault(workload, {})[engine] = result
                arguments.json.write_text(json.dumps(report, indent=1))
                print(f"{workload:14}{engine:16}{_line(engine, result)}", flush=True)
                is_wrong |= engine in OURS and not _is_right(engine, result)
    if is_wrong:
        raise SystemExit("Vitrify failed, or gave a wrong answer.")


if __name__ == "__main__":
    main()
