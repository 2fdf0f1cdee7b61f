"""From a model to a program: trace, lower, quantize, pack and check."""

import contextlib
import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from vitrify import _core, internals
from vitrify.compiling import nodes, recurrent
from vitrify.compiling.builder import core_dtype
from vitrify.debug import Log
from vitrify.errors import CompilationError, OptionError, check_call
from vitrify.exporting import checking, dialect, quantizing, samples
from vitrify.exporting.dialect import PurePath
from vitrify.exporting.exported import Exported, load
from vitrify.exporting.lowering import Lowered, Lowering
from vitrify.exporting.obstacles import Obstacle, refusal
from vitrify.exporting.ranges import Domain, Point
from vitrify.exporting.sources import Code, Source
from vitrify.internals import symbolic, tracing
from vitrify.options import Options, parse
from vitrify.reporting import warn_of_idle_patterns
from vitrify.serving import arrays, structure, structure_json
from vitrify.serving.program import Program


@dataclass(frozen=True)
class _Traces:
    paths: Sequence[PurePath]
    domain: Domain
    """In the symbols of `paths`."""
    among: torch.SymInt
    obstacles: Sequence[Obstacle]
    fixes_a_size: bool


def export(
    model: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    given: Mapping[str, Any],
) -> Program:
    options = parse({k: v for k, v in given.items() if k != "mode"}, given.get("mode"))
    log = Log(options.debug)
    recurrent.keep_whole()
    with torch.inference_mode(False), torch.no_grad():
        source = _read(model, args, kwargs, dynamic_shapes)
        if source.model is not None:
            warn_of_idle_patterns(options.quantization, {"": source.model})
        traces = _trace(source)
        for path in traces.paths:
            log.save("captured", functools.partial(path.module.print_readable, print_output=False))
        lowering = Lowering(traces.paths, traces.domain, traces.among, source.stored, options)
        return _build(source, traces, lowering, options, log)


def _build(
    source: Source, traces: _Traces, lowering: Lowering, options: Options, log: Log
) -> Program:
    domain, interface = traces.domain, source.interface
    exact = lowering.lower(traces.obstacles)
    log.save("lowered", exact.graph.__str__)
    paths = [path.source for path in traces.paths]
    result = paths[0].result
    assert result is not None
    nesting = structure.Structure(
        interface.parameters, interface.positional, result.node, source.keys
    )

    final = exact
    if options.quantization or options.sparsify:
        example = next(samples.candidates(interface, domain.shapes_at(domain.optimal)))
        name = functools.partial(quantizing.layer_names, stored=source.stored, model=source.model)
        final = quantizing.quantize(exact, domain, nesting, example, name, options, log)

    pack = functools.partial(_pack, source, domain, result.names)
    # The copies that are only checked need no tuning.
    untuned = replace(options, max_autotune=False)
    program = pack(final, options, structure_json.to_json(nesting))
    checker = checking.Checker(
        source, domain, paths, result, exact.updates, _tolerance(traces.paths, options)
    )
    if final is exact:
        checker.check(program, None)
    else:
        checker.check(pack(exact, untuned), program)
    checker.check_branches(lambda: pack(lowering.lower(is_steered=True), untuned), lowering.depth)
    return program


def _read(
    model: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None, dynamic_shapes: Any
) -> Source:
    check_call(args, kwargs)
    if isinstance(model, str | os.PathLike):
        model = load(model)
    if isinstance(model, ExportedProgram):
        if dynamic_shapes is not None:
            raise OptionError("an ExportedProgram has its dynamic_shapes already")
        return Exported(model, args, kwargs or {})
    if not callable(model) or isinstance(model, torch.jit.ScriptModule):
        raise TypeError(
            "export takes a module, one of its methods, a function, an ExportedProgram or the "
            f"path of a .pt2 file, not a {type(model).__name__}"
        )
    return Code(tracing.without_torch_compile(model), args, kwargs or {}, dynamic_shapes)


def _trace(source: Source) -> _Traces:
    """A size may be fixed only by the value at which it was traced, so another is tried."""
    first, *others = source.domain.points_to_trace()
    traces = _trace_at(source, first)
    for point in others if traces.fixes_a_size else ():
        with contextlib.suppress(CompilationError):
            if not (again := _trace_at(source, point)).obstacles:
                return again
    return traces


def _trace_at(source: Source, point: Point) -> _Traces:
    found = source.explore(point)
    if not found.paths:
        raise refusal(*found.obstacles)
    tracer = symbolic.Tracer()
    symbols = {declared: tracer.new_symbol(size) for declared, size in point.items()}
    for sizes in found.equalities:
        tracer.equate(*(sympy.sympify(size.xreplace(symbols)) for size in sizes))
    shapes = [[size.xreplace(symbols) for size in shape] for shape in found.domain.shapes]
    paths = [dialect.purify(path, tracer, shapes, source.stored) for path in found.paths]

    solution = {old: internals.expression(tracer.size(new)) for old, new in symbols.items()}
    domain = found.domain.solved(solution)
    fixed = found.domain.fixed_sizes(solution)
    obstacles = [*found.obstacles, *fixed, *domain.broken_requirements()]
    return _Traces(paths, domain, tracer.size(tracer.new_symbol(2)), obstacles, bool(fixed))


def _pack(
    source: Source,
    domain: Domain,
    outputs: Sequence[str],
    lowered: Lowered,
    options: Options,
    nesting: str = "",
) -> Program:
    ports: list[str] = []
    for name in (*source.interface.leaves, "steering"):
        # An input that had the name of a stored tensor would be that tensor.
        while name in ports or name in lowered.tensors or name in source.stored.aliases:
            name += "_"
        ports.append(name)
    archive = _core.Archive(
        lowered.graph,
        symbols=[sizes.name for sizes in domain.ranges.values()],
        inputs=[key if isinstance(key, str) else ports[key] for key in lowered.inputs],
        outputs=outputs,
        tensors={
            name: arrays.Operand(tensor.detach(), core_dtype(tensor.dtype), name).view
            for name, tensor in lowered.tensors.items()
        },
        aliases={a: name for a, name in source.stored.aliases.items() if name in lowered.tensors},
        structure=nesting,
        freeze=options.freeze,
        extra_weight_memory=options.extra_weight_memory,
        disabled_passes=options.disabled_passes,
        max_autotune=options.max_autotune,
        allow_bfloat16="bfloat16" in options.enabled_precisions,
    )
    return Program(archive)


def _tolerance(paths: Sequence[PurePath], options: Options) -> float:
    graphs = (m.graph for p in paths for m in p.module.modules() if isinstance(m, fx.GraphModule))
    values = (nodes.traced(node) for graph in graphs for node in graph.nodes)
    dtypes = {value.dtype for value in values if isinstance(value, Tensor)}
    if dtypes & {torch.float16, torch.bfloat16} or "bfloat16" in options.enabled_precisions:
        return checking.TOLERANCE_OF_16_BITS
    return checking.TOLERANCE
