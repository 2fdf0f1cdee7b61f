"""Turns results into Markdown, and into JSON."""

import json
import math
import os
from dataclasses import asdict, dataclass, field
from importlib import metadata
from typing import Any

from benchmarks import machine
from benchmarks.comparison import Schedule
from benchmarks.results import TOLERANCE, Result, fastest_correct_peer
from benchmarks.suites import Suite
from benchmarks.tables import Measurements


@dataclass
class Report:
    suite: Suite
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
            "suite": self.suite.name,
            "processor": machine.processor(),
            "isa_ceiling": os.environ.get("VITRIFY_ISA"),
            "versions": _versions(),
            "tolerance": TOLERANCE,
            "workloads": {name: _as_data(results) for name, results in self.workloads.items()},
        }
        return json.dumps(document, indent=1, allow_nan=False) + "\n"

    def markdown(self) -> str:
        targets = self.suite.targets if self._is_as_the_suite_says() else {}
        data = Measurements(self.engines, self.workloads, self.peaks, targets)
        sections = [self._heading(), *(table(data) for table in self.suite.tables), self._notes()]
        return "\n\n".join(filter(None, sections)) + "\n"

    def _is_as_the_suite_says(self) -> bool:
        """A target means nothing against fewer peers, or at another batch size."""
        return set(self.engines) >= set(self.suite.engines) and self.batch == self.suite.batch

    def _heading(self) -> str:
        if isinstance(self.peaks, str):
            peaks = f"Peaks not measured: {self.peaks}"
        else:
            peaks = (
                f"Peak {self.peaks.gflops:.0f} GFLOPS in float32 on {self.peaks.vector_bits}-bit "
                f"vectors; reads {self.peaks.read_gb_per_second:.1f} GB/s"
            )
        batch = f"{'Symbolic' if self.symbolic else 'Static'} batch, {self.batch}x each model's own"
        rounds = f"{self.schedule.rounds} rounds of {self.schedule.slice_seconds:g} s"
        if (enough := self.schedule.enough_seconds) is not None:
            rounds += f", or as many as start within {enough:g} s"
        lines = [
            f"{machine.processor()}, {self.threads} threads",
            peaks,
            f"{batch}; {rounds}",
            ", ".join(f"{name} {version}" for name, version in _versions().items()),
        ]
        if ceiling := os.environ.get("VITRIFY_ISA"):
            lines.append(f"VITRIFY_ISA={ceiling}")
        return "\n".join(f"- {line}" for line in lines)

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
    names = ("vitrify", "torch", "torchao", "onnxruntime", "openvino")
    return {name: found.version for name in names for found in metadata.distributions(name=name)}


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
