"""Which device computes each call of a graph."""

import weakref
from collections.abc import Iterator

import torch
from torch import Tensor, fx
from torch.fx import Node

from vitrify.lowering import nodes

CPU = torch.device("cpu")

_COPIES = (torch.ops.aten._to_copy.default, torch.ops.aten.copy.default)


_INDEXING = (
    torch.ops.aten.index.Tensor,
    torch.ops.aten.index_put.default,
    torch.ops.aten._unsafe_index.Tensor,
    torch.ops.aten._unsafe_index_put.default,
)
"""These take their indices from the CPU too."""


_known: weakref.WeakKeyDictionary[object, torch.device | None] = weakref.WeakKeyDictionary()
"""For the calls that capture found to be alike."""


def is_host_scalar(value: object) -> bool:
    """PyTorch lets these meet the tensors of any device."""
    return isinstance(value, Tensor) and value.is_cpu and value.dim() == 0


def _tensors(call: Node) -> Iterator[object]:
    yield from (tensor for tensor, holders in nodes.results(call) if holders)
    for operand in call.all_input_nodes:
        value = nodes.traced(operand)
        if isinstance(value, fx.GraphModule):
            yield from (each for node in value.graph.nodes for each in _tensors(node))
        else:
            yield value


def of(call: Node) -> torch.device | None:
    """None if its tensors are on several."""
    if (alike := call.meta.get("alike")) is None:
        return _find(call)
    if alike not in _known:
        _known[alike] = _find(call)
    return _known[alike]


def _find(call: Node) -> torch.device | None:
    found = {t.device for t in _tensors(call) if isinstance(t, Tensor) and not is_host_scalar(t)}
    results = (tensor for tensor, holders in nodes.results(call) if holders)
    if any(map(is_host_scalar, results)):
        found.add(CPU)
    return None if len(found) > 1 else found.pop() if found else CPU


def is_transfer(call: Node) -> bool:
    return call.target in _COPIES and of(call) is None


def move_indices(graph: fx.Graph) -> None:
    """Makes explicit the copy that PyTorch would make of each such index."""
    for call in (
        node for target in _INDEXING for node in graph.find_nodes(op="call_function", target=target)
    ):
        device, indices = nodes.traced(call).device, call.args[1]
        assert isinstance(indices, list | tuple)
        for index in {each for each in indices if isinstance(each, Node)}:
            traced = nodes.traced(index)
            if traced.device == device or is_host_scalar(traced):
                continue
            call.meta.pop("alike", None)  # What is known of those holds for it no longer.
            with graph.inserting_before(call):
                copy = graph.call_function(_COPIES[0], (index,), {"device": device})
            with traced.fake_mode:
                copy.meta = call.meta | {"val": _COPIES[0](traced, device=device)}
            call.replace_input_with(index, copy)
