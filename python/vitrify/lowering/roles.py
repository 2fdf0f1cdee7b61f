"""Decides who computes each node of a captured graph."""

import enum
from dataclasses import dataclass, field
from typing import Any

from torch import fx
from torch.fx import Node

from vitrify import _torch
from vitrify.lowering import complex_numbers, control, devices, layouts, nodes
from vitrify.lowering.support import FASTER_IN_TORCH, Support

_BOOKKEEPING = frozenset(
    {
        "aten._assert_async.default",
        "aten._assert_async.msg",
        "aten._assert_scalar.default",
        "aten._linalg_check_errors.default",
        "aten._local_scalar_dense.default",
        "aten.copy_.default",
        "aten.sym_constrain_range.default",
        "aten.sym_constrain_range_for_size.default",
    }
)
"""These raise, hand a number to Python, or store an input's new value. They compute nothing."""

_STORAGE_READERS = ("aten.as_strided", "aten.set", "higher_order.auto_functionalized")
"""The beginnings of the names of operations that see past a tensor's elements."""


class Role(enum.Enum):
    INPUT = enum.auto()
    """An argument of the graph, or a constant."""
    SIZE = enum.auto()
    """A number that is computed from the symbols wherever it is needed."""
    VIEW = enum.auto()
    """Taken anew from its base wherever it is needed, so it aliases what it does in eager."""
    COMPILED = enum.auto()
    TORCH = enum.auto()


@dataclass
class Roles:
    """Every node's role, in the graph's order. An item has the role of its call."""

    of: dict[Node, Role] = field(default_factory=dict)
    reasons: dict[Node, str] = field(default_factory=dict)
    """Why each call that was refused runs in PyTorch."""

    def leave_to_torch(self, call: Node, reason: str) -> None:
        self.reasons[call] = reason
        pending = [call]
        while pending:
            node = pending.pop()
            self.of[node] = Role.TORCH
            pending += filter(nodes.is_item, node.users)

    def base(self, node: Node) -> Node:
        """The tensor that owns a node's memory."""
        while self.of[node] is Role.VIEW:
            node = nodes.first_operand(node)
        return node


def assign(graph: fx.Graph, support: Support) -> Roles:
    roles = Roles()
    for node in graph.nodes:
        if node.op in ("placeholder", "get_attr"):
            roles.of[node] = Role.INPUT
        elif node.op == "call_function" and not nodes.is_ignored(node):
            roles.of[node] = _role(node, roles, support)

    if any(
        _torch.operation_name(call.target).startswith(_STORAGE_READERS) for call in roles.reasons
    ):
        for node, role in roles.of.items():
            computed = role is Role.COMPILED and nodes.is_tensor(node)
            if computed and not layouts.fills_its_memory(nodes.traced(node)):
                roles.leave_to_torch(nodes.producer(node), "its memory is read through as_strided")
    return roles


def _role(node: Node, roles: Roles, support: Support) -> Role:
    operation: Any = node.target
    name = _torch.operation_name(operation)
    if name == "higher_order.with_effects":
        name = _torch.operation_name(node.args[1])
    if nodes.is_item(node):
        return roles.of[nodes.first_operand(node)]
    if nodes.is_size(node):
        # Tracing simplifies with what assertions promise, so theirs must come from real values.
        from_torch = any(roles.of[operand] is Role.TORCH for operand in node.all_input_nodes)
        return Role.TORCH if from_torch else Role.SIZE
    if name in _BOOKKEEPING or operation in complex_numbers.VIEWS or devices.is_transfer(node):
        return Role.TORCH

    reason = support.refusal(node)
    if reason is None and devices.of(node) is None:
        reason = "its tensors are on several devices"
    if reason is None and control.is_control(node):
        control.return_numbers_as_tensors(node)
        return Role.COMPILED
    if reason is None and _reads_at_an_unknown_offset(node, roles):
        reason = "it depends on where in its memory an input starts"
    if reason is None:
        tensors = [tensor for tensor, holders in nodes.results(node) if holders]
        if operation.is_view or name == "aten._unsafe_view.default":
            dtype = nodes.traced(nodes.first_operand(node)).dtype
            if all(tensor.dtype == dtype for tensor in tensors):
                return Role.VIEW
            reason = "it reads memory as another dtype"
        elif any(map(layouts.may_overlap, tensors)):
            reason = "the elements of its result overlap"
        elif support.is_slow_on_gpu(node):
            reason = FASTER_IN_TORCH
        else:
            return Role.COMPILED
    roles.reasons[node] = reason
    return Role.TORCH


def _reads_at_an_unknown_offset(call: Node, roles: Roles) -> bool:
    """Dynamo checks an input's strides on each call, and not its offset."""
    operation: Any = call.target
    return (
        _torch.operation_name(operation).startswith("aten.as_strided")
        and _torch.all_arguments(operation, call.args, call.kwargs)[-1] is not None
        and roles.of[roles.base(nodes.first_operand(call))] is not Role.COMPILED
    )
