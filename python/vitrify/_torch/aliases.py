"""Mends what AOTAutograd gets wrong about tensors that share memory."""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import (
    AttrSource,
    CallFunctionNoArgsSource,
    TensorProperty,
    TensorPropertySource,
)
from torch._functorch import config
from torch._guards import Source

from vitrify import _torch


def with_true_strides(
    compiled: Callable[..., Any], module: fx.GraphModule, written: Collection[int]
) -> Callable[..., Any]:
    """Mends the results that are views of a written input, from the examples in Dynamo's graph.

    Unless it can replay a view, AOTAutograd gives it the strides that it has within the input's new
    value. That value is dense, whatever the input is, so the view would show other elements.
    """
    placeholders = list(module.graph.find_nodes(op="placeholder"))
    given = list(map(_example, placeholders))
    symbols = {
        str(_torch.expression(x)): position
        for position, x in enumerate(given)
        if isinstance(x, torch.SymInt) and _torch.expression(x).is_Symbol
    }
    bases = {placeholders[position]: position for position in written}
    repairs = []
    results: Any = module.graph.output_node().args[0]
    for number, node in enumerate(results if symbols or _share_memory(given) else ()):
        view = _example(node)
        if not _is_plain(view) or any(view is x for x in given):
            continue
        if (base := bases.get(_origin(node))) is not None:
            layout = [*map(_torch.expression, (_start(view) - _start(given[base]), *view.stride()))]
            if all(str(symbol) in symbols for expr in layout for symbol in expr.free_symbols):
                source = f"[{', '.join(map(_torch.python_source, layout))}]"
                repairs.append((number, base, compile(source, "<vitrify>", "eval")))
    if not repairs:
        return compiled

    def call(*arguments: Any) -> Sequence[Any]:
        results = list(compiled(*arguments))
        sizes = {name: arguments[position] for name, position in symbols.items()}
        for number, base, layout in repairs:
            distance, *strides = eval(layout, {"math": math, "torch": torch}, sizes)
            view = results[number]
            offset = (_start(arguments[base]) + distance) // view.element_size()
            results[number] = view.as_strided(view.shape, strides, offset)
        return results

    return call


def replaying_only_safe_views(module: fx.GraphModule) -> contextlib.AbstractContextManager[Any]:
    """Inputs that overlap are merged into one, on which the views of each would be replayed."""
    given = list(map(_example, module.graph.find_nodes(op="placeholder")))
    if not _share_memory(given):
        return contextlib.nullcontext()
    patch: contextlib.AbstractContextManager[Any] = config.patch(
        view_replay_for_aliased_outputs=False
    )
    return patch


def guard_bases(module: fx.GraphModule, written: Collection[int]) -> None:
    """Inputs that overlap are replaced by their base, whose fixed sizes Dynamo does not guard."""
    placeholders = module.graph.find_nodes(op="placeholder")
    for position in sharing_with(list(map(_example, placeholders)), written):
        node = placeholders[position]
        if source := getattr(node.meta.get("grapharg"), "source", None):
            for part, size in _sizes_of_base(source, _example(node)):
                if not isinstance(size, torch.SymInt) or _torch.expression(size).is_Integer:
                    install_guard(part.make_guard(GuardBuilder.EQUALS_MATCH))


def sharing_with(inputs: Sequence[Any], written: Collection[int]) -> list[int]:
    """The positions of the inputs that lie in one storage with another, if either is written."""
    memories = list(map(_memory, inputs)) if written else []
    shared = {memories[i] for i in written if memories[i] and memories.count(memories[i]) > 1}
    return [position for position, memory in enumerate(memories) if memory in shared]


def _sizes_of_base(source: Source, example: Tensor) -> Iterator[tuple[Source, Any]]:
    """The whole storage serves where PyTorch keeps no base, as under `inference_mode`."""

    def call(owner: Source, method: str) -> Source:
        return CallFunctionNoArgsSource(AttrSource(owner, method))

    if (base := example._base) is None:
        yield call(call(source, "untyped_storage"), "nbytes"), example.untyped_storage().nbytes()
        return
    owner = AttrSource(source, "_base")
    yield call(owner, "dim"), base.dim()
    for axis in range(base.dim()):
        yield TensorPropertySource(owner, TensorProperty.SIZE, axis), base.size(axis)
        yield TensorPropertySource(owner, TensorProperty.STRIDE, axis), base.stride(axis)


def seem_to_overlap(one: Tensor, other: Tensor) -> bool:
    """Whether capture would have a write to one show in the other. It overlooks some matrices."""
    return bool(torch._C._dynamo.guards.compute_overlapping_tensors([one, other], symbolic=False))


def _share_memory(values: Sequence[Any]) -> bool:
    memories = [_memory(x) for x in values if _is_plain(x)]
    return len(set(memories)) < len(memories)


def _memory(value: Any) -> int | None:
    """That of a tensor, or of the views into which one was split."""
    first = value[0] if isinstance(value, tuple | list) and value else value
    return first.untyped_storage()._cdata if _is_plain(first) else None


def _origin(node: fx.Node) -> fx.Node:
    """The node from which a chain of views starts."""
    memory = _memory(_example(node))
    while earlier := [x for x in node.all_input_nodes if _memory(_example(x)) == memory]:
        node = earlier[0]
    return node


def _example(node: object) -> Any:
    return getattr(node, "meta", {}).get("example_value")


def _is_plain(value: object) -> bool:
    return isinstance(value, Tensor) and _torch.is_plain(value)


def _start(tensor: Tensor) -> Any:
    """In bytes."""
    return tensor.storage_offset() * tensor.element_size()
