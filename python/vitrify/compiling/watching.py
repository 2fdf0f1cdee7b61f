"""Lets reports, and `torch.profiler`, see compiled code run."""

import bisect
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from vitrify import internals
from vitrify.compiling import nodes
from vitrify.compiling.partition import Segment
from vitrify.compiling.roles import Role, Roles
from vitrify.compiling.segments import CompiledSegment
from vitrify.internals import aot, tracing
from vitrify.options import Options
from vitrify.records import GraphRecord, SegmentRecord


@dataclass(frozen=True)
class Call:
    """One operation of the user's model."""

    operation: str
    modules: Sequence[int]
    """The `id` of each module that was running when it was traced, outermost first."""
    stack_trace: str


@dataclass(frozen=True, eq=False)
class Site:
    """A compiled segment, and where it came from."""

    graph: GraphRecord
    record: SegmentRecord
    calls: Sequence[Call | None]
    """None stands for a view."""
    starts: Sequence[int]

    def calls_of(self, provenance: Iterable[int]) -> list[Call]:
        """The calls that made these nodes of the core's graph, in order."""
        positions = sorted({bisect.bisect_right(self.starts, node) - 1 for node in provenance})
        calls = (self.calls[at] for at in positions if 0 <= at < len(self.calls))
        return [call for call in calls if call is not None]


Run = Callable[..., list[Tensor]]
Function = Callable[..., Sequence[Any]]

watcher: ContextVar[Callable[[Site, Run, Sequence[Any]], list[Tensor]] | None] = ContextVar(
    "watcher", default=None
)
"""If set, it makes each call of a segment, given the function and its arguments."""

interceptor: ContextVar[Callable[[Function, aot.Capture, Options], Function] | None] = ContextVar(
    "interceptor", default=None
)
"""If set, it wraps the function of each graph that is compiled."""


def watched(
    compiled: CompiledSegment, segment: Segment, roles: Roles, graph: GraphRecord
) -> CompiledSegment:
    calls = [None if roles.of[node] is Role.VIEW else _describe(node) for node in segment.calls]
    site, run = Site(graph, compiled.record, calls, compiled.starts), compiled.run
    label = f"vitrify: {sum(map(bool, calls))} operations from {nodes.location(segment.calls[0])}"

    def call(*arguments: Any) -> list[Tensor]:
        if (watch := watcher.get()) is not None:
            return watch(site, run, arguments)
        if internals.is_profiling():
            with torch.profiler.record_function(label):
                return run(*arguments)
        return run(*arguments)

    return dataclasses.replace(compiled, run=call)


def intercepted(function: Function, capture: aot.Capture, options: Options) -> Function:
    intercept = interceptor.get()
    return function if intercept is None else intercept(function, capture, options)


def _describe(node: Node) -> Call:
    name = internals.operation_name(node.target).removeprefix("aten.")
    return Call(
        name.rpartition(".")[0] if internals.is_operation(node.target) else name,
        tracing.module_ids(node),
        node.meta.get("stack_trace") or "",
    )
