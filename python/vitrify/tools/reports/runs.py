"""Records each run of a compiled segment, and describes the kernels that ran."""

import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from vitrify import _core
from vitrify.frontend.dynamo.watching import Call, Run, Site
from vitrify.lowering import nodes
from vitrify.records import LayerRecord
from vitrify.tools.reports.names import Names, common_ancestor

_PRODUCT = re.compile(r"mm$|convolution|attention")
"""A kernel that holds one of these operations belongs to that operation's module."""


@dataclass(frozen=True)
class Visit:
    """One run of a segment. Times are on a clock that stops while the recorder works."""

    site: Site
    part: str
    module: str
    plan: _core.PlanDescription
    sizes: tuple[int, ...]
    start: float
    seconds: float
    launches: Sequence[tuple[int, float, float]]
    """The number of each kernel that ran, its start and its length."""
    prepared_bytes: int
    """Of the weights that this run prepared."""
    layers: Sequence[LayerRecord]
    """Those whose schemes this run settled. One segment may serve the layers of many blocks."""

    @property
    def kernel_seconds(self) -> float:
        return sum(seconds for _, _, seconds in self.launches)


class Recorder:
    """A value for `watching.watcher`."""

    def __init__(self, names: Names) -> None:
        self.visits: list[Visit] = []
        self.own_seconds = 0.0
        self._names = names
        self._is_running = False

    def __call__(self, site: Site, run: Run, arguments: Sequence[Any]) -> list[Tensor]:
        if self._is_running:  # A first call may run the model again, to calibrate it.
            return run(*arguments)
        entered, held = time.monotonic(), _core.prepared_bytes()
        layers = site.record.layers
        results: list[Tensor] = []
        start = end = 0.0

        def timed() -> None:
            nonlocal results, start, end
            self._is_running, start = True, time.monotonic()
            try:
                results = run(*arguments)
            finally:
                self._is_running, end = False, time.monotonic()

        # A first call may try several programs, and ends with the one that it keeps.
        for plan, sizes, launches in _core.time_runs(timed)[-1:]:
            lag = self.own_seconds + start - entered
            visit = Visit(
                site,
                self._names.running_part(),
                self._names.running_module(),
                plan,
                tuple(sizes),
                start - lag,
                end - start,
                [(number, at - lag, seconds) for number, at, seconds in launches],
                _core.prepared_bytes() - held,
                () if site.record.layers is layers else site.record.layers,
            )
            self._names.note_run(site, visit.module)
            self.visits.append(visit)
        self.own_seconds += time.monotonic() - entered - (end - start)
        return results


@dataclass(frozen=True, eq=False)
class Kernel:
    """One step of a compiled segment, as one module runs it."""

    part: str
    module: str
    """The path of the module whose work it mostly does; empty for the model itself."""
    operations: list[str]
    """What was fused into it. A kernel that only moves data for another has none."""
    device: str
    algorithm: str
    precision: str
    shape: str
    location: str
    not_fused: list[str]
    """Why it is not part of the kernel that computes its operand."""
    _plan: _core.PlanDescription = field(repr=False)
    _number: int = field(repr=False)

    def ir(self) -> str:
        """Its loops, schedule and body."""
        return self._plan.ir(self._number)

    def llvm_ir(self) -> str:
        return self._plan.llvm_ir(self._number)

    def assembly(self) -> str:
        return self._plan.assembly(self._number)

    @property
    def summary(self) -> str:
        """Its operations, each named once."""
        counts = {name: self.operations.count(name) for name in self.operations}
        named = (name if count == 1 else f"{count} {name}" for name, count in counts.items())
        return " + ".join(named) or self.algorithm


class Catalogue:
    """Gives the same `Kernel` for each run of a step by one module, whatever the sizes."""

    def __init__(self, names: Names) -> None:
        self._names = names
        self._steps: dict[tuple[object, ...], list[_core.StepDescription]] = {}
        self._kernels: dict[tuple[object, ...], list[Kernel]] = {}

    def steps(self, visit: Visit) -> list[_core.StepDescription]:
        key = visit.plan, visit.sizes
        if key not in self._steps:
            self._steps[key] = visit.plan.describe(visit.sizes)
        return self._steps[key]

    def kernels(self, visit: Visit) -> list[Kernel]:
        key = visit.site, visit.plan, visit.part, visit.module
        if key not in self._kernels:
            self._kernels[key] = list(self._describe(visit))
        return self._kernels[key]

    def _describe(self, visit: Visit) -> Iterator[Kernel]:
        site, steps = visit.site, self.steps(visit)
        fused = [site.calls_of(step.provenance) for step in steps]
        owners = [
            _principal(site.calls_of(step.lead) or calls)
            for step, calls in zip(steps, fused, strict=True)
        ]
        for number, step in enumerate(steps):
            # A bare copy lays out the operands of the next kernel, or else the last one's result.
            nearest = (*owners[number:], *reversed(owners[:number]))
            owner = next(filter(None, nearest), [])
            modules = [self._names.module_of(call, site, visit.module) for call in owner]
            yield Kernel(
                visit.part,
                common_ancestor(modules or [visit.module]),
                [_plain_name(call.operation) for call in fused[number]],
                site.record.device,
                step.algorithm,
                step.precision,
                step.result,
                nodes.location_in(owner[0].stack_trace) if owner else site.graph.location,
                step.remarks,
                visit.plan,
                number,
            )


def _principal(calls: list[Call]) -> list[Call]:
    return [call for call in calls if _PRODUCT.search(call.operation)] or calls[:1]


def _plain_name(operation: str) -> str:
    """ATen's name without what only tells its variants apart."""
    return re.sub(
        r"^_?(native_)?|(_legit)?_no_training$|_with_indices$|_flash|_efficient|^cudnn_|_cudnn|_for_cpu$",
        "",
        operation,
    )
