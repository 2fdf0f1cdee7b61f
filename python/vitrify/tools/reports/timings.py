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
class PartTiming(Timing):
    """Of the kernels of one part of a pipeline, or of the whole of any other model."""

    name: str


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
    """Each time is for one call. `kernels`, or `parts`, and `outside` add up to `seconds`."""

    name: str
    seconds: float
    spread: tuple[float, float] | None
    """The ends of the middle half of the calls; None if only one was timed."""
    eager_seconds: float
    eager_spread: tuple[float, float] | None
    error: float | None
    """Against eager's result, relative to its largest magnitude; None if it holds no numbers."""
    kernel_seconds: float
    outside_seconds: float
    bottleneck: str
    parts: list[PartTiming]
    """Slowest first, like the next three."""
    kernels: list[KernelTiming]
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
        ours, theirs = self.spread, self.eager_spread
        is_noise = ours and theirs and ours[0] <= theirs[1] and theirs[0] <= ours[1]
        ratio = (
            f"{self.eager_seconds / self.seconds:.2f}x{', within the spread' if is_noise else ''}"
        )
        yield (
            f"{self.name}: {duration(self.seconds)} a call{_between(self.spread)}, against eager's "
            f"{duration(self.eager_seconds)}{_between(self.eager_spread)}: {ratio}{error}."
        )
        yield (
            f"In kernels: {duration(self.kernel_seconds)}. Outside them: "
            f"{duration(self.outside_seconds)} ({self._share(self.outside_seconds)})."
        )
        yield f"Bottleneck: {self.bottleneck}."
        machine = self.roofline
        rates = f"{figure(machine.gflops)} GFLOPS"
        how = f"threads: {machine.threads}"
        if machine.tensor_gflops:
            rates += f", {figure(machine.tensor_gflops)} on the tensor cores in 16 bits"
            how = "from its clocks"
        yield (
            f"Roofline: {rates}, and {figure(machine.gb_per_second)} GB/s from memory "
            f"({machine.processor}, {machine.isa}, {how})."
        )

    def tables(self) -> Iterator[Table]:
        if any(part.name != self.name for part in self.parts):
            rows = [[x.name, *self._time(x.seconds), *x.cells()] for x in self.parts]
            rows.append(["outside the kernels", *self._time(self.outside_seconds), "", "", "", ""])
            yield Table("Parts", ["part", ">time", ">share", *_RATES], rows)
        yield Table(
            "Outside the kernels",
            ["activity", ">time", ">share", "at"],
            [[x.name, *self._time(x.seconds), _short(x.location)] for x in self.outside],
            SHOWN_ROWS // 2,
        )
        rows = [
            [
                x.name or self.name,
                x.type,
                *self._time(x.seconds),
                "" if x.eager_seconds is None else duration(x.eager_seconds),
                *x.cells(),
            ]
            for x in self._module_tree()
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

    def _module_tree(self) -> list[ModuleTiming]:
        """The slowest modules, each after its parent, and then the rest."""
        slowest, rest = self.modules[:SHOWN_ROWS], self.modules[SHOWN_ROWS:]
        ranks = {module.name: rank for rank, module in enumerate(slowest)}
        slowest.sort(key=lambda x: [ranks[path] for path in ancestry(x.name) if path in ranks])
        return slowest + rest

    def _share(self, seconds: float) -> str:
        return f"{seconds / self.seconds:.1%}"

    def _time(self, seconds: float) -> list[str]:
        return [duration(seconds), self._share(seconds)]


def _between(spread: tuple[float, float] | None) -> str:
    return f" ({duration(spread[0])} to {duration(spread[1])})" if spread else ""


def _short(location: str) -> str:
    return location.rpartition("/")[2]
