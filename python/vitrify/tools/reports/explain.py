"""Compiles and calls an object, and gathers what became of it."""

import inspect
import itertools
import linecache
import re
import types
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from vitrify import _torch, advice, records
from vitrify._torch import tracing
from vitrify.execution import writes
from vitrify.frontend.dynamo import watching
from vitrify.frontend.inplace.entry_points import current as current_part
from vitrify.lowering import nodes
from vitrify.records import GraphRecord
from vitrify.tools.reports.explanation import (
    Explanation,
    Fallback,
    Finding,
    Memory,
    Part,
    QuantizedLayer,
)
from vitrify.tools.reports.names import Names, is_within
from vitrify.tools.reports.runs import Catalogue, Recorder, Visit
from vitrify.tools.reports.study import setting, study


@dataclass
class _Trail:
    """What one part left behind."""

    frames: list[tracing.Frame] = field(default_factory=list)
    graphs: dict[int, GraphRecord] = field(default_factory=dict)
    """By identity: those that it compiled, and those of other parts that it ran."""
    own_graphs: list[GraphRecord] = field(default_factory=list)
    visits: list[Visit] = field(default_factory=list)


def explain(
    model: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None, options: Mapping[str, Any]
) -> Explanation:
    """Calls twice, as only a second call shows a graph that every call would compile again."""
    trails: dict[str, _Trail] = defaultdict(_Trail)
    captured: set[str] = set()
    seen = records.statistics().graphs

    def finished(frame: tracing.Frame) -> None:
        nonlocal seen
        trail, graphs = trails[names.running_part()], records.statistics().records_since(seen)
        seen += len(graphs)
        trail.frames.append(replace(frame, code=_undecorated(frame.code)))
        trail.own_graphs += graphs
        trail.graphs.update((id(graph), graph) for graph in graphs)
        captured.update([names.running_module()] if graphs else [])

    with study(model, args, kwargs, options) as subject:
        names = Names(subject.name, subject.modules)
        recorder = Recorder(names)
        with tracing.follow(finished), setting(watching.watcher, recorder):
            subject.compile()
            subject.call_compiled()
            subject.call_compiled()
        hashed = writes.bytes_without_a_mark(_weights(subject.outermost.values()))

    for visit in recorder.visits:
        trails[visit.part].visits.append(visit)
        trails[visit.part].graphs[id(visit.site.graph)] = visit.site.graph
    order = dict.fromkeys([*(visit.part for visit in recorder.visits), *trails])
    trails = {part: trails[part] for part in order}
    catalogue, roots = Catalogue(names), subject.outermost
    latest = {(v.site, v.part, v.module): v for v in recorder.visits}
    kernels = [kernel for visit in latest.values() for kernel in catalogue.kernels(visit)]
    captured.update(kernel.module for kernel in kernels)
    counts = Counter(kernel.part for kernel in kernels)
    parts = [_summarise(name, trail, counts[name]) for name, trail in trails.items()]
    graphs = [graph for trail in trails.values() for graph in trail.graphs.values()]
    accuracies = (segment.sqnr for graph in graphs for segment in graph.segments)
    return Explanation(
        name=subject.name,
        operations=sum(graph.operations for graph in graphs),
        coverage=_coverage(graphs),
        parts=parts,
        not_compiled=[
            names.label(root) for root in roots if not any(is_within(x, root) for x in captured)
        ],
        fallbacks=[x for part in trails.items() for x in _fallbacks(*part)],
        graph_breaks=[x for part in trails.items() for x in _graph_breaks(*part)],
        recompiles=[x for part in trails.items() for x in _recompiles(*part)],
        kernels=kernels,
        layers=[x for part in trails.items() for x in _layers(*part)],
        sqnr=min((sqnr for sqnr in accuracies if sqnr is not None), default=None),
        races=list(dict.fromkeys(x for g in graphs for part in g.segments for x in part.races)),
        memory=Memory(
            sum(x.numel() * x.element_size() for x in _weights(roots.values())),
            sum(part.prepared_bytes for part in parts),
            max((part.arena_bytes for part in parts), default=0),
            hashed,
        ),
        compile_seconds=_stages(trails.values()),
    )


def _undecorated(code: types.CodeType) -> types.CodeType:
    """The running part's own code, if this is that of a decorator around it."""
    function: Any = getattr(current_part(), "__wrapped__", None)
    is_outermost = getattr(function, "__code__", None) is code or tracing.is_dynamos_wrapper(code)
    return getattr(inspect.unwrap(function), "__code__", code) if is_outermost else code


def _weights(modules: Iterable[nn.Module]) -> Iterator[Tensor]:
    whole = nn.ModuleList(modules)
    tensors = itertools.chain(whole.parameters(), whole.buffers())
    return (
        inner
        for tensor in tensors
        if not nn.parameter.is_lazy(tensor)
        for inner in _torch.inner_tensors(tensor)
    )


def _coverage(graphs: Iterable[GraphRecord]) -> float:
    """If nothing was captured, nothing was compiled."""
    counts = [(g.operations, g.operations if g.declined else len(g.fallbacks)) for g in graphs]
    if not counts:
        return 0.0
    total, left = map(sum, zip(*counts, strict=True))
    return 1 - left / total if total else 1.0


def _summarise(name: str, trail: _Trail, kernels: int) -> Part:
    graphs = trail.graphs.values()
    return Part(
        name,
        len(graphs),
        sum(graph.operations for graph in graphs),
        _coverage(graphs),
        kernels,
        sum(visit.prepared_bytes for visit in trail.visits),
        max((visit.site.record.report.arena_bytes for visit in trail.visits), default=0),
        sum(_stages([trail]).values()),
    )


def _fallbacks(part: str, trail: _Trail) -> Iterator[Fallback]:
    counts = Counter(
        fallback
        for graph in trail.graphs.values()
        for fallback in (
            [records.Fallback("a whole graph", graph.declined, graph.location)]
            if graph.declined
            else graph.fallbacks
        )
    )
    for left, count in counts.items():
        remedy = advice.for_fallback(left.operation, left.reason)
        yield Fallback(part, left.reason, left.location, remedy, count, left.operation)


def _graph_breaks(part: str, trail: _Trail) -> Iterator[Finding]:
    """Dynamo meets a break once in each function around it, and it is told once."""
    causes: dict[str, tracing.GraphBreak] = {}
    skipped: dict[str, dict[str, None]] = defaultdict(dict)
    for frame in trail.frames:
        for cause in frame.breaks:
            location = nodes.location_in(cause.stack_trace)
            causes.setdefault(location, cause)
            if frame.is_skipped:
                skipped[location][_function(frame)] = None
    for location, cause in causes.items():
        reason = f"{cause.kind.removesuffix('.')}. {cause.explanation}".rstrip()
        remedy = advice.for_graph_break(reason, cause.hints)
        if location in skipped:
            reason += (
                f" This leaves {', '.join(skipped[location])} to Python; callees still compile."
            )
        yield Finding(part, reason, location, remedy, 1)


def _function(frame: tracing.Frame) -> str:
    name: str = getattr(frame.code, "co_qualname", frame.code.co_name)
    whole = tracing.RESUMED.sub(r"\1", name)
    return name if whole == name else f"the rest of {whole}"


def _recompiles(part: str, trail: _Trail) -> Iterator[Finding]:
    counts = Counter[tuple[str, str]]()
    compiled = set()
    for frame in trail.frames:
        if frame.code in compiled and frame.failed_guard:
            guard = re.split(r"\n|  #", frame.failed_guard)[0].strip()
            counts[f"A guard of {_function(frame)} failed: {guard}", _guarded_line(frame)] += 1
        compiled.add(frame.code)
    for (reason, location), count in counts.items():
        yield Finding(part, reason, location, advice.for_recompile(reason), count)


def _guarded_line(frame: tracing.Frame) -> str:
    """The line that read the value which changed, or else the function's first."""
    if 'File "' in frame.failed_guard:
        return nodes.location_in(frame.failed_guard)
    file, line = frame.code.co_filename, frame.code.co_firstlineno
    return f"{file}:{line}: {linecache.getline(file, line).strip()}".removesuffix(": ")


def _layers(part: str, trail: _Trail) -> Iterator[QuantizedLayer]:
    settled = {id(visit.site.record) for visit in trail.visits if visit.layers}
    segments = (
        x for graph in trail.graphs.values() for x in graph.segments if id(x) not in settled
    )
    found = (
        QuantizedLayer(part, layer.name, layer.kind, tuple(layer.shape), layer.scheme, layer.note)
        for layers in (*(x.layers for x in trail.visits), *(x.layers for x in segments))
        for layer in layers
    )
    yield from dict.fromkeys(found)


def _stages(trails: Iterable[_Trail]) -> dict[str, float]:
    """Each of the nested times, less the ones inside it."""
    trails = list(trails)
    graphs = [graph for trail in trails for graph in trail.own_graphs]
    reports = [part.report for graph in graphs for part in graph.segments if not part.reused]
    in_dynamo = sum(frame.seconds for trail in trails for frame in trail.frames)
    in_backend = sum(graph.seconds for graph in graphs)
    after_capture = sum(graph.own_seconds for graph in graphs)
    in_core = sum(report.seconds for report in reports)
    rewriting = sum(report.rewriting_seconds for report in reports)
    generating = sum(report.generating_seconds for report in reports)
    preparing = (v for trail in trails for v in trail.visits if v.prepared_bytes)
    stages = {
        "tracing Python (Dynamo)": in_dynamo - in_backend,
        "tracing operations (AOTAutograd)": in_backend - after_capture,
        "lowering": after_capture - in_core,
        "rewriting": rewriting,
        "fusing and scheduling": in_core - rewriting - generating,
        "generating machine code": generating,
        "preparing and quantizing weights": sum(
            visit.seconds - visit.kernel_seconds for visit in preparing
        ),
    }
    return {stage: max(seconds, 0.0) for stage, seconds in stages.items()}
