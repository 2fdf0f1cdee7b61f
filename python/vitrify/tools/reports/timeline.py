"""One call as nested spans of time, and those as a Chrome trace."""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from vitrify.tools.reports.names import ancestry
from vitrify.tools.reports.runs import Catalogue, Kernel, Visit

OUTSIDE = "outside compiled code"

_Launch = tuple[Kernel, float, float]


@dataclass(frozen=True)
class Span:
    kind: Literal["segment", "outside", "module", "kernel"]
    name: str
    start: float
    """In seconds from the start of the call, like `end`."""
    end: float
    depth: int = 0
    """How many modules lie around a module."""
    kernel: Kernel | None = None


def spans(
    visits: Sequence[Visit], catalogue: Catalogue, start: float, seconds: float
) -> Iterator[Span]:
    """Each span comes before those within it."""
    reached = 0.0
    for visit in visits:
        yield Span("outside", OUTSIDE, reached, visit.start - start)
        reached = visit.start + visit.seconds - start
        yield Span("segment", visit.part, visit.start - start, reached)
        kernels = catalogue.kernels(visit)
        launches = [
            (kernels[n], at - start, at + length - start) for n, at, length in visit.launches
        ]
        yield from _within(launches, 0)
    yield Span("outside", OUTSIDE, reached, seconds)


def _within(launches: Sequence[_Launch], depth: int) -> Iterator[Span]:
    def module(launch: _Launch) -> str | None:
        return next(iter(ancestry(launch[0].module)[depth + 1 :]), None)

    for path, group in itertools.groupby(launches, module):
        inside = list(group)
        if path is None:
            yield from (Span("kernel", k.summary, start, end, kernel=k) for k, start, end in inside)
        else:
            yield Span("module", path, inside[0][1], inside[-1][2], depth)
            yield from _within(inside, depth + 1)


def chrome_trace(name: str, timeline: Sequence[Span]) -> str:
    events: list[dict[str, object]] = [
        {"ph": "M", "pid": 1, "tid": 1, "name": "process_name", "args": {"name": name}}
    ]
    for span in timeline:
        # In whole nanoseconds, so that rounding cannot push a span out of the one around it.
        start, end = round(span.start * 1e9), round(span.end * 1e9)
        event: dict[str, object] = {"ph": "X", "pid": 1, "tid": 1, "cat": span.kind}
        event |= {"name": span.name, "ts": start / 1e3, "dur": (end - start) / 1e3}
        if kernel := span.kernel:
            facts = ("module", "algorithm", "precision", "shape", "location")
            event["args"] = {fact: getattr(kernel, fact) for fact in facts}
        events.append(event)
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})
