"""Builds one of the core's graphs from traced ATen calls."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.fx import Node

from vitrify import _core, _torch
from vitrify._core import DType, Unsupported, Value
from vitrify.lowering import control, habits, nodes
from vitrify.lowering.sizes import Sizes
from vitrify.options import Options

TORCH_DTYPES = {dtype: getattr(torch, dtype.name) for dtype in DType}
_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}

_ARITHMETIC: dict[Any, tuple[Any, ...]] = {
    operator.add: ("add.Tensor", 1),
    operator.sub: ("sub.Tensor", 1),
    operator.mul: ("mul.Tensor",),
    operator.truediv: ("div.Tensor",),
    operator.floordiv: ("floor_divide.default",),
    operator.mod: ("remainder.Tensor",),
    operator.neg: ("neg.default",),
    operator.abs: ("abs.default",),
    operator.and_: ("bitwise_and.Tensor",),
    operator.or_: ("bitwise_or.Tensor",),
    operator.eq: ("eq.Tensor",),
    operator.ne: ("ne.Tensor",),
    operator.lt: ("lt.Tensor",),
    operator.le: ("le.Tensor",),
    operator.gt: ("gt.Tensor",),
    operator.ge: ("ge.Tensor",),
    torch.sym_float: ("alias.default",),
    torch.sym_not: ("logical_not.default",),
    torch.sym_max: ("maximum.default",),
    torch.sym_min: ("minimum.default",),
    torch.sym_ite: ("where.self",),
}
"""For Python's operations on numbers: ATen's, and its further arguments."""

ASSERTIONS = (
    "aten._assert_scalar.default",
    "aten._assert_async.default",
    "aten._assert_async.msg",
)


def core_dtype(dtype: torch.dtype) -> DType:
    if dtype not in _DTYPES:
        raise Unsupported(f"{dtype} is not supported")
    return _DTYPES[dtype]


def check_tensor(tensor: object) -> None:
    """Raises `Unsupported` unless the core can hold this value."""
    if not isinstance(tensor, Tensor):
        raise Unsupported("its result is not a tensor")
    if not _torch.is_plain(tensor):
        raise Unsupported("a tensor is sparse, nested, or negated or conjugated lazily")
    if tensor.device.type not in ("cpu", "cuda"):
        raise Unsupported(f"a tensor is on the {tensor.device.type} device")
    core_dtype(tensor.dtype)


@dataclass(frozen=True)
class Number:
    """A float or a bool that each call computes from its sizes, and passes as a tensor."""

    expr: sympy.Expr
    dtype: torch.dtype


class Builder:
    """Lowers calls one by one. A call with an entry in `expansions` is replaced by that graph.

    `admit` hears of each call within a branch or a loop, before it is lowered.
    """

    def __init__(
        self,
        options: Options,
        expansions: Mapping[Node, fx.Graph],
        admit: Callable[[Node], None] = lambda _: None,
        is_on_gpu: bool = False,
        graph: _core.Graph | None = None,
        hints: Mapping[sympy.Expr, int] | None = None,
    ) -> None:
        self.graph = graph or _core.Graph()
        self.sizes = Sizes(self.graph, hints)
        self.values: dict[Node, Value] = {}
        """Of tensors, and of the numbers that a branch or a loop computes as it runs."""
        self.further_inputs: dict[Number | Node, Value] = {}
        """What the lowering found that it needs: numbers, and the constants of subgraphs."""
        self._computed_symbols: set[sympy.Symbol] = set()
        self._truncate_double = options.truncate_double
        self._expansions = expansions
        self._admit = admit
        self._is_on_gpu = is_on_gpu

    def add_input(self, node: Node, is_weight: bool = False) -> None:
        self.values[node] = self.add_tensor(nodes.traced(node), is_weight)

    def add_tensor(self, tensor: Tensor, is_weight: bool) -> Value:
        check_tensor(tensor)
        stored = core_dtype(tensor.dtype), self.sizes.shape(tensor.shape)
        value = self.graph.add_input(stored, self.strides(tensor), is_weight)
        return self.graph.cast(value, self._working_dtype(tensor.dtype))

    def add_output(self, node: Node) -> None:
        tensor = nodes.traced(node)
        self.graph.add_output(self.stored(self.values[node], tensor), self.strides(tensor))

    def add_update(self, node: Node, position: int) -> None:
        self.graph.add_update(self.stored(self.values[node], nodes.traced(node)), position)

    def add_call(self, node: Node) -> None:
        """Gives values to the nodes that stand for a call's results. Its operands have theirs."""
        self.values.update(self.lower(node))

    def lower(self, node: Node) -> dict[Node, Value]:
        results = nodes.results(node)
        values: Sequence[Value | None]
        if node in self._expansions:
            values = self._expand(node)
        elif control.is_control(node):
            values = control.lower(self, node)
        else:
            values = self.graph.lower(
                _torch.operation_name(node.target),
                self._arguments(node),
                [self._tensor_type(tensor) if holders else None for tensor, holders in results],
            )
        return {
            holder: value
            for (_, holders), value in zip(results, values, strict=True)
            for holder in holders
            if value is not None
        }

    # Subgraphs

    def inline(
        self, graph: fx.Graph, operands: Sequence[Value | None], is_region: bool = True
    ) -> tuple[list[tuple[Value | None, Any]], list[Value]]:
        """Lowers a subgraph. Gives its results, each with what was traced, and what it asserts.

        An operand is None if it is a number that follows from the sizes.
        """
        for node in graph.nodes:
            if node not in self.further_inputs:
                self.values.pop(node, None)
        for placeholder, value in zip(graph.find_nodes(op="placeholder"), operands, strict=True):
            if value is not None:
                self.values[placeholder] = value
        assertions = [claim for node in graph.nodes for claim in self.add_node(node, is_region)]
        (output,) = graph.find_nodes(op="output")
        results = output.args[0] if isinstance(output.args[0], list | tuple) else output.args
        return [
            (None if x is None else self.value(x), nodes.traced_operand(x)) for x in results
        ], assertions

    def add_node(self, node: Node, is_region: bool) -> list[Value]:
        """Lowers any node of a graph in which nothing runs in Python. Gives what it asserts."""
        if _torch.operation_name(node.target) in ASSERTIONS:
            return [] if node.args[0] is True else [self._truth_of(node.args[0])]
        if node.op == "get_attr" and nodes.is_tensor(node) and node not in self.values:
            self.add_input(node, is_weight=not (self._is_on_gpu and nodes.traced(node).is_cpu))
            self.further_inputs[node] = self.values[node]
        elif node.target is _torch.READ_NUMBER or nodes.is_size(node):
            self._add_arithmetic(node)
        elif nodes.is_call(node):
            if is_region:
                self._admit(node)
            self.add_call(node)
        if node in self.values and not nodes.is_tensor(node):
            self._note_computed(node)
        return []

    def condition(self, branch: Node) -> Value:
        """What decides a `torch.cond`."""
        return self._truth_of(branch.args[0])

    def _truth_of(self, operand: object) -> Value:
        return self.truth(self.value(operand), nodes.traced_operand(operand))

    def _expand(self, call: Node) -> list[Value | None]:
        operands = list(map(self.value_if_computed, call.all_input_nodes))
        results, assertions = self.inline(self._expansions[call], operands, is_region=False)
        return [value and self.checked(value, traced, assertions) for value, traced in results]

    def _note_computed(self, number: Node) -> None:
        traced = nodes.traced(number)
        if isinstance(traced, _torch.Symbolic) and _torch.is_from_data(traced):
            self._computed_symbols |= nodes.symbols(traced) & {_torch.expression(traced)}

    def _add_arithmetic(self, node: Node) -> None:
        """Follows the graph's own steps: its expressions are simplified by what it asserts."""
        operands = [self.value_if_computed(operand) for operand in node.all_input_nodes]
        if node.target is _torch.READ_NUMBER:
            source = nodes.first_operand(node)
            scalar = self._scalar(self.values[source], nodes.traced(source))
            self.values[node] = self.graph.cast(scalar, self.type_of(nodes.traced(node))[0])
        elif any(operands) and not _torch.is_operation(node.target):
            if node.target not in _ARITHMETIC:
                name = _torch.operation_name(node.target)
                raise Unsupported(f"{name} is not supported on a number that comes from data")
            name, *further = _ARITHMETIC[node.target]
            values = list(map(self.value, node.args))
            if isinstance(nodes.traced(node), torch.SymFloat):
                values = [self.graph.cast(value, DType.float64) for value in values]
            self.values[node] = self._apply(f"aten.{name}", [*values, *further], nodes.traced(node))

    def value_if_computed(self, operand: object) -> Value | None:
        return self.values.get(operand) if isinstance(operand, Node) else None

    def value(self, operand: object) -> Value:
        """The value of a tensor, or of a number as a tensor of rank 0."""
        if (computed := self.value_if_computed(operand)) is not None:
            return computed
        number = nodes.traced_operand(operand)
        self.type_of(number)
        self._require_known(number)
        if isinstance(number, torch.SymBool):
            return self._number(Number(_torch.expression(number), torch.bool))
        if isinstance(number, torch.SymFloat):
            return self._number(Number(_torch.expression(number), torch.float64))
        extent = self.sizes.extent(number) if isinstance(number, torch.SymInt) else number
        return self._apply("aten.scalar_tensor.default", [extent], number)

    def truth(self, value: Value, traced: object) -> Value:
        """Whether a number, or the one element of a tensor, is not zero."""
        return self.graph.cast(self._scalar(value, traced), DType.bool)

    def checked(self, value: Value, traced: object, assertions: Sequence[Value]) -> Value:
        """The same value, which raises as it is computed unless the assertions hold."""
        for holds in assertions:
            value = self._apply("vitrify.checked.default", [value, holds], traced)
        return value

    def _scalar(self, value: Value, traced: object) -> Value:
        (scalar,) = self.graph.lower("aten.view.default", [value], [(self.type_of(traced)[0], [])])
        assert scalar is not None
        return scalar

    def _apply(self, name: str, arguments: list[Any], traced: object) -> Value:
        (result,) = self.graph.lower(name, arguments, [self.type_of(traced)])
        assert result is not None
        return result

    # Types and arguments

    def type_of(self, traced: object) -> "_core.Type":
        if isinstance(traced, Tensor):
            return self._tensor_type(traced)
        if isinstance(traced, float | torch.SymFloat):
            return DType.float64, []
        if (dtype := nodes.number_dtype(traced)) is None:
            raise Unsupported(f"a branch or a loop cannot compute a {type(traced).__name__}")
        return core_dtype(dtype), []

    def _tensor_type(self, tensor: Tensor) -> "_core.Type":
        check_tensor(tensor)
        self._require_known(tuple(tensor.shape))
        return self._working_dtype(tensor.dtype), self.sizes.shape(tensor.shape)

    def _require_known(self, sizes: object) -> None:
        if self._computed_symbols and self._computed_symbols & nodes.symbols(sizes):
            raise Unsupported("a size depends on a number that a branch or a loop computes")

    def _working_dtype(self, dtype: torch.dtype) -> DType:
        return core_dtype(
            torch.float32 if self._truncate_double and dtype == torch.float64 else dtype
        )

    def stored(self, value: Value, traced: Tensor) -> Value:
        """In the dtype that was traced, whatever the dtype in which it was computed."""
        return self.graph.cast(value, core_dtype(traced.dtype))

    def strides(self, tensor: Tensor) -> "_core.Shape":
        """Those of an input or an output."""
        return self.sizes.shape(tensor.stride())

    def _number(self, number: Number) -> Value:
        if number not in self.further_inputs:
            stored: _core.Type = core_dtype(number.dtype), []
            self.further_inputs[number] = self.graph.add_input(stored, [], False)
        return self.further_inputs[number]

    def _float(self, expr: sympy.Expr, call: Node) -> Value | float:
        if not expr.free_symbols:
            return float(expr)
        return self._promoted(self._number(Number(expr, torch.float64)), call)

    def _promoted(self, number: Value, call: Node) -> Value:
        """A tensor that promotes as the Python float would in this call."""
        values = [*map(nodes.traced, call.all_input_nodes), *(t for t, _ in nodes.results(call))]
        tensors = [value for value in values if isinstance(value, Tensor)]
        if any(t.dim() == 0 and t.dtype in (torch.float16, torch.bfloat16) for t in tensors):
            raise Unsupported("a float that changes from call to call meets a 16-bit scalar")
        is_double = any(tensor.dtype == torch.float64 for tensor in tensors)
        dtype = self._working_dtype(torch.float64 if is_double else torch.float32)
        return self.graph.cast(number, dtype)

    def _arguments(self, call: Node) -> "list[_core.Argument]":
        operation: Any = call.target
        name = _torch.operation_name(operation)
        given = _torch.all_arguments(operation, call.args, call.kwargs)
        traced = list(map(nodes.traced_operand, given))
        arguments = [self._argument(argument, call) for argument in given]
        if (dtype := habits.dtype_of_comparison(name, traced)) is not None:
            arguments[0] = self.graph.cast(self.value(given[0]), self._working_dtype(dtype))
            if isinstance(traced[1], torch.SymFloat):
                arguments[1] = self.graph.cast(self.value(given[1]), self._working_dtype(dtype))
        return [*arguments, *habits.further_arguments(name, traced)]

    def _argument(self, argument: object, call: Node) -> "_core.Argument":
        if isinstance(argument, _torch.Symbolic):
            self._require_known(argument)
        match argument:
            case Node() if argument in self.values:
                is_float = isinstance(nodes.traced(argument), torch.SymFloat)
                value = self.values[argument]
                return self._promoted(value, call) if is_float else value
            case Node():
                return self._argument(nodes.traced(argument), call)
            case None | bool() | int() | float() | str():
                return argument
            case list() | tuple():
                return [self._argument(item, call) for item in argument]
            case torch.SymInt():
                return self.sizes.extent(argument)
            case torch.SymFloat():
                return self._float(_torch.expression(argument), call)
            case torch.SymBool() if call.target is torch.ops.aten.scalar_tensor.default:
                return self.value(argument)
            case torch.SymBool():
                if nodes.symbols(argument):
                    raise Unsupported("a bool argument changes from call to call")
                return bool(_torch.expression(argument))
            case torch.dtype():
                return self._working_dtype(argument)
            case torch.device():
                return argument.type
            case torch.layout() | torch.memory_format():
                return str(argument).removeprefix("torch.")
        raise Unsupported(f"an argument of type {type(argument).__name__} is not supported")
