"""From a model to a program: trace, lower, quantize, pack and check."""

import contextlib
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from vitrify import _core, _torch
from vitrify._torch import cuda, symbolic, tracing
from vitrify._torch.askers import Asker
from vitrify.debug import Log
from vitrify.errors import CompilationError, OptionError, check_call
from vitrify.execution.reporting import warn_of_idle_patterns
from vitrify.frontend.export import checking, dialect, obstacles, quantizing, samples
from vitrify.frontend.export.dialect import PurePath
from vitrify.frontend.export.exported import Exported, load
from vitrify.frontend.export.lowering import Lowered, Lowering
from vitrify.frontend.export.obstacles import Obstacle, refusal
from vitrify.frontend.export.ranges import Domain, Point, Requirement, requirement
from vitrify.frontend.export.sources import Code, Source
from vitrify.lowering import effects, nodes, recurrent
from vitrify.lowering.builder import ASSERTIONS, core_dtype
from vitrify.options import Options, parse
from vitrify.runtime import arrays, structure, structure_json
from vitrify.runtime.program import Program


@dataclass(frozen=True)
class _Traces:
    paths: Sequence[PurePath]
    domain: Domain
    """In the symbols of `paths`."""
    among: torch.SymInt
    obstacles: Sequence[Obstacle]
    fixes_a_size: bool
    assertions: Sequence[str]
    later: Callable[[], Sequence[Requirement]]
    """What has been asked of the symbols of `paths` so far."""


@dataclass
class _Try:
    """One way to trace a model. Clamped slices serve more sizes, but not every model takes them."""

    domain: Domain
    clamps: bool
    options: Options
    has_clamped: bool = False


@dataclass(frozen=True)
class _Draft:
    """A program that is not quantized, and agrees with eager."""

    program: Program
    lowered: Lowered
    checker: checking.Checker
    nesting: structure.Structure


def export(
    model: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    given: Mapping[str, Any],
) -> Program:
    options = parse({k: v for k, v in given.items() if k != "mode"}, given.get("mode"))
    options = replace(options, require_full_compilation=True)
    log = Log(options.debug)
    recurrent.keep_whole()
    with torch.inference_mode(False), torch.no_grad(), cuda.readable_tf32_flags():
        source = _read(model, args, kwargs, dynamic_shapes)
        if source.model is not None:
            warn_of_idle_patterns(options.quantization, {"": source.model})
        draft = _widest_draft(source, options, log)
        return _quantized(draft, options, log) if _quantizes(options) else draft.program


def _quantizes(options: Options) -> bool:
    return bool(options.quantization or options.sparsify or options.quantize_attention)


def _widest_draft(source: Source, options: Options, log: Log) -> _Draft:
    declared = source.domain
    clamping = _Try(declared, True, options)
    try:
        traces = _trace(source, clamping)
        if empty := _sizes_that_may_be_zero(source, traces):
            with contextlib.suppress(CompilationError, _core.Error):
                wider = _trace(source, _Try(declared.from_zero(empty), True, options))
                return _draft(source, wider, options, log)
        return _draft(source, traces, options, log)
    except (CompilationError, _core.Error):
        if not clamping.has_clamped:
            raise
    return _draft(source, _trace(source, _Try(declared, False, options)), options, log)


def _sizes_that_may_be_zero(source: Source, traces: _Traces) -> list[sympy.Symbol]:
    domain, result = source.domain, traces.paths[0].source.result
    if result is None or traces.obstacles:
        return []
    updates = [key for path in traces.paths for key in path.updates]

    def runs_without(symbol: sympy.Symbol) -> bool:
        shapes = domain.shapes_at(domain.optimal | {symbol: 0})
        with contextlib.suppress(Exception):
            return bool(
                source.call(next(samples.candidates(source.interface, shapes)), result, updates)
            )
        return False

    return [s for s, sizes in domain.ranges.items() if sizes.may_be_zero and runs_without(s)]


def _draft(source: Source, traces: _Traces, options: Options, log: Log) -> _Draft:
    for path in traces.paths:
        log.save("captured", functools.partial(path.module.print_readable, print_output=False))
    domain, interface = traces.domain, source.interface
    lowering = Lowering(traces.paths, domain, traces.among, source.stored, options, traces.later)
    exact = lowering.lower(traces.obstacles)
    log.save("lowered", exact.graph.__str__)
    paths = [path.source for path in traces.paths]
    result = paths[0].result
    assert result is not None
    nesting = structure.Structure(
        interface.parameters, interface.positional, result.node, source.keys, traces.assertions
    )

    pack = functools.partial(_pack, source, domain, result.names)
    # The copies that are only checked need no tuning, and are held to eager's answers.
    untuned = replace(options, max_autotune=False, quantize_attention=False)
    program = pack(
        exact, untuned if _quantizes(options) else options, structure_json.to_json(nesting)
    )
    checker = checking.Checker(
        source,
        domain,
        paths,
        result,
        exact.updates,
        _tolerance(traces.paths, options),
        exact.random is not None,
    )
    checker.check(program)
    checker.check_branches(lambda: pack(lowering.lower(is_steered=True), untuned), lowering.depth)
    return _Draft(program, exact, checker, nesting)


def _quantized(draft: _Draft, options: Options, log: Log) -> Program:
    checker = draft.checker
    source, domain = checker.source, checker.domain
    example = next(samples.candidates(source.interface, domain.shapes_at(domain.optimal)))
    name = functools.partial(quantizing.layer_names, stored=source.stored, model=source.model)
    final = draft.lowered
    if options.quantization or options.sparsify:
        final = quantizing.quantize(final, domain, draft.nesting, example, name, options, log)
    nesting = structure_json.to_json(draft.nesting)
    program = _pack(source, domain, checker.result.names, final, options, nesting)
    if final is not draft.lowered or options.quantize_attention:
        checker.check_quantized(program)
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
    if getattr(model, "__name__", "") == "generate" and hasattr(
        getattr(model, "__self__", None), "generation_config"
    ):
        raise refusal(Obstacle("generate is a loop in Python, on data", obstacles.SHIP_WHOLE))
    if not callable(model) or isinstance(model, torch.jit.ScriptModule):
        raise TypeError(
            "export takes a module, one of its methods, a function, an ExportedProgram or the "
            f"path of a .pt2 file, not a {type(model).__name__}"
        )
    return Code(tracing.without_torch_compile(model), args, kwargs or {}, dynamic_shapes)


def _trace(source: Source, way: _Try) -> _Traces:
    """A size may be fixed only by the value at which it was traced, so another is tried."""
    first, *others = way.domain.points_to_trace()
    traces = _trace_at(source, way, first)
    if not traces.fixes_a_size:
        is_tied = traces.domain.is_tied_to_the_example()
        others = way.domain.points_to_trace(moves_all=True)[1:] if is_tied else []
    for point in others:
        with contextlib.suppress(CompilationError):
            again = _trace_at(source, way, point)
            is_better = traces.fixes_a_size or not again.domain.is_tied_to_the_example()
            if is_better and not (again.obstacles or any(path.failure for path in again.paths)):
                return again
    return traces


def _trace_at(source: Source, way: _Try, point: Point) -> _Traces:
    found = source.explore(way.domain, point, way.clamps)
    way.has_clamped |= found.has_clamped
    if not found.paths:
        raise refusal(*found.obstacles)
    asked: dict[Requirement | None, None] = {}

    def note(number: Any, who: Callable[[Any], Asker], usual: Callable[[], Any]) -> Any:
        expr, answer = _torch.expression(number), usual()
        asked[requirement(expr, answer, max(who(answer), Asker.OPERATION))] = None
        return answer

    tracer = symbolic.Tracer(note)
    symbols = {declared: tracer.new_symbol(size) for declared, size in point.items()}
    for sizes in found.equalities:
        tracer.equate(*(sympy.sympify(size.xreplace(symbols)) for size in sizes))
    shapes = [[size.xreplace(symbols) for size in shape] for shape in found.domain.shapes]
    paths = [
        dialect.purify(path, tracer, shapes, source.stored, way.options) for path in found.paths
    ]

    solution = {old: _torch.expression(tracer.size(new)) for old, new in symbols.items()}
    domain = found.domain.solved(solution)
    fixed = found.domain.fixed_sizes(solution)
    all_obstacles = [*found.obstacles, *fixed, *domain.broken_requirements()]
    solved = {new: solution[old] for old, new in symbols.items()}

    def later() -> list[Requirement]:
        all_asked = (each.substituted(solved) for each in asked if each is not None)
        known = domain.ranges.keys()
        return [each for each in all_asked if set() < each.condition.free_symbols <= known]

    among = tracer.size(tracer.new_symbol(2))
    return _Traces(
        paths, domain, among, all_obstacles, bool(fixed), _messages(found.raised, paths), later
    )


def _messages(raised: Sequence[str], paths: Sequence[PurePath]) -> list[str]:
    """Of all that may fail a call: what the model raises, and its assertions on tensors."""
    calls = (call for path in paths for call in effects.calls_in(path.module))
    asserted = (x.args[1:] for x in calls if _torch.operation_name(x.target) in ASSERTIONS)
    return list(dict.fromkeys([*raised, *(str(rest[0]) for rest in asserted if rest)]))


def _pack(
    source: Source,
    domain: Domain,
    outputs: Sequence[str],
    lowered: Lowered,
    options: Options,
    nesting: str = "",
) -> Program:
    ports: list[str] = []
    for name in (*source.interface.leaves, "steering", "random"):
        # An input that had the name of a stored tensor would be that tensor.
        while name in ports or name in lowered.tensors or name in source.stored.aliases:
            name += "_"
        ports.append(name)
    archive = _core.Archive(
        lowered.graph,
        symbols=[sizes.name for sizes in domain.ranges.values()] + list(lowered.measured),
        measured=range(len(domain.ranges), len(domain.ranges) + len(lowered.measured)),
        random=None if lowered.random is None else ports[lowered.random],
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
        quantize_attention=options.quantize_attention,
    )
    return Program(archive)


def _tolerance(paths: Sequence[PurePath], options: Options) -> float:
    graphs = (m.graph for p in paths for m in p.module.modules() if isinstance(m, fx.GraphModule))
    values = (nodes.traced(node) for graph in graphs for node in graph.nodes)
    dtypes = {value.dtype for value in values if isinstance(value, Tensor)}
    if dtypes & {torch.float16, torch.bfloat16} or "bfloat16" in options.enabled_precisions:
        return checking.TOLERANCE_OF_16_BITS
    return checking.TOLERANCE
