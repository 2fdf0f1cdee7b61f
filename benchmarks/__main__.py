"""Times Vitrify beside its peers, and checks every answer against eager PyTorch's.

The exit status is 1 if Vitrify fails or is wrong on any workload.
"""

import argparse
import difflib
import sys
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path

import torch

from benchmarks import machine
from benchmarks.contest import Schedule, run_contest
from benchmarks.engines import ENGINES, Case
from benchmarks.report import Report
from benchmarks.results import SUBJECT
from benchmarks.workloads import WORKLOADS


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


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", type=_one_of(WORKLOADS), help=f"default: {' '.join(WORKLOADS)}")
    add("--engines", type=_engines, default=",".join(ENGINES), help="default: %(default)s")
    add("--batch", type=_count, default=1, help="multiplies each workload's own batch")
    add("--symbolic", action="store_true", help="compile for any batch size")
    add("--threads", type=_count, default=torch.get_num_threads(), help="default: %(default)s")
    add("--rounds", type=_count, default=Schedule.rounds, help="default: %(default)s")
    add("--turn", type=float, default=Schedule.turn_seconds, help="seconds of calls in a round")
    add("--timeout", type=_count, default=Schedule.timeout_seconds, help="seconds for one step")
    add("--output", type=Path, default="build/bench", help="for results and logs (%(default)s)")
    options = parser.parse_args(arguments)
    if options.symbolic and options.batch == 1:
        parser.error("--symbolic needs --batch 2 or more: PyTorch treats a size of 1 as constant")
    if not 0 <= options.turn < options.timeout:
        parser.error("--turn must be at least 0, and less than --timeout")
    return options


def _progress(subject: str, message: str) -> None:
    print(f"{subject}: {message}", file=sys.stderr, flush=True)


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse(arguments)
    schedule = Schedule(options.rounds, options.turn, options.timeout)
    engines = [ENGINES[name] for name in options.engines]
    table, data = options.output / "results.md", options.output / "results.json"

    _progress("machine", "peak arithmetic and bandwidth")
    peaks = machine.measure_peaks(options.threads)
    report = Report(
        options.engines, options.threads, options.batch, options.symbolic, schedule, peaks
    )
    for name in dict.fromkeys(options.workloads or WORKLOADS):
        case = Case(name, options.threads, options.batch, options.symbolic)
        report.workloads[name] = run_contest(
            case, engines, schedule, options.output / name, progress=partial(_progress, name)
        )
        # Written as they come, so that an interrupted run keeps what it has measured.
        table.write_text(report.markdown())
        data.write_text(report.json())

    print(f"\n{report.markdown()}\nWritten to {table} and {data}, beside each engine's log.")
    ours = [results[SUBJECT] for results in report.workloads.values() if SUBJECT in results]
    return 0 if all(result.correct for result in ours) else 1


if __name__ == "__main__":
    sys.exit(main())
