"""What became of each graph that reached the backend."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from vitrify import _core

MOST_RECORDS = 1024
"""More than the graphs of a large pipeline, and a few megabytes at most."""


@dataclass(frozen=True)
class Fallback:
    """One operation that runs in PyTorch."""

    operation: str
    reason: str
    location: str
    """The line of the model that called it."""


@dataclass(frozen=True)
class LayerRecord:
    """What the options `quantization` and `sparsify` did to one layer."""

    name: str
    """The path of its module, if it has one."""
    kind: str
    """Either "linear" or "convolution"."""
    shape: tuple[int, int, int]
    """Its rows, depth and columns as a matmul."""
    scheme: str
    """Such as "int8dq", "int8wo+2:4", "int4wo+gptq" or "none"."""
    note: str
    """Why it did not get what was asked, or the times from which `autoquant` chose."""


@dataclass(frozen=True)
class RaceRecord:
    """Whose kernel computes one kind of heavy operation on a GPU."""

    operation: str
    winner: str
    """Either "vitrify" or "pytorch"."""
    seconds: float | None = None
    pytorch_seconds: float | None = None
    """With the epilogue that its kernel cannot take in."""
    note: str = ""
    """Why the times did not decide."""
    disagrees: bool = False
    count: int = 1
    """How often the segment has the operation."""


@dataclass
class SegmentRecord:
    """One compiled part of a graph."""

    report: _core.CompileReport
    reused: bool
    """Whether an identical segment had been compiled already."""
    layers: list[LayerRecord] = field(default_factory=list)
    """Under `quantization` or `sparsify`. The first call with each model's weights settles them."""
    sqnr: float | None = None
    """What `autoquant` measured on the segment's outputs, in decibels."""
    device: str = "cpu"
    races: Sequence[RaceRecord] = ()


@dataclass
class GraphRecord:
    """One graph from Dynamo. A model has more where it breaks the graph or meets new shapes."""

    location: str
    segments: list[SegmentRecord] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    operations: int = 0
    """How many it computes, compiled or not. Views are not counted."""
    declined: str | None = None
    """Why none of the graph runs in Vitrify's code, if that is so."""
    seconds: float = 0.0
    """The time spent in the backend, AOTAutograd's included."""
    own_seconds: float = 0.0
    """The part of that time which follows capture."""
    cached: str | None = None
    """What the cache on disk spared: all "tracing", or the "capture" that follows Dynamo's."""


@dataclass(frozen=True)
class Statistics:
    """Totals for the process so far."""

    graphs: int
    programs: int
    """Segments for which code was generated."""
    kernels_generated: int
    kernels_compiled: int
    """The generated kernels that no cache held."""
    fallbacks: int
    """Operations left to PyTorch, and graphs left to it whole."""
    runs: int
    """Completed calls of compiled segments."""
    prepared_bytes: int
    """The memory that prepared weights take now."""
    records: tuple[GraphRecord, ...] = field(repr=False)
    """Those of the latest graphs."""

    def records_since(self, graphs: int) -> tuple[GraphRecord, ...]:
        """Those that came after `graphs` was the count."""
        return self.records[max(len(self.records) - (self.graphs - graphs), 0) :]


_kept: tuple[tuple[GraphRecord, ...], Counter[str]] = (), Counter()
"""The latest records, and the totals of those before. A reader gets both of one moment."""


def keep(record: GraphRecord) -> None:
    """Dynamo's lock has graphs come one at a time."""
    global _kept
    records, dropped = (*_kept[0], record), _kept[1]
    _kept = records[-MOST_RECORDS:], dropped + _totals(records[:-MOST_RECORDS])


def _totals(records: Sequence[GraphRecord]) -> Counter[str]:
    reports = [part.report for record in records for part in record.segments if not part.reused]
    return Counter(
        graphs=len(records),
        programs=len(reports),
        kernels_generated=sum(report.kernels for report in reports),
        kernels_compiled=sum(report.kernels_compiled for report in reports),
        fallbacks=sum(1 if record.declined else len(record.fallbacks) for record in records),
    )


def statistics() -> Statistics:
    """Counts what Vitrify has compiled and run in this process."""
    records, dropped = _kept
    return Statistics(
        **{name: count + dropped[name] for name, count in _totals(records).items()},
        runs=_core.completed_runs(),
        prepared_bytes=_core.prepared_bytes(),
        records=records,
    )
