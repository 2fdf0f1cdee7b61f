"""Builds one of the core's graphs from traced ATen calls."""

from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.fx import Node

from vitrify import _core, internals, nodes
from vitrify._core import DType, Unsupported, Value
from vitrify.options import Options
from vitrify.sizes import Sizes

TORCH_DTYPES = {dtype: getattr(torch, dtype.name) for dtype in DType}
_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}


def _dtype(dtype: torch.dtype) -> DType:
    if dtype not in _DTYPES:
        raise Unsupported(f"{dtype} is not supported")
    return _DTYPES[dtype]


def check_tensor(tensor: object) -> None:
    """Raises `Unsupported` unless the core can hold this value."""
    if not isinstance(tensor, Tensor):
        raise Unsupported("its result is not a tensor")
    if not internals.is_plain(tensor):
        raise Unsupported("a tensor is sparse, nested, or negated or conjugated lazily")
    if tensor.device.type != "cpu":
        raise Unsupported(f"a tensor is on the {tensor.device.type} device")
    _dtype(tensor.dtype)


class Builder:
    """Lowers calls one by one. A call with an entry in `expansions` is replaced by that graph."""

    def __init__(self, options: Options, expansions: Mapping[Node, fx.Graph]) -> None:
        self.graph = _core.Graph()
        self.sizes = Sizes(self.graph)
        self.values: dict[Node, Value] = {}
        self.floats: dict[sympy.Expr, Value] = {}
        """Floats that change from call to call. Each is a further input, a float64 of rank 0."""
        self._truncate_double = options.truncate_double
        self._expansions = expansions

    def add_input(self, node: Node, is_weight: bool = False) -> None:
        tensor = nodes.traced(node)
        check_tensor(tensor)
        stored = _dtype(tensor.dtype), self.sizes.shape(tensor.shape)
        value = self.graph.add_input(stored, self.sizes.shape(tensor.stride()), is_weight)
        self.values[node] = self.graph.cast(value, self._working_dtype(tensor.dtype))

    def add_output(self, node: Node) -> None:
        tensor = nodes.traced(node)
        value = self.graph.cast(self.values[node], _dtype(tensor.dtype))
        self.graph.add_output(value, self.sizes.shape(tensor.stride()))

    def add_call(self, node: Node) -> None:
        """Gives values to the nodes that stand for a call's results. Its operands have theirs."""
        self.values.update(self.lower(node))

    def lower(self, node: Node) -> dict[Node, Value]:
        results = nodes.results(node)
        if node in self._expansions:
            values = self._inline(node, self._expansions[node])
        else:
            operation: Any = node.target
            arguments = internals.all_arguments(operation, node.args, node.kwargs)
            values = self.graph.lower(
                internals.operation_name(operation),
                [self._argument(argument, node) for argument in arguments],
                [self._type(tensor) if holders else None for tensor, holders in results],
            )
        return {
            holder: value
            for (_, holders), value in zip(results, values, strict=True)
            for holder in holders
            if value is not None
        }

    def _inline(self, call: Node, expansion: fx.Graph) -> list[Value | None]:
        placeholders = expansion.find_nodes(op="placeholder")
        for placeholder, operand in zip(placeholders, call.all_input_nodes, strict=True):
            if nodes.is_tensor(operand):
                self.values[placeholder] = self.values[operand]
        for node in expansion.nodes:
            if internals.is_operation(node.target) and not nodes.is_size(node):
                self.add_call(node)
        (output,) = expansion.find_nodes(op="output")
        return [result and self.values[result] for result in output.args[0]]

    def _working_dtype(self, dtype: torch.dtype) -> DType:
        return _dtype(torch.float32 if self._truncate_double and dtype == torch.float64 else dtype)

    def _type(self, tensor: Tensor) -> "_core.Type":
        check_tensor(tensor)
        return self._working_dtype(tensor.dtype), self.sizes.shape(tensor.shape)

    def _float(self, expr: sympy.Expr, call: Node) -> Value | float:
        """A tensor that promotes as the Python number would in this call."""
        if not expr.free_symbols:
            return float(expr)
        values = [*map(nodes.traced, call.all_input_nodes), *(t for t, _ in nodes.results(call))]
        tensors = [value for value in values if isinstance(value, Tensor)]
        if any(t.dim() == 0 and t.dtype in (torch.float16, torch.bfloat16) for t in tensors):
            raise Unsupported("a float that changes from call to call meets a 16-bit scalar")
        if expr not in self.floats:
            self.floats[expr] = self.graph.add_input((DType.float64, []), [], False)
        is_double = any(tensor.dtype == torch.float64 for tensor in tensors)
        dtype = self._working_dtype(torch.float64 if is_double else torch.float32)
        return self.graph.cast(self.floats[expr], dtype)

    def _argument(self, argument: object, call: Node) -> "_core.Argument":
        match argument:
            case Node() if argument in self.values:
                return self.values[argument]
            case Node():
                return self._argument(nodes.traced(argument), call)
            case None | bool() | int() | float() | str():
                return argument
            case list() | tuple():
                return [self._argument(item, call) for item in argument]
            case torch.SymInt():
                return self.sizes.extent(argument)
            case torch.SymFloat():
                return self._float(internals.expression(argument), call)
            case torch.SymBool():
                if nodes.symbols(argument):
                    raise Unsupported("a bool argument changes from call to call")
                return bool(internals.expression(argument))
            case torch.dtype():
                return self._working_dtype(argument)
            case torch.device():
                return argument.type
            case torch.layout() | torch.memory_format():
                return str(argument).removeprefix("torch.")
        raise Unsupported(f"an argument of type {type(argument).__name__} is not supported")
