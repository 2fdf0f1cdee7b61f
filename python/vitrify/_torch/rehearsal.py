"""Follows the layouts in Dynamo's graph, at other sizes than it was traced for."""

import functools
import itertools
import re
from collections.abc import Callable, Hashable, Mapping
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
from vitrify._torch import aliases

_CHANGING_MODES = (
    torch._C._set_grad_enabled,
    autocast_mode._enter_autocast,
    autocast_mode._exit_autocast,
)
_HARMLESS = re.compile("assert|_check|constrain_range|_log_api_usage_once")


class _Layout(NamedTuple):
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


@dataclass(slots=True)
class _Tensor:
    layout: _Layout
    memory: int = field(repr=False)


class _Outcome(NamedTuple):
    """Of all the calls that are alike. Memory is numbered from the operands' on."""

    result: Any
    written: list[int]


class _Step(NamedTuple):
    node: fx.Node
    form: Hashable
    """Its target and its constants."""
    operands: list[fx.Node]
    traced: Any
    is_outer: bool
    """Whether the frame gives or gets it."""


class Rehearsal:
    def __init__(self, graph: fx.Graph) -> None:
        self._steps = [_step(node) for node in graph.nodes if node.op != "output"]
        self._inputs = graph.find_nodes(op="placeholder")
        self._outcomes: dict[Hashable, _Outcome] = {}
        self._mode = FakeTensorMode()

    def run(self, sizes: Mapping[sympy.Expr, sympy.Expr]) -> tuple[int, ...]:
        """Raises unless all is as traced. Numbers the memory that is written, given or returned."""
        with self._mode, enable_python_dispatcher(), torch.inference_mode(False), torch.no_grad():
            return self._run(functools.cache(lambda expression: expression.xreplace(sizes)))

    def _run(self, evaluate: Callable[[sympy.Expr], sympy.Expr]) -> tuple[int, ...]:
        def concrete(value: Any) -> Any:
            if isinstance(value, Tensor):
                shape, strides = (tuple(map(concrete, x)) for x in (value.shape, value.stride()))
                return _Layout(shape, strides, value.dtype, value.device)
            if isinstance(value, _torch.Symbolic):
                return value.node.pytype(evaluate(_torch.expression(value)))
            return value

        values: dict[fx.Node, Any] = {}
        memories, written, checked = itertools.count(), set[int](), set[Hashable]()
        inner: list[_Tensor] = []
        outer: list[_Tensor] = []
        for node, form, operands, traced, is_outer in self._steps:
            if isinstance(traced, _torch.Symbolic) or node.target in _CHANGING_MODES:
                values[node] = concrete(traced)
                continue
            if node.op == "placeholder":
                values[node] = _Tensor(concrete(traced), next(memories))
                outer.append(values[node])
                continue
            given = [values[operand] for operand in operands]
            key = form, *(x.layout if type(x) is _Tensor else repr(x) for x in given)
            if (outcome := self._outcomes.get(key)) is None:
                arguments = fx.map_arg((node.args, node.kwargs), values.get)
                outcome = self._outcomes[key] = _find_outcome(node, arguments)
            if (key, id(traced), is_outer) not in checked:  # Copies of a block share examples.
                checked.add((key, id(traced), is_outer))
                _compare(outcome.result, _pytree.tree_map(concrete, traced), is_outer)
            places = dict(enumerate(x.memory for value in given for x in _tensors_in(value)))
            written.update(places[position] for position in outcome.written)
            values[node] = _placed(outcome.result, places, memories.__next__)
            (outer if is_outer else inner).extend(_tensors_in(values[node]))
        examples = [node.meta.get("example_value") for node in self._inputs]
        changed = [
            position
            for position, node in enumerate(self._inputs)
            if any(x.memory in written for x in _tensors_in(values[node]))
        ]
        if aliases.sharing_with(examples, changed):
            raise ValueError("AOTAutograd would merge its inputs, and fix the sizes of their base")
        numbers: dict[int, int] = {}
        return tuple(
            numbers.setdefault(x.memory, len(numbers))
            if i < len(outer) or x.memory in written
            else -1
            for i, x in enumerate(outer + inner)
        )


def _step(node: fx.Node) -> _Step:
    operands: list[fx.Node] = []

    def blank(operand: fx.Node) -> Any:
        operands.append(operand)
        return fx.Node

    constants = repr(fx.map_arg((node.args, node.kwargs), blank))
    is_outer = any(user.op == "output" for user in node.users)
    return _Step(node, (node.target, constants), operands, node.meta.get("example_value"), is_outer)


def _tensors_in(value: Any) -> list[_Tensor]:
    if type(value) is _Tensor:
        return [value]
    return [leaf for leaf in _pytree.tree_leaves(value) if type(leaf) is _Tensor]


def _placed(result: Any, places: dict[int, int], allocate: Callable[[], int]) -> Any:
    if type(result) is _Tensor:
        return _Tensor(result.layout, places.setdefault(result.memory, allocate()))
    return _pytree.tree_map_only(_Tensor, lambda x: _placed(x, places, allocate), result)


def _compare(result: Any, traced: Any, has_strides: bool) -> None:
    expected = _pytree.tree_leaves(traced, is_leaf=lambda x: type(x) is _Layout)
    for actual, leaf in zip(_pytree.tree_leaves(result), expected, strict=True):
        if type(leaf) is _Layout:
            actual, leaf = actual.layout.axes(has_strides), leaf.axes(has_strides)
        if actual != leaf:
            raise ValueError(f"{actual} is not {leaf}")


def _is_pure_operation(target: Any) -> bool:
    """A library's own has a schema, and a fake kernel that says all about its results."""
    if isinstance(target, torch._ops.OpOverloadPacket):
        return all(_is_pure_operation(getattr(target, name)) for name in target.overloads())
    return _torch.is_operation(target) and not _torch.mutates(target)


def _find_outcome(node: fx.Node, arguments: Any) -> _Outcome:
    function = getattr(Tensor, str(node.target)) if node.op == "call_method" else node.target
    is_known = _torch.is_pytorchs(function) or _is_pure_operation(function)
    if not is_known or "as_strided" in _torch.operation_name(function):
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
    gives_nothing = node.meta.get("example_value") is None
    if gives_nothing and not operands and not _HARMLESS.search(_torch.operation_name(function)):
        raise ValueError(f"{node} may change the thread's state, as entering `vmap` does")
    result = function(*made[0], **made[1])  # type: ignore[operator]
    if any(_Layout.of(x) != layout for layout, x in operands):
        raise ValueError(f"{node} reshapes its operand")

    def describe(x: Tensor) -> _Tensor:
        return _Tensor(
            _Layout.of(x), memories.setdefault(x.untyped_storage()._cdata, len(memories))
        )

    written = [position for position, (_, x) in enumerate(operands) if x._version]
    return _Outcome(_pytree.tree_map_only(Tensor, describe, result), written)
