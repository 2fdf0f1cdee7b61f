"""Turns results into Markdown tables, which also read well in a terminal, and into JSON."""

import json
import math
import os
import textwrap
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from importlib import metadata
from typing import Any

from benchmarks import machine
from benchmarks.contest import Schedule
from benchmarks.results import SUBJECT, TOLERANCE, Result, fastest_correct_peer

# A cell holds the start of a failure's reason. The notes under the tables hold all of it.
REASON_WIDTH = 28
NOTHING = "-"


@dataclass
class Report:
    engines: list[str]
    threads: int
    batch: int
    symbolic: bool
    schedule: Schedule
    peaks: machine.Peaks | str
    workloads: dict[str, dict[str, Result]] = field(default_factory=dict)

    def json(self) -> str:
        document = {
            **asdict(self),
            "processor": machine.processor(),
            "isa_ceiling": os.environ.get("VITRIFY_ISA"),
            "versions": _versions(),
            "tolerance": TOLERANCE,
            "workloads": {name: _as_data(results) for name, results in self.workloads.items()},
        }
        return json.dumps(document, indent=1, allow_nan=False) + "\n"

    def markdown(self) -> str:
        sections = [
            self._heading(),
            "Median time of a call, in ms",
            self._table(_time, with_verdict=SUBJECT in self.engines),
            "First call with empty caches, in s, with any export to ONNX",
            self._table(lambda result: _number(result.first_call_seconds, ".1f")),
            "Peak memory of the engine's process, in MiB",
            self._table(lambda result: _number((result.peak_bytes or 0) >> 20 or None, ".0f")),
            f"Relative error against eager; above {TOLERANCE:.0e} is wrong",
            self._table(lambda result: _number(result.error, ".1e")),
            self._notes(),
        ]
        return "\n\n".join(filter(None, sections)) + "\n"

    def _heading(self) -> str:
        if isinstance(self.peaks, str):
            peaks = f"Peaks not measured: {self.peaks}"
        else:
            peaks = (
                f"Peak {self.peaks.gflops:.0f} GFLOPS in float32 on {self.peaks.vector_bits}-bit "
                f"vectors; reads {self.peaks.read_gb_per_second:.1f} GB/s"
            )
        batch = f"{'Symbolic' if self.symbolic else 'Static'} batch, {self.batch}x each model's own"
        lines = [
            f"{machine.processor()}, {self.threads} threads",
            peaks,
            f"{batch}; {self.schedule.rounds} rounds of {self.schedule.turn_seconds:g} s",
            ", ".join(f"{name} {version}" for name, version in _versions().items()),
        ]
        if ceiling := os.environ.get("VITRIFY_ISA"):
            lines.append(f"VITRIFY_ISA={ceiling}")
        return "\n".join(f"- {line}" for line in lines)

    def _table(self, cell: Callable[[Result], str], with_verdict: bool = False) -> str:
        rows = [["workload", *self.engines]]
        if with_verdict:
            rows[0] += ["speed-up over the fastest correct peer", "fully compiled"]
        for workload, results in self.workloads.items():
            rows.append([workload, *(cell(results[engine]) for engine in self.engines)])
            if with_verdict:
                rows[-1] += [_speedup(results), _coverage(results[SUBJECT])]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
        return "\n".join(
            f"| {' | '.join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])} |"
            for row in rows
        )

    def _notes(self) -> str:
        notes = []
        for workload, results in self.workloads.items():
            for engine, result in results.items():
                if result.failure:
                    notes.append(f"- {workload}: {engine} failed: {result.failure}")
                elif reason := result.not_fully_compiled:
                    notes.append(f"- {workload}: {engine} did not compile fully: {reason}")
        return "\n".join(notes)


def _versions() -> dict[str, str]:
    names = ("vitrify", "torch", "onnxruntime", "openvino")
    return {name: found.version for name in names for found in metadata.distributions(name=name)}


def _number(value: float | None, style: str) -> str:
    return NOTHING if value is None else format(value, style)


def _time(result: Result) -> str:
    if result.median_seconds is None:
        reason = (result.failure or "").replace("|", "/")
        return "failed: " + textwrap.shorten(reason, REASON_WIDTH, placeholder="...")
    time = f"{result.median_seconds * 1e3:.2f}"
    return time if result.correct else f"wrong ({time})"


def _speedup(results: dict[str, Result]) -> str:
    peer = fastest_correct_peer(results)
    return f"{peer[1]:.2f}x {peer[0]}" if peer else NOTHING


def _coverage(result: Result) -> str:
    if result.failure:
        return NOTHING
    answer = "no" if result.not_fully_compiled else "yes"
    return f"{answer}, in {result.graphs} graphs" if (result.graphs or 1) > 1 else answer


def _as_data(results: dict[str, Result]) -> dict[str, Any]:
    peer, speedup = fastest_correct_peer(results) or (None, None)
    engines = {
        name: {
            "correct": result.correct,
            "median_seconds": result.median_seconds,
            **asdict(result),
            "error": None if result.error == math.inf else result.error,  # JSON has no infinity.
        }
        for name, result in results.items()
    }
    return {"fastest_correct_peer": peer, "speedup": speedup, "engines": engines}
