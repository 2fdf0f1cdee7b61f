"""Keeps compiled graphs on disk, so that another process neither captures nor lowers them."""

import contextlib
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch import fx

from vitrify import _core
from vitrify._torch import dynamism
from vitrify._torch.graph_sources import GraphSource, Inputs
from vitrify.execution.reporting import Reporter
from vitrify.frontend.dynamo import storing
from vitrify.frontend.dynamo.graphs import CompiledGraph, Eager, compile_graph
from vitrify.records import Fallback

MOST_VARIANTS = 8
"""Of one graph, under different conditions on its sizes."""


@dataclass(frozen=True)
class StoredGraph:
    data: bytes
    operations: int
    fallbacks: Sequence[Fallback]

    def load(self, eager: Callable[..., Any], reporter: Reporter) -> CompiledGraph:
        graph: CompiledGraph = storing.loads(self.data, {"eager": eager, "reporter": reporter})
        reporter.record.operations = self.operations
        reporter.add_fallbacks(self.fallbacks)
        return graph


Listener = Callable[[CompiledGraph, GraphSource, StoredGraph], None]
listener: ContextVar[Listener | None] = ContextVar("listener", default=None)
"""Hears of each graph that another process could use."""


def find_or_compile(
    module: fx.GraphModule, inputs: Sequence[Any], reporter: Reporter
) -> CompiledGraph:
    source = GraphSource.of(module) if storing.is_on(reporter.options) else None
    if source is None:
        return compile_graph(module, inputs, reporter)
    given = Inputs(module)
    facts = given.describe()
    steady = dynamism.expectations().describe()
    key = facts and storing.key(
        reporter.options, "graph", source.text, facts, given.share_memory(), steady
    )
    data = _core.recall(key) if key else None
    variants: list[tuple[str | None, StoredGraph]] = storing.loads(data) if data else []

    graph, stored = (
        None,
        next((each for conditions, each in variants if given.assume(conditions)), None),
    )
    if stored is not None:
        try:
            graph = stored.load(Eager(module), reporter)
            reporter.record.cached = "capture"
        except _core.Error:  # Compiling it anew names the operation.
            reporter.record.segments.clear()
    if graph is None:
        graph = compile_graph(module, inputs, reporter)
        stored = _store(graph)
        # Capture has Dynamo guard on how the inputs of a graph that writes overlap.
        if key and stored and not (graph.overlaps and given.share_memory()):
            variants.insert(0, (given.conditions(), stored))
            _core.remember(key, storing.dumps(variants[:MOST_VARIANTS]))
    if stored and (listen := listener.get()):
        listen(graph, source, stored)
    return graph


def _store(graph: CompiledGraph) -> StoredGraph | None:
    if graph.is_portable:
        with contextlib.suppress(storing.NotPortable):
            data = storing.dumps(graph, {"eager": graph.eager, "reporter": graph.reporter})
            record = graph.reporter.record
            return StoredGraph(data, record.operations, tuple(record.fallbacks))
    return None
