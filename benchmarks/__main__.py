"""Times Vitrify beside its peers, and checks every answer against eager PyTorch's.

The lossy suites, from `token` on, compare with Vitrify in float32 instead.
The exit status is 1 if Vitrify fails or is wrong on any workload.
"""

import argparse
import contextlib
import difflib
import sys
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from benchmarks import machine
from benchmarks.catalog import MODELS
from benchmarks.comparison import Schedule, run_comparison
from benchmarks.engines import Case, Eager, SymbolicVitrify, Vitrify
from benchmarks.pools import SharingPool, StandingPool, WorkerPool
from benchmarks.report import Report
from benchmarks.results import SUBJECT, is_peer
from benchmarks.suites import ENGINES, SUITES

# A round of a dozen engines on long calls takes a minute or more.
LOSSY_ROUNDS_SECONDS = 15.0


def _one_of(names: Collection[str]) -> Callable[[str], str]:
    def check(name: str) -> str:
        if name in names:
            return name
        near = difflib.get_close_matches(name, names, 1)
        hint = f"did you mean {near[0]!r}?" if near else f"choose from {', '.join(names)}"
        raise argparse.ArgumentTypeError(f"{name!r} is unknown; {hint}")

    return check


def _engines(text: str) -> list[str]:
    return list(dict.fromkeys(map(_one_of(ENGINES), text.split(","))))


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)


def _workload(label: str) -> str:
    name, has_batch, batch = label.partition("@")
    _one_of(MODELS)(name)
    return f"{name}@{_count(batch)}" if has_batch else name


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="suites:\n" + "\n".join(f"  {s.name:15}{s.purpose}" for s in SUITES.values()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("workloads", nargs="*", type=_workload, help="NAME or NAME@BATCH; default: the suite's")
    add("--suite", type=_one_of(SUITES), default="speed", help="default: %(default)s")
    add("--engines", type=_engines, help=f"any of {','.join(ENGINES)}; default: the suite's")
    add("--batch", type=_count, help="multiplies each workload's own batch")
    add("--symbolic", action="store_true", help="every engine compiles for any batch size")
    add("--threads", type=_count, default=torch.get_num_threads(), help="default: %(default)s")
    add("--rounds", type=_count, default=Schedule.rounds, help="default: %(default)s")
    add(
        "--turn",
        dest="slice",
        type=float,
        default=Schedule.slice_seconds,
        help="seconds of calls in a round",
    )
    add(
        "--enough",
        type=float,
        metavar="SECONDS",
        help=f"start no round after this; default: {LOSSY_ROUNDS_SECONDS:g} in the lossy suites",
    )
    add("--timeout", type=_count, default=Schedule.timeout_seconds, help="seconds for one step")
    add("--reuse", action="store_true", help="keep the peers' caches and ONNX files between runs")
    add("--output", type=Path, help="for results and logs; default: build/bench/SUITE")
    options = parser.parse_args(arguments)
    suite = options.suite = SUITES[options.suite]
    options.workloads = list(dict.fromkeys(options.workloads or suite.workloads))
    options.engines = options.engines or list(suite.engines)
    if suite.is_lossy:
        options.engines = list(dict.fromkeys([SUBJECT, *options.engines]))
        options.enough = LOSSY_ROUNDS_SECONDS if options.enough is None else options.enough
    options.batch = options.batch or suite.batch
    options.output = options.output or Path("build/bench", suite.name)
    if (options.symbolic or SymbolicVitrify.name in options.engines) and options.batch == 1:
        parser.error("a symbolic size needs --batch 2 or more: PyTorch treats 1 as a constant")
    if not 0 <= options.slice < options.timeout:
        parser.error("--turn must be at least 0, and less than --timeout")
    return options


def _progress(subject: str, message: str) -> None:
    print(f"{time.strftime('%H:%M:%S')} {subject}: {message}", file=sys.stderr, flush=True)


def _pool(options: argparse.Namespace) -> WorkerPool | None:
    """The pool that takes all the workloads, if the suite has one."""
    settings = options.output, options.threads, options.timeout
    if options.suite.is_lossy:
        sharers = [name for name in options.engines if ENGINES[name].shares_process]
        return SharingPool(*settings, sharers)
    return StandingPool(*settings) if options.suite.keeps_processes else None


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse(arguments)
    suite, threads, folder = options.suite, options.threads, options.output
    schedule = Schedule(
        options.rounds, options.slice, options.timeout, suite.warm_start, options.reuse
    )
    schedule = replace(
        schedule, overlaps=suite.is_lossy, paired=suite.is_lossy, enough_seconds=options.enough
    )
    engines = [suite.subject if name == SUBJECT else ENGINES[name] for name in options.engines]
    reference = Vitrify if suite.is_lossy else Eager
    table, data = folder / "results.md", folder / "results.json"

    _progress("machine", "peak arithmetic and bandwidth")
    peaks = machine.measure_peaks(threads)
    report = Report(
        suite, options.engines, threads, options.batch, options.symbolic, schedule, peaks
    )
    with contextlib.ExitStack() as cleanup:
        if pool := _pool(options):
            cleanup.callback(pool.close)
        for name in options.workloads:
            workload, batch = Case.split(name)
            case = Case(workload, threads, batch * options.batch, options.symbolic)
            report.workloads[name] = run_comparison(
                case, engines, schedule, folder / name, reference, partial(_progress, name), pool
            )
            # Written as they come, so that an interrupted run keeps what it has measured.
            table.write_text(report.markdown())
            data.write_text(report.json())

    print(f"\n{report.markdown()}\nWritten to {table} and {data}, beside each engine's log.")
    ours = [
        r for each in report.workloads.values() for name, r in each.items() if not is_peer(name)
    ]
    return 0 if all(result.correct for result in ours) else 1


if __name__ == "__main__":
    sys.exit(main())
