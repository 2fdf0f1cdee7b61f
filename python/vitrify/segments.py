"""Compiles a segment into a function on tensors."""

import bisect
import hashlib
import weakref
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass

import sympy
import torch
from torch import Tensor, fx
from torch.fx import Node

from vitrify import _core, internals, layouts, nodes, offload
from vitrify.builder import TORCH_DTYPES, Builder, Number
from vitrify.debug import Log
from vitrify.errors import Fault
from vitrify.options import Options
from vitrify.partition import Segment
from vitrify.records import SegmentRecord


@dataclass(frozen=True)
class Program:
    compiled: _core.Compiled


@dataclass(frozen=True)
class CompiledSegment:
    run: Callable[..., list[Tensor]]
    """Takes the value of each of `sizes`, the segment's inputs, and `further_inputs` as tensors.

    Gives the outputs, and then the inputs that it updated.
    """
    sizes: list[sympy.Expr]
    further_inputs: list[Number | Node]
    program: Program
    record: SegmentRecord
    starts: list[int]
    """The first node of the core's graph that each call made, and then the end of the last's."""


_programs: weakref.WeakValueDictionary[Hashable, Program] = weakref.WeakValueDictionary()
"""Identical graphs share a program, for as long as any of them lives."""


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
    return Segment(segment.inputs, calls, outputs)


def _compile(
    segment: Segment,
    weight_nodes: Collection[Node],
    expansions: Mapping[Node, fx.Graph],
    options: Options,
    log: Log,
) -> CompiledSegment:
    builder = Builder(options, expansions)
    for node in segment.inputs:
        builder.add_input(node, node in weight_nodes)
    starts = [builder.graph.size()]
    for node in segment.calls:
        builder.add_call(node)
        starts.append(builder.graph.size())
    for node in segment.outputs:
        builder.add_output(node)
    for update in segment.updates:
        builder.add_update(update.value, segment.inputs.index(update.target))
    graph = builder.graph

    digest = hashlib.sha256(str(graph).encode()).digest()
    tuning_threads = torch.get_num_threads() if options.max_autotune else 0
    settings = options.freeze, options.extra_weight_memory, options.disabled_passes, tuning_threads
    key = digest, _core.host_isa(), *settings
    observer = log.observer()
    program = None if observer else _programs.get(key)
    reused = program is not None
    if program is None:
        compiled = _core.compile(graph, *settings, observer)
        program = _programs[key] = Program(compiled)

    runner = _core.Runner(
        graph,
        program.compiled,
        dtypes=TORCH_DTYPES,
        allocate=internals.allocate,
        conform=layouts.conform,
        count_threads=torch.get_num_threads,
        watch=offload.watcher(options.offload_weights),
    )
    record = SegmentRecord(program.compiled.report, reused)
    return CompiledSegment(
        runner.run, builder.sizes.arguments, list(builder.further_inputs), program, record, starts
    )
