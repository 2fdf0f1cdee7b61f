"""From a captured graph to the function that runs it."""

import time

import torch
from torch import fx
from torch.fx import Node

from vitrify import internals
from vitrify.compiling import devices, nodes, roles, updates, watching, weights
from vitrify.compiling.partition import Segment, partition
from vitrify.compiling.script import Script
from vitrify.compiling.segments import compile_segment
from vitrify.compiling.support import Support
from vitrify.errors import Declined
from vitrify.internals import aot
from vitrify.records import Fallback, SegmentRecord
from vitrify.reporting import Reporter


def compile_capture(capture: aot.Capture, reporter: Reporter, repeatable: bool) -> aot.Inference:
    """If `repeatable`, declines a graph that would not do the same when it is run again."""
    if repeatable and capture.has_side_effects:
        raise Declined("it needs gradients and has side effects")
    start = time.perf_counter()
    module, options, log = capture.module, reporter.options, reporter.log
    log.save("captured", lambda: module.print_readable(print_output=False, include_stride=True))

    devices.move_indices(module.graph)
    (output,) = module.graph.find_nodes(op="output")
    weight_nodes = weights.find(capture)
    support = Support(options)
    assigned = roles.assign(module.graph, support)
    if repeatable and any(map(_is_random, assigned.reasons)):
        raise Declined("it needs gradients and draws random numbers")
    steps = partition(assigned, output.all_input_nodes, weight_nodes, options.min_block_size)
    steps = updates.move_into_segments(assigned, steps, output.all_input_nodes)

    fallbacks = []
    for call in module.graph.nodes:
        name = internals.operation_name(call.target)
        if call in assigned.reasons:
            fallbacks.append(Fallback(name, assigned.reasons[call], nodes.location(call)))
        elif call in support.expansions:
            log.note(f"{name} is decomposed")
    reporter.record.operations = sum(
        nodes.is_call(node) and (role is roles.Role.COMPILED or node in assigned.reasons)
        for node, role in assigned.of.items()
    )
    reporter.add_fallbacks(fallbacks)

    script = Script(assigned, module.graph.find_nodes(op="placeholder"))
    for step in steps:
        if isinstance(step, Segment):
            compiled = compile_segment(step, weight_nodes, support.expansions, options, log)
            reporter.record.segments.append(compiled.record)
            log.note(_summary(step, compiled.record))
            script.add_segment(step, watching.watched(compiled, step, assigned, reporter.record))
        else:
            script.add_torch_call(step)
    function, source = script.finish(output.args[0])
    log.save("calls", lambda: source)
    reporter.record.own_seconds = time.perf_counter() - start
    function = watching.intercepted(function, capture, options)
    return aot.Inference(function, any(isinstance(step, Node) for step in steps))


def _is_random(call: Node) -> bool:
    subgraphs = (nodes.attribute(node) for node in call.all_input_nodes if node.op == "get_attr")
    return torch.Tag.nondeterministic_seeded in getattr(call.target, "tags", ()) or any(
        _is_random(node)
        for subgraph in subgraphs
        if isinstance(subgraph, fx.GraphModule)
        for node in subgraph.graph.nodes
    )


def _summary(segment: Segment, record: SegmentRecord) -> str:
    report = record.report
    source = "reused" if record.reused else f"generated in {report.seconds:.2f} s"
    return (
        f"{len(segment.calls)} operations run as {report.steps} steps; kernels: {report.kernels}, "
        f"{source}; prepared weights: {report.prepared_weights}; arena: {report.arena_bytes} bytes"
    )
