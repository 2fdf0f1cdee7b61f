"""A graph of the core's that can be pickled, as the calls that built it."""

from collections.abc import Callable, Sequence
from typing import Any

from vitrify import _core

_BUILDING = (
    "add_symbol",
    "add_input",
    "add_output",
    "add_update",
    "parameter",
    "branch",
    "loop",
    "cast",
    "lower",
)

_Call = tuple[str, tuple[Any, ...]]


class RecordedGraph(_core.Graph):
    """Nodes are numbered as they come, so the same calls give the same values."""

    def __init__(self, calls: Sequence[_Call] = ()) -> None:
        super().__init__()
        self.calls = list(calls)
        for name, arguments in calls:
            getattr(_core.Graph, name)(self, *arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return RecordedGraph, (self.calls,)


def _recording(name: str) -> Callable[..., Any]:
    method = getattr(_core.Graph, name)

    def call(graph: RecordedGraph, *arguments: Any) -> Any:
        graph.calls.append((name, arguments))
        return method(graph, *arguments)

    return call


for _name in _BUILDING:
    setattr(RecordedGraph, _name, _recording(_name))
