"""Lets reports see compiled code run."""

import bisect
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Node

from vitrify import _torch
from vitrify._torch import aot, tracing
from vitrify.lowering.partition import Segment
from vitrify.lowering.roles import Role, Roles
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


def calls_of(segment: Segment, roles: Roles) -> list[Call | None]:
    return [None if roles.of[node] is Role.VIEW else _describe(node) for node in segment.calls]


def _describe(node: Node) -> Call:
    name = _torch.operation_name(node.target).removeprefix("aten.")
    return Call(
        name.rpartition(".")[0] if _torch.is_operation(node.target) else name,
        tracing.module_ids(node),
        node.meta.get("stack_trace") or "",
    )
