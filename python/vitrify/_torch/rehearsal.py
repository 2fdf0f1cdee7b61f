"""Follows the layouts in Dynamo's graph, at other sizes than it was traced for."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensorMode
from torch.amp import autocast_mode
from torch.fx.node import map_aggregate
from torch.utils import _pytree

from vitrify import _torch

_CHANGING_MODES = (
    torch._C._set_grad_enabled,
    autocast_mode._enter_autocast,
    autocast_mode._exit_autocast,
)


@dataclass(frozen=True)
class _Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(x: Tensor) -> "_Layout":
        return _Layout(tuple(x.shape), x.stride(), x.dtype, x.device)

    def axes(self, has_strides: bool) -> list[tuple[int, int]]:
        pairs = zip(self.shape, self.strides, strict=True)
        return [(size, stride if has_strides and size > 1 else 0) for size, stride in pairs]


@dataclass(frozen=True)
class _Tensor:
    layout: _Layout
    memory: int = field(repr=False)


class _Outcome(NamedTuple):
    """Of all the calls that are alike. Memory is numbered from the operands' on."""

    result: Any
    written: list[int]


def rehearse(graph: fx.Graph, sizes: Mapping[sympy.Expr, sympy.Expr]) -> list[int]:
    """Raises unless all is as traced. Numbers the memory of what is written, given or returned."""
    with FakeTensorMode(), enable_python_dispatcher(), torch.inference_mode(False), torch.no_grad():
        return _Rehearsal(sizes).run(graph)


class _Rehearsal:
    def __init__(self, sizes: Mapping[sympy.Expr, sympy.Expr]) -> None:
        self._evaluate = functools.cache(lambda expression: expression.xreplace(sizes))
        self._outcomes: dict[tuple[Any, str], _Outcome] = {}
        self._memories = itertools.count()
        self._written: set[int] = set()

    def run(self, graph: fx.Graph) -> list[int]:
        values: dict[fx.Node, Any] = {}
        inner: list[_Tensor] = []
        outer: list[_Tensor] = []
        storages: defaultdict[int, set[int]] = defaultdict(set)
        for node in graph.nodes:
            traced: Any = node.meta.get("example_value")
            if node.op == "output" or node.target in _CHANGING_MODES:
                values[node] = None
                continue
            if isinstance(traced, _torch.Symbolic):
                values[node] = self._concrete(traced)
                continue
            if node.op == "placeholder":
                values[node] = _Tensor(self._concrete(traced), next(self._memories))
                storages[traced.untyped_storage()._cdata].add(values[node].memory)
            else:
                values[node] = self._call(node, fx.map_arg((node.args, node.kwargs), values.get))
            is_outer = node.op == "placeholder" or any(user.op == "output" for user in node.users)
            pairs = zip(*map(_pytree.tree_leaves, (values[node], traced)), strict=True)
            for actual, leaf in pairs:
                expected = self._concrete(leaf)
                if isinstance(expected, _Layout):
                    (outer if is_outer else inner).append(actual)
                    actual, expected = actual.layout.axes(is_outer), expected.axes(is_outer)
                if actual != expected:
                    raise ValueError(f"{node} gives {actual}")
        if any(len(shared) > 1 and self._written & shared for shared in storages.values()):
            raise ValueError("AOTAutograd would merge its inputs, and fix the sizes of their base")
        numbers: dict[int, int] = {}
        return [
            numbers.setdefault(x.memory, len(numbers))
            if i < len(outer) or x.memory in self._written
            else -1
            for i, x in enumerate(outer + inner)
        ]

    def _concrete(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            shape, strides = (tuple(map(self._concrete, x)) for x in (value.shape, value.stride()))
            return _Layout(shape, strides, value.dtype, value.device)
        if isinstance(value, _torch.Symbolic):
            return value.node.pytype(self._evaluate(_torch.expression(value)))
        return value

    def _call(self, node: fx.Node, arguments: Any) -> Any:
        key = node.target, repr(arguments)
        if key not in self._outcomes:
            self._outcomes[key] = _find_outcome(node, arguments)
        result, written = self._outcomes[key]
        leaves: list[Any] = []
        map_aggregate(arguments, leaves.append)
        memories = dict(enumerate(x.memory for x in leaves if type(x) is _Tensor))
        self._written.update(memories[position] for position in written)
        return _pytree.tree_map_only(
            _Tensor,
            lambda x: _Tensor(x.layout, memories.setdefault(x.memory, next(self._memories))),
            result,
        )


def _find_outcome(node: fx.Node, arguments: Any) -> _Outcome:
    function = getattr(Tensor, str(node.target)) if node.op == "call_method" else node.target
    if not _torch.is_pytorchs(function) or "as_strided" in _torch.operation_name(function):
        raise ValueError(f"{node} may do anything")
    operands: list[tuple[_Layout, Tensor]] = []

    def make(x: Any) -> Any:
        if type(x) is not _Tensor:
            return x
        like = x.layout
        fake = torch.empty_strided(like.shape, like.strides, dtype=like.dtype, device=like.device)
        operands.append((like, fake))
        return fake

    made: Any = map_aggregate(arguments, make)
    memories = {x.untyped_storage()._cdata: i for i, (_, x) in enumerate(operands)}
    result = function(*made[0], **made[1])  # type: ignore[operator]
    if any(_Layout.of(x) != layout for layout, x in operands):
        raise ValueError(f"{node} reshapes its operand")

    def describe(x: Tensor) -> _Tensor:
        return _Tensor(
            _Layout.of(x), memories.setdefault(x.untyped_storage()._cdata, len(memories))
        )

    written = [position for position, (_, x) in enumerate(operands) if x._version]
    return _Outcome(_pytree.tree_map_only(Tensor, describe, result), written)
