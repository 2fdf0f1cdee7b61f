"""Which tensors count as weights, and how long what was prepared from them lives."""

import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx import Node
from torch.optim.optimizer import register_optimizer_step_post_hook

from vitrify import _core, internals, locks
from vitrify.compiling import nodes
from vitrify.internals import aot, dynamo, storage

_watched: dict[int, tuple[int, int]] = {}
"""The address and size of each storage from which something was prepared, by its `id`."""

_generations: dict[int, int] = {}
"""For each of those on a GPU, a number that no other contents of any storage have had."""
_numbers = itertools.count(1)


def exclude_untracked_state(module: fx.GraphModule, inputs: Sequence[Any]) -> None:
    """Keeps what may be a cache, whose changes would go unseen, from counting as a weight.

    Tensors made under `inference_mode` do not count their writes. Parameters stay weights, and so
    do vectors of floats, such as a batch norm's statistics: they change as a whole, which their
    fingerprint shows.
    """
    for node, tensor in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=False):
        if not isinstance(tensor, Tensor) or isinstance(tensor, nn.Parameter):
            continue
        if tensor.is_inference() and (tensor.dim() > 1 or not tensor.is_floating_point()):
            dynamo.unmark_static(node)


def find(capture: aot.Capture) -> set[Node]:
    """The graph's constants, and the attributes of modules that it does not write to."""
    graph = capture.module.graph
    placeholders = graph.find_nodes(op="placeholder")
    static = {node for i, node in enumerate(placeholders) if i in capture.static_inputs}
    written = {nodes.first_operand(node) for node in graph.nodes if internals.mutates(node.target)}
    return (static | set(graph.find_nodes(op="get_attr"))) - written


def watch(tensor: Tensor) -> None:
    """Frees what was prepared from a tensor when its memory goes."""
    memory = tensor.untyped_storage()
    key, span = id(memory), (storage.start_of_storage(tensor), memory.nbytes())
    if key not in _watched:
        weakref.finalize(memory, _release, key).atexit = False
    elif _watched[key] != span:
        _core.forget_weights(*_watched[key])
    _watched[key] = span


def generation(tensor: Tensor) -> int:
    """A number that changes whenever PyTorch may have written to a tensor's storage."""
    key = id(tensor.untyped_storage())
    with locks.weights:
        if key not in _generations or not storage.is_unwritten(tensor):
            watch(tensor)
            _generations[key] = next(_numbers)
            # Other calls must hear of this before the flag stops telling them.
            _core.note_write()
            if tensor.untyped_storage().resizable():  # Or else another owner may write to it.
                storage.mark_unwritten(tensor)
        return _generations[key]


def _release(key: int) -> None:
    _generations.pop(key, None)
    if (span := _watched.pop(key, None)) is not None:
        _core.forget_weights(*span)


def refresh(model: object) -> None:
    if not isinstance(model, nn.Module | Tensor):
        raise TypeError(f"refresh takes a module or a tensor, not {type(model).__name__}")
    for tensor in _tensors_in(model, set()):
        forget(tensor)


def forget(tensor: Tensor) -> None:
    """Drops whatever was prepared from a tensor's storage."""
    if tensor.layout == torch.strided and (span := _watched.get(id(tensor.untyped_storage()))):
        _core.forget_weights(*span)


def follow_optimisers() -> None:
    """A fused step counts no write, and with sparse gradients it may miss every sample."""

    def after_step(optimiser: torch.optim.Optimizer, *_: object) -> None:
        if _watched:
            for tensor in _tensors_in([group["params"] for group in optimiser.param_groups], set()):
                forget(tensor)

    register_optimizer_step_post_hook(after_step)


def _tensors_in(value: object, seen: set[int]) -> Iterator[Tensor]:
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, Tensor):
        yield from internals.inner_tensors(value)
    elif isinstance(value, nn.Module):
        yield from _tensors_in(vars(value), seen)
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item, seen)
