"""Keeps on disk what Dynamo made of each frame under `vitrify.compile`, so that another process
traces nothing: its code, its graph, and guards that also cover the code which was traced.
"""

import enum
import hashlib
import inspect
import time
import types
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from vitrify import _core, _torch, collector, records
from vitrify._torch import dynamism, dynamo, frame_compiles
from vitrify._torch.frame_compiles import Resume, Traced
from vitrify._torch.graph_sources import GraphSource
from vitrify._torch.guards.checking import Guards
from vitrify._torch.guards.fingerprints import Fingerprints, Unrecognisable
from vitrify._torch.guards.program import is_constant
from vitrify._torch.scope import Frame
from vitrify._torch.weight_paths import Paths, WithWeights
from vitrify.errors import CompilationError
from vitrify.execution.reporting import Reporter
from vitrify.frontend.dynamo import storing
from vitrify.frontend.dynamo.graph_cache import StoredGraph
from vitrify.frontend.dynamo.storing import NotPortable
from vitrify.options import Options

MOST_VARIANTS = 24
"""Of one frame, for one class of model. Each that does not suit costs some milliseconds to try."""


@dataclass(frozen=True)
class Graph:
    location: str
    source: GraphSource
    stored: StoredGraph
    paths: Paths | None = None


@dataclass(frozen=True)
class _Entry:
    code: types.CodeType
    installed: Mapping[str, object]
    imports: Mapping[str, str]
    graphs: Mapping[str, Graph]
    sightings: Sequence[dynamism.Sighting]
    has_break: bool


def key_of(
    frame: Frame, arguments: Sequence[Any], options: Options, variation: object
) -> str | None:
    """The classes only keep apart the models that share a decorator. `variation` keeps a process
    whose sizes are fixed from another's slower code for sizes that vary."""
    # What is kept has all the guards, and loading it would pass a filter by.
    if not storing.is_on(options) or frame.filters_guards:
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
        variation,
        classes,
        list(filter(None, marks)),
    )


def _variants(key: str) -> list[str]:
    """The keys of their entries, the newest first."""
    return (_core.recall(key) or b"").decode().split()


@collector.paused()
def find(key: str, frame: Frame, options: Options, sightings: list[dynamism.Sighting]) -> Any:
    """What Dynamo's compile would give, or None. Adds what its trace saw to `sightings`."""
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
        sightings += entry.sightings
        functions = {
            name: WithWeights(graphs[name], x.paths) if x.paths else graphs[name]
            for name, x in entry.graphs.items()
        }
        return frame_compiles.adopt(
            frame, guards, entry.code, entry.installed, entry.imports, functions, entry.has_break
        )
    return None


def keep(
    key: str,
    frame: Frame,
    traced: Traced,
    compiled: Mapping[int, Graph],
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
