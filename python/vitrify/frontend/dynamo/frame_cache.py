"""Keeps on disk what Dynamo made of each frame under `vitrify.compile`, so that another process
traces nothing: its code, its graph, and guards that also cover the code which was traced.
"""

import contextlib
import enum
import functools
import hashlib
import inspect
import time
import types
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from vitrify import _core, _torch, records, releases
from vitrify._torch import dynamism, dynamo, frame_compiles, scope
from vitrify._torch.blocks import reuse
from vitrify._torch.frame_compiles import Resume, Traced
from vitrify._torch.graph_sources import GraphSource
from vitrify._torch.guards import checking
from vitrify._torch.guards.checking import Guards
from vitrify._torch.guards.fingerprints import Fingerprints, Unrecognisable
from vitrify._torch.guards.program import is_constant
from vitrify._torch.scope import Frame
from vitrify._torch.weight_paths import Paths, WithWeights
from vitrify.errors import CompilationError
from vitrify.execution.reporting import Reporter
from vitrify.frontend.dynamo import caller, graph_cache, storing, varying_sizes
from vitrify.frontend.dynamo.graph_cache import StoredGraph
from vitrify.frontend.dynamo.storing import NotPortable
from vitrify.options import Options, parse

MOST_VARIANTS = 24
"""Of one frame, for one class of model. Each that does not suit costs some milliseconds to try."""


@dataclass(frozen=True)
class _Graph:
    location: str
    source: GraphSource
    stored: StoredGraph
    paths: Paths | None = None


@dataclass(frozen=True)
class _Entry:
    code: types.CodeType
    installed: Mapping[str, object]
    imports: Mapping[str, str]
    graphs: Mapping[str, _Graph]
    sightings: Sequence[dynamism.Sighting]
    has_break: bool


@dataclass
class _History:
    """Of one function, for one model."""

    shapes: set[tuple[Any, ...]] = field(default_factory=set)
    sightings: list[dynamism.Sighting] = field(default_factory=list)
    """Those of the frames that were loaded, which Dynamo has missed."""


_histories: weakref.WeakKeyDictionary[object, dict[types.CodeType, _History]] = (
    weakref.WeakKeyDictionary()
)


@functools.cache
def install() -> None:
    if releases.is_known(torch.__version__):
        scope.around_frames.append(_compile_frame)


def _compile_frame(frame: Frame, trace: Callable[[], Any]) -> Any:
    checking.raise_interruption()
    if caller.thread.entry_point is None:  # Under `torch.compile`, only the guards are Vitrify's.
        if not storing.is_ordinary_trace():
            return trace()
        with frame_compiles.taking_over_guards(frame):
            return trace()
    options = parse(frame.keywords.get("options"), frame.keywords.get("mode"))
    arguments = list(varying_sizes.arguments_in(frame.locals))
    history = _histories.setdefault(frame.model, {}).setdefault(frame.code, _History())
    history.shapes.add(tuple(x.shape for x in arguments if type(x) is Tensor and not x.is_nested))
    has_varied = len(history.shapes) > 1
    policy = varying_sizes.policy_for(arguments, has_varied) if dynamism.is_automatic() else None

    key = _key(frame, arguments, options, has_varied)
    if key and frame.has_room() and (loaded := _find(key, frame, options, history)) is not None:
        return loaded
    with dynamism.following(policy, history.sightings) as sightings:
        if not storing.is_ordinary_trace():
            return trace()
        graphs: dict[int, _Graph] = {}
        token = graph_cache.listener.set(
            lambda graph, *rest: graphs.update(
                {id(graph): _Graph(graph.reporter.record.location, *rest)}
            )
        )
        try:
            with (
                frame_compiles.taking_over_guards(frame) as traced,
                _reusing_blocks(frame, options),
            ):
                result = trace()
        finally:
            graph_cache.listener.reset(token)
    if key and traced:
        try:
            _keep(key, frame, traced[-1], graphs, sightings)
        except (NotPortable, Unrecognisable) as reason:
            frame.note(f"{frame.code.co_name} is not kept on disk, because {reason}")
    return result


@contextlib.contextmanager
def _reusing_blocks(frame: Frame, options: Options) -> Iterator[None]:
    """A copy has the names of its pattern's layers, which a function's quantization would go by."""
    entry_point = caller.thread.entry_point
    needs_names = (
        (options.quantization or options.sparsify) and entry_point and entry_point.owner is None
    )
    if needs_names or not releases.is_newest(torch.__version__):
        yield
        return
    with reuse.reusing_blocks(frame.model) as copies:
        yield
    frame.note(f"{len(copies)} blocks of {frame.code.co_name} are copies, with {sum(copies)} nodes")


def _key(frame: Frame, arguments: Sequence[Any], options: Options, has_varied: bool) -> str | None:
    """The classes only keep apart the models that share a decorator. `has_varied` keeps a process
    whose sizes are fixed from another's slower code for sizes that vary."""
    if not storing.is_on(options):
        return None
    classes = [type(x).__qualname__ for x in arguments if isinstance(x, nn.Module)]
    marks = [dynamism.marks_of(x) for x in arguments if isinstance(x, Tensor)]
    try:
        code = Fingerprints().of(frame.code)
    except Unrecognisable:
        return None
    return storing.key(
        options,
        "frame",
        code,
        frame.globals.get("__name__"),
        frame.is_whole,
        has_varied,
        classes,
        list(filter(None, marks)),
    )


def _variants(key: str) -> list[str]:
    """The keys of their entries, the newest first."""
    return (_core.recall(key) or b"").decode().split()


def _find(key: str, frame: Frame, options: Options, history: _History) -> Any:
    start = time.perf_counter()
    for variant in _variants(key):
        if (data := _core.recall(variant)) is None:
            continue
        portable, rest = storing.loads(data)
        guards = Guards.recognise(portable, frame_compiles.scope_of(frame), frame.locals)
        if guards is None:
            continue
        token = dynamo.loading_for.set(frame.model)
        try:
            entry: _Entry = storing.loads(rest)
            if not all(graph.source.means_the_same() for graph in entry.graphs.values()):
                continue
            graphs = {
                name: x.stored.load(x.source, Reporter(x.location, options))
                for name, x in entry.graphs.items()
            }
        except (ImportError, AttributeError, _core.Error, _core.DeviceError, CompilationError):
            continue  # Tracing reports what is wrong, if anything is.
        finally:
            dynamo.loading_for.reset(token)
        for graph in graphs.values():
            record = graph.reporter.record
            record.cached, record.seconds = "tracing", time.perf_counter() - start
            records.keep(record)
            graph.reporter.warn_of_fallbacks()
        history.sightings += entry.sightings
        functions = {
            name: WithWeights(graphs[name], x.paths) if x.paths else graphs[name]
            for name, x in entry.graphs.items()
        }
        return frame_compiles.adopt(
            frame, guards, entry.code, entry.installed, entry.imports, functions, entry.has_break
        )
    return None


def _keep(
    key: str,
    frame: Frame,
    traced: Traced,
    compiled: Mapping[int, _Graph],
    sightings: Sequence[dynamism.Sighting],
) -> None:
    installed: dict[str, object] = {}
    graphs = {}
    for name, value in traced.installed.items():
        result, paths = frame_compiles.backend_result(value)
        if (graph := compiled.get(id(result))) is not None:
            graphs[name] = replace(graph, paths=paths)
        elif (resume := Resume.of(value)) is not None:
            installed[name] = resume
            _require_portable_code(resume.code, traced.installed)
        else:
            _require_portable(value)
            installed[name] = value
    _require_portable_code(traced.code, {})
    entry = _Entry(
        traced.code, installed, dict(traced.imports), graphs, sightings, traced.has_break
    )
    data = storing.dumps(
        (traced.guards.export(traced.values, frame.code, traced.inlined), storing.dumps(entry))
    )
    variant = hashlib.sha256(key.encode() + data).hexdigest()
    _core.remember(variant, data)
    _core.remember(key, " ".join([variant, *_variants(key)][:MOST_VARIANTS]).encode())


def _require_portable_code(code: types.CodeType, renamed: Mapping[str, object]) -> None:
    if not renamed.keys().isdisjoint(code.co_names):
        raise NotPortable(f"{code.co_name} names something that Dynamo has made")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            _require_portable_code(constant, renamed)
        else:
            _require_portable(constant)


def _require_portable(value: Any) -> None:
    """Any other object would come back as a copy."""
    if type(value) in (tuple, list, frozenset):
        for item in value:
            _require_portable(item)
    elif not (
        is_constant(value)
        or isinstance(value, type | types.ModuleType | enum.Enum)
        or inspect.isfunction(value)
        or _torch.is_pytorchs(value)
    ):
        raise NotPortable(f"its code holds a {type(value).__name__}")
