"""Questions about the nodes of a traced graph."""

import operator
import re
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from vitrify import _torch

_aten = torch.ops.aten
_MEASURES = (
    _aten.sym_size.int,
    _aten.sym_stride.int,
    _aten.sym_numel.default,
    _aten.sym_storage_offset.default,
)

_IGNORED = (_aten._assert_tensor_metadata.default,)
"""Tracing has checked what these assert."""

_FRAME = re.compile(r'File "(.+)", line (\d+), in .*(?:\n +(?!File ")(.*))?')


def traced(node: Node) -> Any:
    """What a node gave when it was traced: fake tensors and symbolic numbers."""
    if node.op == "get_attr" and "val" not in node.meta:
        return attribute(node)
    return node.meta.get("val")


def traced_operand(operand: object) -> Any:
    """An operand is a node, or a constant that stands for itself."""
    return traced(operand) if isinstance(operand, Node) else operand


def attribute(node: Node) -> Any:
    """The constant or subgraph that a `get_attr` node names."""
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def is_tensor(node: Node) -> bool:
    return isinstance(traced(node), Tensor)


def is_item(node: Node) -> bool:
    """Whether a node picks one of the several results of another."""
    return node.target is operator.getitem


def is_ignored(node: Node) -> bool:
    return node.target in _IGNORED


def is_call(node: Node) -> bool:
    """Whether a node does work on tensors."""
    return node.op == "call_function" and not (is_item(node) or is_size(node) or is_ignored(node))


def number_dtype(traced: object) -> torch.dtype | None:
    """The dtype that holds a traced integer or bool."""
    if isinstance(traced, bool | torch.SymBool):
        return torch.bool
    return torch.int64 if isinstance(traced, int | torch.SymInt) else None


def is_size(node: Node) -> bool:
    """Whether a call measures a tensor or does arithmetic on numbers."""
    if node.op != "call_function" or is_item(node) or _torch.is_higher_order(node.target):
        return False
    if _torch.is_operation(node.target):
        return node.target in _MEASURES
    return isinstance(traced(node), int | float | _torch.Symbolic)


def first_operand(node: Node) -> Node:
    return node.all_input_nodes[0]


def producer(node: Node) -> Node:
    """The call that gave this result."""
    while is_item(node):
        node = first_operand(node)
    return node


def results(node: Node) -> list[tuple[Any, list[Node]]]:
    """Each traced result of a call, with lists flattened, and the nodes that stand for it."""

    def flatten(value: Any, holders: list[Node]) -> list[tuple[Any, list[Node]]]:
        if not isinstance(value, list | tuple):
            return [(value, holders)]
        items: list[list[Node]] = [[] for _ in value]
        for user in (user for holder in holders for user in holder.users if is_item(user)):
            position = user.args[1]
            assert isinstance(position, int)
            items[position].append(user)
        return [pair for part in zip(value, items, strict=True) for pair in flatten(*part)]

    return flatten(traced(node), [node])


def symbols(value: Any) -> set[sympy.Symbol]:
    """The symbols on which a traced value's sizes and strides depend."""
    if isinstance(value, Tensor):
        if value.layout != torch.strided:
            return symbols(value.shape)
        return symbols([*value.shape, *value.stride(), value.storage_offset()])
    if isinstance(value, list | tuple):
        return {symbol for item in value if type(item) is not int for symbol in symbols(item)}
    if isinstance(value, _torch.Symbolic):
        return set(_torch.expression(value).free_symbols)
    return set()


def location(node: Node) -> str:
    """The innermost line outside PyTorch that led to a node."""
    return location_in(node.meta.get("stack_trace") or "")


def location_in(stack_trace: str) -> str:
    """The innermost line outside PyTorch of a formatted stack."""
    frames = _FRAME.findall(stack_trace)
    outside = [frame for frame in frames if not frame[0].startswith(_torch.TORCH_FOLDER)] or frames
    if not outside:
        return "an unknown line"
    file, line, code = outside[-1]
    return f"{file}:{line}: {code}" if code else f"{file}:{line}"
