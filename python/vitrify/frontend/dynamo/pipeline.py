"""From a captured graph to the function that runs it."""

import time

import torch
from torch import fx
from torch.fx import Node

from vitrify import _torch
from vitrify._torch import aot
from vitrify.errors import Declined
from vitrify.execution import weights
from vitrify.execution.reporting import Reporter
from vitrify.frontend.dynamo import watching
from vitrify.frontend.dynamo.segments import compile_segment
from vitrify.frontend.dynamo.wrapper_code import Wrapper, WrapperCode
from vitrify.lowering import devices, nodes, rewriting, roles, updates
from vitrify.lowering.partition import Segment, partition
from vitrify.lowering.support import Support
from vitrify.records import Fallback, SegmentRecord


def compile_capture(
    capture: aot.Capture, reporter: Reporter, repeatable: bool, resumes: bool = True
) -> Wrapper:
    """If `repeatable`, declines a graph that would not do the same when it is run again.

    If it `resumes`, PyTorch takes over a segment that fails after the call has had an effect.
    """
    if repeatable and capture.has_side_effects:
        raise Declined("it needs gradients and has side effects")
    start = time.perf_counter()
    module, options, log = capture.module, reporter.options, reporter.log
    log.save("captured", lambda: module.print_readable(print_output=False, include_stride=True))

    devices.move_indices(module.graph)
    rewriting.rewrite(module.graph, options)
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
        name = _torch.operation_name(call.target)
        if call in assigned.reasons:
            fallbacks.append(Fallback(name, assigned.reasons[call], nodes.location(call)))
        elif call in support.expansions:
            log.note(f"{name} is decomposed")
    reporter.record.operations = sum(
        nodes.is_call(node) and (role is roles.Role.COMPILED or node in assigned.reasons)
        for node, role in assigned.of.items()
    )
    reporter.add_fallbacks(fallbacks)

    placeholders = module.graph.find_nodes(op="placeholder")
    code = WrapperCode(assigned, placeholders, reporter if resumes else None)
    if not capture.is_wrapped:
        code.count_writes(capture.written_inputs)
    for step in steps:
        if isinstance(step, Segment):
            calls = watching.calls_of(step, assigned)
            compiled, needs = compile_segment(
                step, weight_nodes, support.expansions, reporter, calls
            )
            reporter.record.segments.append(compiled.record)
            log.note(_summary(step, compiled.record))
            code.add_segment(step, compiled, needs)
        else:
            code.add_torch_call(step)
    if not capture.is_wrapped:
        code.mark_dynamic_sizes(output.args[0])
    wrapper = code.finish(output.args[0])
    wrapper.is_portable = not support.is_customized
    log.save("calls", lambda: wrapper.source)
    reporter.record.own_seconds = time.perf_counter() - start
    return wrapper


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
