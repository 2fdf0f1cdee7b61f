"""Stands around each of Dynamo's compiles for Vitrify: finds it cached, or shapes the trace."""

import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from vitrify import collector, releases
from vitrify._torch import dynamism, frame_compiles, padding_masks, scope
from vitrify._torch.blocks import reuse
from vitrify._torch.guards import checking
from vitrify._torch.guards.fingerprints import Unrecognisable
from vitrify._torch.scope import Frame
from vitrify.errors import OptionError
from vitrify.frontend.dynamo import caller, frame_cache, graph_cache, storing, varying_sizes
from vitrify.frontend.dynamo.storing import NotPortable
from vitrify.options import Options, parse


@dataclass
class _History:
    """Of one function, for one model."""

    calls: varying_sizes.History = field(default_factory=varying_sizes.History)
    memory: dynamism.Memory = field(default_factory=dynamism.Memory)


_histories: weakref.WeakKeyDictionary[object, dict[types.CodeType, _History]] = (
    weakref.WeakKeyDictionary()
)
_with_batches: weakref.WeakSet[object] = weakref.WeakSet()
"""The calls of `vitrify.compile` of which some part has been traced for a batch above 1."""


@functools.cache
def install() -> None:
    if releases.is_known(torch.__version__):
        scope.around_frames.append(_compile_frame)


def _options_of(frame: Frame) -> Options:
    return parse(frame.keywords.get("options"), frame.keywords.get("mode"))


def _compile_for_torch(frame: Frame, trace: Callable[[], Any]) -> Any:
    """Under `torch.compile`, Dynamo chooses the sizes that vary, and traces in each process."""
    try:
        options = _options_of(frame)
    except OptionError:  # The backend will raise it.
        return trace()
    if not storing.is_ordinary_trace():
        return trace()
    with frame_compiles.taking_over_guards(frame), _reusing_blocks(frame, options):
        return trace()


def _compile_frame(frame: Frame, trace: Callable[[], Any]) -> Any:
    checking.raise_interruption()
    trace = collector.sparing_older_objects()(trace)
    entry_point = caller.thread.entry_point
    if entry_point is None or entry_point.compiler is None:
        return _compile_for_torch(frame, trace)
    options = _options_of(frame)
    arguments = list(varying_sizes.arguments_in(frame.locals))
    history = _histories.setdefault(frame.model, {}).setdefault(frame.code, _History())
    history.calls.add(arguments)
    if varying_sizes.batch_of(arguments) > 1:
        _with_batches.add(entry_point.compiler)
    guess = None
    if dynamism.is_automatic():
        is_lone = entry_point.compiler not in _with_batches
        guess = varying_sizes.guess(frame.locals, history.calls, is_lone)

    variation = history.calls.has_varied, guess and guess.steady
    key = frame_cache.key_of(frame, arguments, options, variation)
    if (
        key
        and frame.has_room()
        and (loaded := frame_cache.find(key, frame, options, history.memory.sightings)) is not None
    ):
        return loaded
    has_mask = guess and frame.code is padding_masks.call.__code__
    with (
        dynamism.following(guess, history.memory) as sightings,
        padding_masks.standing_in() if has_mask else contextlib.nullcontext(),
    ):
        if not storing.is_ordinary_trace():
            return trace()
        graphs: dict[int, frame_cache.Graph] = {}
        token = graph_cache.listener.set(
            lambda graph, *rest: graphs.update(
                {id(graph): frame_cache.Graph(graph.reporter.record.location, *rest)}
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
            frame_cache.keep(key, frame, traced[-1], graphs, sightings)
        except (NotPortable, Unrecognisable) as reason:
            frame.note(f"{frame.code.co_name} is not kept on disk, because {reason}")
    return result


@contextlib.contextmanager
def _reusing_blocks(frame: Frame, options: Options) -> Iterator[None]:
    """A copy has the names of its pattern's layers, which a function's quantization would go by."""
    entry_point = caller.thread.entry_point
    has_owner = entry_point is not None and entry_point.owner is not None
    needs_names = (options.quantization or options.sparsify) and not has_owner
    if needs_names or not releases.is_newest(torch.__version__):
        yield
        return
    with reuse.reusing_blocks(frame.model) as copies:
        yield
    frame.note(f"{len(copies)} blocks of {frame.code.co_name} are copies, with {sum(copies)} nodes")
