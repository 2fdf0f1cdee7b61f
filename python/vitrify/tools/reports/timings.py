"""What `vitrify.profile` returns."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from vitrify.tools.reports.display import (
    SHOWN_ROWS,
    Block,
    Report,
    Table,
    duration,
    figure,
    percent,
)
from vitrify.tools.reports.names import ancestry
from vitrify.tools.reports.roofline import Roofline
from vitrify.tools.reports.runs import Kernel
from vitrify.tools.reports.timeline import Span, chrome_trace

_RATES = [">GFLOPS", ">GB/s", ">roofline", "bound"]


@dataclass(frozen=True)
class Timing:
    """Of some kernels, in one call."""

    seconds: float
    flops: int
    bytes: int
    gflops: float
    gb_per_second: float
    roofline_share: float
    """The least time that the machine's peaks allow, over the time taken."""
    bound: Literal["compute", "memory"]

    def cells(self) -> list[str]:
        rates = figure(self.gflops) if self.flops else "", figure(self.gb_per_second)
        return [*rates, percent(self.roofline_share), self.bound]


@dataclass(frozen=True)
class KernelTiming(Timing):
    kernel: Kernel
    launches: int


@dataclass(frozen=True)
class ModuleTiming(Timing):
    """Of the kernels of a module, and of the modules inside it."""

    name: str
    type: str
    eager_seconds: float | None


@dataclass(frozen=True)
class Activity:
    """Something that takes time outside the kernels."""

    name: str
    location: str
    """The line that calls it, or else its own busiest line. PyTorch's and Vitrify's have none."""
    seconds: float


@dataclass(frozen=True, repr=False)
class Profile(Report):
    """Each time is for one call, and is a median of its own, so the parts only nearly add up."""

    name: str
    seconds: float
    eager_seconds: float
    error: float | None
    """Against eager's result, relative to its largest magnitude; None if it holds no numbers."""
    kernel_seconds: float
    outside_seconds: float
    bottleneck: str
    kernels: list[KernelTiming]
    """Slowest first, like the next two."""
    modules: list[ModuleTiming]
    outside: list[Activity]
    roofline: Roofline
    _timeline: list[Span]

    @property
    def timeline(self) -> list[Span]:
        """Of one typical call."""
        return self._timeline

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes a Chrome trace, which Perfetto opens."""
        Path(path).write_text(chrome_trace(self.name, self._timeline), encoding="utf-8")

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes one page that needs nothing else, with a roofline plot and a timeline."""
        from vitrify.tools.reports import page

        Path(path).write_text(page.render(self), encoding="utf-8")

    def blocks(self) -> Iterator[Block]:
        yield from self.summary()
        yield from self.tables()

    def summary(self) -> Iterator[str]:
        error = "" if self.error is None else f"; relative error {self.error:.1e}"
        yield (
            f"{self.name}: {duration(self.seconds)} a call, against eager's "
            f"{duration(self.eager_seconds)} ({self.eager_seconds / self.seconds:.2f}x){error}."
        )
        yield (
            f"In kernels: {duration(self.kernel_seconds)}. Outside them: "
            f"{duration(self.outside_seconds)} ({self._share(self.outside_seconds)})."
        )
        yield f"Bottleneck: {self.bottleneck}."
        machine = self.roofline
        yield (
            f"Roofline: {figure(machine.gflops)} GFLOPS, and {figure(machine.gb_per_second)} GB/s "
            f"from memory ({machine.processor}, {machine.isa}, threads: {machine.threads})."
        )

    def tables(self) -> Iterator[Table]:
        yield Table(
            "Outside the kernels",
            ["activity", ">time", ">share", "at"],
            [[x.name, *self._time(x.seconds), _short(x.location)] for x in self.outside],
            SHOWN_ROWS // 2,
        )
        rows = [
            [
                label,
                x.type,
                *self._time(x.seconds),
                "" if x.eager_seconds is None else duration(x.eager_seconds),
                *x.cells(),
            ]
            for label, x in self._module_tree()
        ]
        headers = ["module", "type", ">time", ">share", ">eager", *_RATES]
        yield Table("Modules", headers, rows, SHOWN_ROWS)
        rows = [
            [
                x.kernel.module or self.name,
                x.kernel.summary,
                x.kernel.algorithm,
                *self._time(x.seconds),
                *x.cells(),
            ]
            for x in self.kernels
        ]
        headers = ["module", "fused operations", "algorithm", ">time", ">share", *_RATES]
        yield Table("Kernels", headers, rows, SHOWN_ROWS)

    def _module_tree(self) -> Iterator[tuple[str, ModuleTiming]]:
        """The slowest modules under their parents, and then the rest by their paths."""
        ranks = {module.name: rank for rank, module in enumerate(self.modules[:SHOWN_ROWS])}
        lines = {name: [path for path in ancestry(name) if path in ranks] for name in ranks}
        for name in sorted(ranks, key=lambda name: [ranks[path] for path in lines[name]]):
            *outer, _ = lines[name]
            own = name.removeprefix(f"{outer[-1]}.") if outer else name
            yield "  " * len(outer) + (own or self.name), self.modules[ranks[name]]
        yield from ((module.name, module) for module in self.modules[SHOWN_ROWS:])

    def _share(self, seconds: float) -> str:
        return f"{seconds / (self.kernel_seconds + self.outside_seconds):.1%}"

    def _time(self, seconds: float) -> list[str]:
        return [duration(seconds), self._share(seconds)]


def _short(location: str) -> str:
    return location.rpartition("/")[2]
