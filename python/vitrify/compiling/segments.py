"""Compiles a segment into a function on tensors."""

import bisect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import sympy
from torch import Tensor, fx
from torch.fx import Node

from vitrify import _core, internals
from vitrify.compiling import devices, layouts, nodes, programs
from vitrify.compiling.builder import Builder, Number
from vitrify.compiling.partition import Segment
from vitrify.debug import Log
from vitrify.errors import Fault
from vitrify.options import Options
from vitrify.quantizing import layer_names
from vitrify.quantizing.segment import QuantizedSegment
from vitrify.records import SegmentRecord


@dataclass(frozen=True)
class CompiledSegment:
    run: Callable[..., list[Tensor]]
    """Takes the value of each of `sizes`, the segment's inputs, and `further_inputs` as tensors.

    Gives the outputs, and then the inputs that it updated.
    """
    sizes: list[sympy.Expr]
    further_inputs: list[Number | Node]
    program: programs.Program
    record: SegmentRecord
    starts: list[int]
    """The first node of the core's graph that each call made, and then the end of the last's."""


def compile_segment(
    segment: Segment,
    weight_nodes: Collection[Node],
    expansions: Mapping[Node, fx.Graph],
    options: Options,
    log: Log,
) -> CompiledSegment:
    """If the core fails, names the first call whose addition makes it fail."""
    try:
        return _compile(segment, weight_nodes, expansions, options, log)
    except _core.Error as fault:

        def fails(count: int) -> bool:
            try:
                _compile(_beginning(segment, count), weight_nodes, expansions, options, Log(False))
            except _core.Error:
                return True
            return False

        calls = segment.calls
        call = calls[bisect.bisect_left(range(1, len(calls)), True, key=fails)]
        raise Fault(
            f"compiling {internals.operation_name(call.target)} failed with "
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
    """Whether an input is a scalar on the CPU, which a GPU takes by value."""
    device = nodes.traced(source).device if isinstance(source, Node) else devices.CPU
    return bool(device != segment.device)


def _compile(
    segment: Segment,
    weight_nodes: Collection[Node],
    expansions: Mapping[Node, fx.Graph],
    options: Options,
    log: Log,
) -> CompiledSegment:
    builder = Builder(options, expansions, is_on_gpu=segment.device != devices.CPU)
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
    sizes, further_inputs = builder.sizes.arguments, list(builder.further_inputs)

    if options.quantization or options.sparsify:
        quantizer = _core.Quantizer(builder.graph, "fold_scales" not in options.disabled_passes)
        if origins := list(map(quantizer.origin, quantizer.layers())):
            calls = [segment.calls[bisect.bisect_right(starts, node) - 1] for node in origins]
            weight_inputs = [i for i, node in enumerate(segment.inputs) if node in weight_nodes]
            names = list(map(layer_names.traced, calls))
            run = QuantizedSegment(quantizer, names, len(sizes), weight_inputs, options, log)
            return CompiledSegment(run, sizes, further_inputs, run.program, run.record, starts)
    inputs = [*segment.inputs, *further_inputs]
    on_host = [position for position, each in enumerate(inputs) if _is_elsewhere(each, segment)]
    loaded = programs.load(builder.graph, options, log, segment.device, on_host)
    record = SegmentRecord(
        loaded.program.compiled.report, loaded.reused, device=str(segment.device)
    )
    return CompiledSegment(loaded.run, sizes, further_inputs, loaded.program, record, starts)
