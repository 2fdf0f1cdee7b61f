"""What `vitrify.explain` returns."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from vitrify.records import RaceRecord
from vitrify.tools.reports.display import (
    SHOWN_ROWS,
    Block,
    Entries,
    Report,
    Table,
    counted,
    duration,
    memory,
    percent,
)
from vitrify.tools.reports.runs import Kernel


@dataclass(frozen=True)
class Finding:
    """Something that costs speed."""

    part: str
    reason: str
    location: str
    """The file, the number and the text of the user's line."""
    advice: str
    count: int


@dataclass(frozen=True)
class Fallback(Finding):
    operation: str


@dataclass(frozen=True)
class QuantizedLayer:
    part: str
    name: str
    kind: str
    shape: Sequence[int]
    scheme: str
    note: str


@dataclass(frozen=True)
class Memory:
    """In bytes."""

    weights: int
    """PyTorch's own parameters and buffers."""
    prepared: int
    """Vitrify's folded, transformed and packed copies."""
    arena: int
    """The temporaries of the largest segment, at the sizes that were traced."""
    hashed: int = 0
    """The weights that every call reads to see if they changed, as NumPy or another process could
    write to them."""


@dataclass(frozen=True)
class Part:
    name: str
    graphs: int
    operations: int
    coverage: float
    kernels: int
    prepared_bytes: int
    arena_bytes: int
    compile_seconds: float


@dataclass(frozen=True, repr=False)
class Explanation(Report):
    name: str
    operations: int
    """In the graphs that were captured. Views are not counted."""
    coverage: float
    """The share of those that were compiled, from 0 to 1."""
    parts: list[Part]
    not_compiled: list[str]
    """The outermost modules in which nothing was captured."""
    fallbacks: list[Fallback]
    graph_breaks: list[Finding]
    recompiles: list[Finding]
    kernels: list[Kernel]
    layers: list[QuantizedLayer]
    sqnr: float | None
    """The least accuracy that autoquant measured, in decibels."""
    races: list[RaceRecord]
    """On a GPU, whose kernel computes each kind of heavy operation."""
    memory: Memory
    compile_seconds: dict[str, float]
    """By stage."""

    def blocks(self) -> Iterator[Block]:
        devices = sorted({kernel.device for kernel in self.kernels})
        place = f" on {' and '.join(devices)}" if set(devices) - {"cpu"} else ""
        yield (
            f"{self.name}: {percent(self.coverage)} of {counted(self.operations, 'operation')} "
            f"compiled, into {counted(len(self.kernels), 'kernel')}{place}; "
            f"{counted(len(self.fallbacks), 'fallback')}, "
            f"{counted(len(self.graph_breaks), 'graph break')}, "
            f"{counted(len(self.recompiles), 'recompile')}."
        )
        yield (
            f"Memory: {memory(self.memory.weights)} of weights, {memory(self.memory.prepared)} of "
            f"prepared copies, {memory(self.memory.arena)} of temporaries."
        )
        if self.memory.hashed:
            yield (
                f"Every call checks {memory(self.memory.hashed)} of weights for changes, since "
                "NumPy or another process could write to them. A copy of the model needs no check."
            )
        if self.not_compiled:
            yield f"Not called, or not captured: {', '.join(self.not_compiled)}."
        if len(self.parts) > 1:
            yield self._parts_table()
        yield Entries("Fallbacks", [self._entry(x, f"{x.operation}: ") for x in self.fallbacks])
        yield Entries("Graph breaks", list(map(self._entry, self.graph_breaks)))
        yield Entries("Recompiles", list(map(self._entry, self.recompiles)))
        yield self._layers_table()
        yield self._races_table()
        for part in self.parts:
            yield self._kernels_table(part.name)
        total = sum(self.compile_seconds.values())
        yield Table(
            f"Compile time: {duration(total)}",
            ["stage", ">time", ">share"],
            [
                [stage, duration(seconds), percent(seconds / total)]
                for stage, seconds in self.compile_seconds.items()
                if seconds > 0
            ],
        )

    def _entry(self, finding: Finding, subject: str = "") -> list[str]:
        part = f"[{finding.part}] " if len(self.parts) > 1 else ""
        times = f" ({finding.count} times)" if finding.count > 1 else ""
        heading = f"{part}{subject}{finding.reason}{times}"
        return [heading, f"at {finding.location}", f"Try: {finding.advice}"]

    def _parts_table(self) -> Table:
        headers = ["graphs", "operations", "compiled", "kernels", "prepared", "temporaries", "time"]
        rows = [
            [
                part.name,
                str(part.graphs),
                str(part.operations),
                percent(part.coverage),
                str(part.kernels),
                memory(part.prepared_bytes),
                memory(part.arena_bytes),
                duration(part.compile_seconds),
            ]
            for part in self.parts
        ]
        return Table("Parts", ["part", *(f">{header}" for header in headers)], rows)

    def _layers_table(self) -> Table:
        measured = "" if self.sqnr is None else f", at an SQNR of {self.sqnr:.1f} dB or more"
        rows = [
            [layer.name, layer.kind, "x".join(map(str, layer.shape)), layer.scheme, layer.note]
            for layer in self.layers
        ]
        return Table(f"Quantization{measured}", ["layer", "kind", "shape", "scheme", "note"], rows)

    def _races_table(self) -> Table:
        rows = [
            [
                str(race.count),
                race.operation,
                *("" if x is None else duration(x) for x in (race.seconds, race.pytorch_seconds)),
                "PyTorch's" if race.winner == "pytorch" else "Vitrify's",
                "the answers differ " * race.disagrees + race.note,
            ]
            for race in self.races
        ]
        headers = [">count", "operation", ">Vitrify", ">PyTorch", "kept", "note"]
        return Table("Races with PyTorch's kernels", headers, rows)

    def _kernels_table(self, part: str) -> Table:
        """One row for the kernels that differ only in their module and their shape."""
        alike: dict[tuple[str, str, str], list[Kernel]] = defaultdict(list)
        for kernel in self.kernels:
            if kernel.part == part:
                alike[kernel.summary, kernel.algorithm, kernel.precision].append(kernel)
        rows = [
            [str(len(kernels)), *kind, kernels[0].module or self.name]
            for kind, kernels in sorted(alike.items(), key=lambda item: -len(item[1]))
        ]
        headers = [">count", "fused operations", "algorithm", "precision", "first in"]
        title = f"Kernels of {part}" if len(self.parts) > 1 else "Kernels"
        return Table(title, headers, rows, SHOWN_ROWS)
