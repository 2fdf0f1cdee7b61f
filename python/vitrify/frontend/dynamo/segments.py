"""Compiles a segment into a function on tensors."""

import bisect
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.fx import Node

from vitrify import _core, _torch
from vitrify._torch import locks, lone_batches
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
from vitrify.lowering.sizes import Batch
from vitrify.options import Options
from vitrify.quantization.quantization import Signature
from vitrify.quantization.segment import QuantizedSegment
from vitrify.records import SegmentRecord

_LATER_BATCH = 4
"""What to tune for, beside a batch of one: several rows, but not enough to fill a large tile."""


@dataclass(frozen=True)
class LoweredSegment:
    """All that a segment is compiled from. It can be pickled."""

    graph: _core.Graph
    device: torch.device
    on_host: Sequence[int]
    """The inputs that are scalars on the CPU, which a GPU takes by value."""
    sizes: int
    weights: Sequence[int]
    starts: Sequence[int]
    """The first node of the core's graph that each call made, and then the end of the last's."""
    layer_names: Sequence[str]
    """For each call, if it may be quantized."""
    label: str
    """What `torch.profiler` calls it."""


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
        self._site = Site(reporter.record, self.record, calls, lowered.starts)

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


class SpecializedSegment:
    """Has code of its own for a batch of one. The first larger batch generates the other."""

    def __init__(
        self,
        lone: CompiledSegment,
        general: LoweredSegment,
        position: int,
        reporter: Reporter,
        calls: Sequence[Call | None] = (),
    ) -> None:
        """`position` is the batch's among the arguments."""
        self._lone, self._lowered, self._position = lone, general, position
        self._reporter, self._calls = reporter, calls
        self._general: CompiledSegment | None = None
        self.record = lone.record

    def __call__(self, *arguments: Any) -> list[Tensor]:
        if arguments[self._position] == 1:
            return self._lone(*arguments)
        if self._general is None:
            with locks.settling:
                self._general = self._general or _load(self._lowered, self._reporter, self._calls)
        return self._general(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return SpecializedSegment, (self._lone, self._lowered, self._position, self._reporter)


def _quantized(lowered: LoweredSegment, options: Options, log: Log) -> QuantizedSegment | None:
    if not (options.quantization or options.sparsify):
        return None
    folds = "fold_scales" not in options.disabled_passes
    quantizer = _core.Quantizer(lowered.graph, folds, for_gpu=lowered.device != devices.CPU)
    origins = map(quantizer.origin, quantizer.layers())
    names = [lowered.layer_names[bisect.bisect_right(lowered.starts, node) - 1] for node in origins]
    if not names:
        return None
    arguments = Signature(lowered.sizes, lowered.weights, lowered.device, lowered.on_host)
    return QuantizedSegment(quantizer, names, arguments, caller, options, log)


@dataclass(frozen=True)
class Arguments:
    """What a call of a segment must pass, before and after the segment's own inputs."""

    sizes: list[sympy.Expr]
    further_inputs: list[Number | Node]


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
    lower = functools.partial(_lower, segment, weight_nodes, expansions, reporter.options, calls)
    batch = lone_batches.symbol_to_specialize()
    general, arguments = lower(None if batch is None else Batch(batch, _LATER_BATCH))
    if batch not in arguments.sizes:
        return CompiledSegment(general, reporter, calls), arguments
    lone, same = lower(Batch(batch, 1))
    assert same == arguments
    compiled, position = CompiledSegment(lone, reporter, calls), arguments.sizes.index(batch)
    return SpecializedSegment(compiled, general, position, reporter, calls), arguments


def _lower(
    segment: Segment,
    weight_nodes: Collection[Node],
    expansions: Mapping[Node, fx.Graph],
    options: Options,
    calls: Sequence[Call | None],
    batch: Batch | None,
) -> tuple[LoweredSegment, Arguments]:
    is_on_gpu = segment.device != devices.CPU
    builder = Builder(options, expansions, is_on_gpu=is_on_gpu, graph=RecordedGraph(), batch=batch)
    for node in segment.inputs:
        builder.add_input(node, node in weight_nodes and not _is_elsewhere(node, segment))
    starts = [builder.graph.size()]
    for node in segment.calls:
        builder.add_call(node)
        starts.append(builder.graph.size())
    for node in segment.outputs:
        builder.add_output(node)
    for update in segment.updates:
        builder.add_update(update.value, segment.inputs.index(update.target))
    arguments = Arguments(builder.sizes.arguments, list(builder.further_inputs))
    inputs = [*segment.inputs, *arguments.further_inputs]
    location = nodes.location(segment.calls[0])
    lowered = LoweredSegment(
        builder.graph,
        segment.device,
        on_host=[position for position, each in enumerate(inputs) if _is_elsewhere(each, segment)],
        sizes=len(arguments.sizes),
        weights=[i for i, node in enumerate(segment.inputs) if node in weight_nodes],
        starts=starts,
        layer_names=list(map(caller.traced_name, segment.calls))
        if options.quantization or options.sparsify
        else (),
        label=f"vitrify: {sum(map(bool, calls))} operations from {location}",
    )
    return lowered, arguments
