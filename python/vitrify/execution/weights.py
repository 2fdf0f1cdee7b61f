"""Which tensors count as weights."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx import Node

from vitrify import _torch
from vitrify._torch import aot, dynamo
from vitrify.execution import writes
from vitrify.lowering import nodes


def exclude_caches(module: fx.GraphModule, inputs: Sequence[Any]) -> None:
    """Keeps what may be a cache, and would be prepared in every call, from counting as a weight.

    That is what was made under `inference_mode`, but for parameters and vectors of floats, such as
    a batch norm's statistics.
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
    written = {nodes.first_operand(node) for node in graph.nodes if _torch.mutates(node.target)}
    return (static | set(graph.find_nodes(op="get_attr"))) - written


def refresh(model: object) -> None:
    if not isinstance(model, nn.Module | Tensor):
        raise TypeError(f"refresh takes a module or a tensor, not {type(model).__name__}")
    for tensor in _tensors_in(model, set()):
        if tensor.layout == torch.strided:
            writes.forget(tensor)


def _tensors_in(value: object, seen: set[int]) -> Iterator[Tensor]:
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, Tensor):
        yield from _torch.inner_tensors(value)
    elif isinstance(value, nn.Module):
        yield from _tensors_in(vars(value), seen)
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item, seen)
