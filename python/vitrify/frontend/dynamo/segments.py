"""Compiles a segment into a function on tensors."""

import bisect
import pickle
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx
from torch.fx import Node

from vitrify import _core, _torch
from vitrify._torch import dynamism, locks
from vitrify.debug import Log
from vitrify.errors import Fault
from vitrify.execution import programs
from vitrify.execution.reporting import Reporter
from vitrify.frontend.dynamo import caller
from vitrify.frontend.dynamo.watching import Call, Site, watcher
from vitrify.lowering import devices, layouts, nodes
from vitrify.lowering.builder import Builder, Number
from vitrify.lowering.partition import Segment
from vitrify.lowering.recording import RecordedGraph
from vitrify.options import Options
from vitrify.quantization.quantization import Signature
from vitrify.quantization.segment import QuantizedSegment
from vitrify.records import SegmentRecord

Assumption = Mapping[int, int]
"""The values of some sizes, by their positions."""


@dataclass(frozen=True)
class LoweredSegment:
    """All that a segment is compiled from. It can be pickled."""

    graph: RecordedGraph
    """It marks the first node that each call made, and then the end of the last's."""
    device: torch.device
    on_host: Sequence[int]
    """The inputs that are scalars on the CPU, which a GPU takes by value."""
    sizes: int
    weights: Sequence[int]
    layer_names: Sequence[str]
    """For each call, if it may be quantized."""
    label: str
    """What `torch.profiler` calls it."""

    def assuming(self, assumptions: Sequence[Assumption]) -> "LoweredSegment":
        sizes = {position: size for each in assumptions for position, size in each.items()}
        return replace(self, graph=self.graph.specialized(sizes)) if sizes else self


class CompiledSegment:
    """Takes the value of each size, the segment's inputs, and any further inputs as tensors.

    Gives the outputs, and then the inputs that it updated.
    """

    def __init__(
        self, lowered: LoweredSegment, reporter: Reporter, calls: Sequence[Call | None] = ()
    ) -> None:
        self._lowered, self._reporter = lowered, reporter
        self._run: Callable[..., list[Tensor]]
        options, log = reporter.options, reporter.log
        if (quantized := _quantized(lowered, options, log)) is not None:
            self._run, self._program, self.record = quantized, quantized.program, quantized.record
        else:
            loaded = programs.load(lowered.graph, options, log, lowered.device, lowered.on_host)
            self._run, self._program = loaded.run, loaded.program
            report = loaded.program.compiled.report
            self.record = SegmentRecord(
                report, loaded.reused, device=str(lowered.device), races=loaded.program.races
            )
        self._site = Site(reporter.record, self.record, calls, lowered.graph.marks)

    def __call__(self, *arguments: Any) -> list[Tensor]:
        if (watch := watcher.get()) is not None:
            return watch(self._site, self._run, arguments)
        if _torch.is_profiling():
            with torch.profiler.record_function(self._lowered.label):
                return self._run(*arguments)
        return self._run(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _load, (self._lowered, self._reporter)


def _load(
    lowered: LoweredSegment, reporter: Reporter, calls: Sequence[Call | None] = ()
) -> CompiledSegment:
    compiled = CompiledSegment(lowered, reporter, calls)
    reporter.record.segments.append(compiled.record)
    return compiled


class _Variant(NamedTuple):
    assumptions: Sequence[Assumption]
    segment: CompiledSegment


class SpecializedSegment:
    """Has code of its own for the sizes that have not changed yet, such as a batch of one.

    A call that changes some gets code which assumes only the rest. Nothing is traced for that.
    """

    def __init__(
        self, first: _Variant, general: bytes, reporter: Reporter, calls: Sequence[Call | None] = ()
    ) -> None:
        """`general` is a pickled `LoweredSegment`, which most processes never need."""
        self._variants, self._general = [first], general
        self._reporter, self._calls = reporter, calls
        self.record = first.segment.record

    def __call__(self, *arguments: Any) -> list[Tensor]:
        return (self._find(arguments) or self._add(arguments))(*arguments)

    def _find(self, arguments: Sequence[Any]) -> CompiledSegment | None:
        for assumptions, segment in self._variants:
            if _hold(assumptions, arguments):
                return segment
        return None

    def _add(self, arguments: Sequence[Any]) -> CompiledSegment:
        with locks.settling:
            if (found := self._find(arguments)) is None:
                kept = [each for each in self._variants[-1].assumptions if _hold([each], arguments)]
                lowered = pickle.loads(self._general).assuming(kept)
                found = _load(lowered, self._reporter, self._calls)
                self._variants.append(_Variant(kept, found))
        return found

    def __reduce__(self) -> tuple[Any, ...]:
        return SpecializedSegment, (self._variants[0], self._general, self._reporter)


def _hold(assumptions: Sequence[Assumption], arguments: Sequence[Any]) -> bool:
    return all(arguments[i] == size for each in assumptions for i, size in each.items())


def _quantized(lowered: LoweredSegment, options: Options, log: Log) -> QuantizedSegment | None:
    if not (options.quantization or options.sparsify):
        return None
    folds = "fold_scales" not in options.disabled_passes
    quantizer = _core.Quantizer(lowered.graph, folds, for_gpu=lowered.device != devices.CPU)
    origins = map(quantizer.origin, quantizer.layers())
    starts = lowered.graph.marks
    names = [lowered.layer_names[bisect.bisect_right(starts, node) - 1] for node in origins]
    if not names:
        return None
    arguments = Signature(lowered.sizes, lowered.weights, lowered.device, lowered.on_host)
    return QuantizedSegment(quantizer, names, arguments, caller, options, log)


@dataclass(frozen=True)
class Arguments:
    """What a call of a segment must pass, before and after the segment's own inputs."""

    sizes: list[sympy.Expr]
    further_inputs: list[Number | Node]
    traced: list[int]
    """The sizes, as the traced call had them."""


def compile_segment(
    segment: Segment,
    weight_nodes: Collection[Node],
    expansions: Mapping[Node, fx.Graph],
    reporter: Reporter,
    calls: Sequence[Call | None],
) -> tuple[CompiledSegment | SpecializedSegment, Arguments]:
    """If the core fails, names the first call whose addition makes it fail."""
    try:
        return _compile(segment, weight_nodes, expansions, reporter, calls)
    except _core.Error as fault:
        quiet = Reporter(reporter.record.location, replace(reporter.options, debug=False))

        def fails(count: int) -> bool:
            try:
                _compile(_beginning(segment, count), weight_nodes, expansions, quiet)
            except _core.Error:
                return True
            return False

        call = segment.calls[bisect.bisect_left(range(1, len(segment.calls)), True, key=fails)]
        raise Fault(
            f"compiling {_torch.operation_name(call.target)} failed with "
            f"{type(fault).__name__}: {fault}",
            nodes.location(call),
        ) from fault


def _beginning(segment: Segment, count: int) -> Segment:
    """The first `count` calls, giving whatever the rest of the graph takes from them."""
    calls = segment.calls[:count]
    within = set(calls)
    results = [node for call in calls for _, holders in nodes.results(call) for node in holders]
    outputs = [
        node
        for node in results
        if not within.issuperset(node.users) and not layouts.may_overlap(nodes.traced(node))
    ]
    return Segment(segment.inputs, calls, outputs, segment.device)


def _is_elsewhere(source: Node | Number, segment: Segment) -> bool:
    device = nodes.traced(source).device if isinstance(source, Node) else devices.CPU
    return bool(device != segment.device)


def _compile(
    segment: Segment,
    weight_nodes: Collection[Node],
    expansions: Mapping[Node, fx.Graph],
    reporter: Reporter,
    calls: Sequence[Call | None] = (),
) -> tuple[CompiledSegment | SpecializedSegment, Arguments]:
    expected = dynamism.expectations()
    general, arguments = _lower(
        segment, weight_nodes, expansions, reporter.options, calls, expected.hints
    )
    sizes = list(enumerate(arguments.sizes))
    candidates = (
        {i: arguments.traced[i] for i, size in sizes if size.free_symbols <= symbols.keys()}
        for symbols in expected.steady
    )
    if not (assumptions := list(filter(None, candidates))):
        return CompiledSegment(general, reporter, calls), arguments
    first = _Variant(assumptions, CompiledSegment(general.assuming(assumptions), reporter, calls))
    return SpecializedSegment(first, pickle.dumps(general), reporter, calls), arguments


def _lower(
    segment: Segment,
    weight_nodes: Collection[Node],
    expansions: Mapping[Node, fx.Graph],
    options: Options,
    calls: Sequence[Call | None],
    hints: Mapping[sympy.Expr, int],
) -> tuple[LoweredSegment, Arguments]:
    is_on_gpu = segment.device != devices.CPU
    graph = RecordedGraph()
    builder = Builder(options, expansions, is_on_gpu=is_on_gpu, graph=graph, hints=hints)
    for node in segment.inputs:
        builder.add_input(node, node in weight_nodes and not _is_elsewhere(node, segment))
    graph.mark()
    for node in segment.calls:
        builder.add_call(node)
        graph.mark()
    for node in segment.outputs:
        builder.add_output(node)
    for update in segment.updates:
        builder.add_update(update.value, segment.inputs.index(update.target))
    arguments = Arguments(
        builder.sizes.arguments, list(builder.further_inputs), builder.sizes.traced
    )
    inputs = [*segment.inputs, *arguments.further_inputs]
    location = nodes.location(segment.calls[0])
    lowered = LoweredSegment(
        graph,
        segment.device,
        on_host=[position for position, each in enumerate(inputs) if _is_elsewhere(each, segment)],
        sizes=len(arguments.sizes),
        weights=[i for i, node in enumerate(segment.inputs) if node in weight_nodes],
        layer_names=list(map(caller.traced_name, segment.calls))
        if options.quantization or options.sparsify
        else (),
        label=f"vitrify: {sum(map(bool, calls))} operations from {location}",
    )
    return lowered, arguments
