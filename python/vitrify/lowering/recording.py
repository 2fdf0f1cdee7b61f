"""A graph of the core's that can be pickled and specialized, as the calls that built it."""

from collections.abc import Callable, Iterable, Mapping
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

    def __init__(self, calls: Iterable[_Call] = ()) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self.results: list[Any] = []
        self.marks: list[int] = []
        for name, arguments in calls:
            getattr(self, name)(*arguments)

    def mark(self) -> None:
        """Adds the number of nodes so far to `marks`."""
        self.calls.append(("mark", ()))
        self.results.append(None)
        self.marks.append(self.size())

    def specialized(self, sizes: Mapping[int, int]) -> "RecordedGraph":
        """As if these symbols had been numbers. Calls still pass them."""
        graph, values = RecordedGraph(), dict[_core.Value, _core.Value]()

        def translate(old: Any) -> Any:
            kind = type(old)
            if kind is _core.Value:
                return values[old]
            if kind is _core.Extent:
                return old.with_symbols(sizes)
            return kind(map(translate, old)) if kind in (list, tuple) else old

        for (name, arguments), old in zip(self.calls, self.results, strict=True):
            new = getattr(graph, name)(*map(translate, arguments))
            pairs = zip(old, new, strict=True) if type(old) is list else [(old, new)]
            values.update(pair for pair in pairs if type(pair[0]) is _core.Value)
        return graph

    def __reduce__(self) -> tuple[Any, ...]:
        return RecordedGraph, (self.calls,)


def _recording(name: str) -> Callable[..., Any]:
    method = getattr(_core.Graph, name)

    def call(graph: RecordedGraph, *arguments: Any) -> Any:
        result = method(graph, *arguments)
        graph.calls.append((name, arguments))
        graph.results.append(result)
        return result

    return call


for _name in _BUILDING:
    setattr(RecordedGraph, _name, _recording(_name))
