"""Writes the Python function that runs a graph's steps, so that a call interprets nothing."""

import functools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from vitrify import _core, _torch
from vitrify._torch import aot
from vitrify.execution.reporting import Reporter
from vitrify.frontend.dynamo.segments import Arguments
from vitrify.lowering import effects, layouts, nodes
from vitrify.lowering.builder import Number
from vitrify.lowering.partition import Segment
from vitrify.lowering.roles import Role, Roles

_VARIABLE = re.compile(r"\bv_\w+")


def _variable(node: Node) -> str:
    return f"v_{node.name}"


def _tuple(items: Iterable[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items).removesuffix(' ')})"


@dataclass(frozen=True)
class _WithoutRestart:
    """Keeps a fault from starting the call again in PyTorch, which would repeat an effect."""

    run: Callable[..., list[Tensor]]
    takeover: "tuple[Wrapper, Reporter] | None" = None
    """The segment in PyTorch, and who hears of it. After a write there is none."""

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        try:
            return self.run(*arguments)
        except (_core.IndexOutOfRange, _core.DivisionByZero):
            raise
        except _core.Error as fault:
            if self.takeover is None:
                message = f"Vitrify failed after it had updated an input: {fault}"
                raise RuntimeError(message) from fault
            in_torch, reporter = self.takeover
            reporter.note_fault(fault)
        return in_torch(*arguments)


@dataclass(eq=False)
class Wrapper:
    """The function that runs a graph, as its source and what that names."""

    source: str
    constants: dict[str, Any]
    calls_torch: bool
    is_portable: bool = True
    """Whether another process may use it, for the same graph."""

    @functools.cached_property
    def function(self) -> aot.Function:
        scope = {
            "math": math,
            "torch": torch,
            "conform": layouts.conform,
            "reinterpret": _torch.reinterpret,
            **self.constants,
        }
        exec(compile(self.source, "<vitrify>", "exec"), scope)
        # Taking the function out of its own globals leaves no cycle to keep programs alive.
        function: aot.Function = scope.pop("run")
        return aot.as_traced(function) if self.calls_torch else function

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        return self.function(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return Wrapper, (self.source, self.constants, self.calls_torch)


class WrapperCode:
    """Each node that holds a value has a variable, and so has each symbol."""

    def __init__(
        self, roles: Roles, placeholders: Sequence[Node], reporter: Reporter | None = None
    ) -> None:
        """With a `reporter`, which hears of it, PyTorch may take over a segment that fails."""
        self._roles = roles
        self._reporter = reporter
        self._globals: dict[str, Any] = {}
        self._symbols: set[sympy.Symbol] = set()
        self._views: set[Node] = set()
        self._absent_numbers: set[Node] = set()
        self._inputs = list(map(_variable, placeholders))
        self._lines: list[str] = []
        self._has_written = self._has_had_effect = self._calls_torch = False
        # A symbol that is an argument of its own is cheaper to read than a tensor's size.
        for node in sorted(placeholders, key=nodes.is_tensor):
            self._bind_symbols(node)

    def add_segment(self, segment: Segment, run: Callable[..., Any], needs: Arguments) -> None:
        arguments = [*map(self._number, needs.sizes), *map(self._value, segment.inputs)]
        arguments += map(self._further_input, needs.further_inputs)
        if self._has_written:
            run = _WithoutRestart(run)
        elif self._has_had_effect and self._reporter:
            in_torch = self._in_torch(self._roles, segment, needs.sizes)
            run = _WithoutRestart(run, (in_torch, self._reporter))
        results = [*segment.outputs, *(update.write for update in segment.updates)]
        call = f"{self._constant(run, 'segment')}({', '.join(arguments)})"
        self._lines.append(f"{_tuple(map(_variable, results))} = {call}")
        for update in segment.updates:
            self._has_written = True
            if update.base is not None:
                base, layout = _variable(update.base), self._layout(nodes.traced(update.base))
                self._lines.append(f"{base} = {_variable(update.target)}.as_strided({layout})")

    @staticmethod
    def _in_torch(roles: Roles, segment: Segment, sizes: Sequence[sympy.Expr]) -> Wrapper:
        """A function that stands for a compiled segment."""
        code = WrapperCode(roles, segment.inputs)
        code._calls_torch = True
        code._views.update(segment.calls)
        operands = (operand for call in segment.calls for operand in call.all_input_nodes)
        code._absent_numbers = {x for x in operands if isinstance(nodes.traced(x), _torch.Symbolic)}
        code._symbols.update(size for size in sizes if size.is_Symbol)
        names = [str(size) if size.is_Symbol else f"_{i}" for i, size in enumerate(sizes)]
        code._inputs = [*names, *code._inputs, "*_"]
        for call in segment.calls:
            code._define(call, code._call(call), conforms=True)
        for update in segment.updates:
            copy = f"{_variable(update.target)}.copy_({code._value(update.value)})"
            code._lines.append(f"{_variable(update.write)} = {copy}")
        return code.finish([*segment.outputs, *(update.write for update in segment.updates)])

    def _further_input(self, needed: Number | Node) -> str:
        if isinstance(needed, Node):
            return self._constant(nodes.attribute(needed), "attribute")
        return (
            f"torch.scalar_tensor({self._number(needed.expr)}, dtype={needed.dtype}, device='cpu')"
        )

    def add_torch_call(self, node: Node) -> None:
        self._has_had_effect |= effects.may_have_effect(node)
        self._calls_torch = True
        self._define(node, self._call(node))

    def _call(self, node: Node) -> str:
        arguments = [
            *map(self._value, node.args),
            *(f"{name}={self._value(value)}" for name, value in node.kwargs.items()),
        ]
        return f"{self._constant(node.target, node.name)}({', '.join(arguments)})"

    def count_writes(self, positions: Sequence[int]) -> None:
        """Lets autograd notice them."""
        if positions:
            written = _tuple(self._inputs[position] for position in positions)
            self._lines.append(f"torch.autograd.graph.increment_version({written})")

    def mark_dynamic_sizes(self, results: Sequence[Any]) -> None:
        for node in (x for x in results if isinstance(x, Node) and nodes.is_tensor(x)):
            if axes := {i for i, n in enumerate(nodes.traced(node).shape) if nodes.symbols(n)}:
                self._lines.append(f"{self._value(node)}.{aot.DYNAMIC_AXES} = {axes}")

    def finish(self, results: Sequence[Any]) -> Wrapper:
        last_line = f"return {self._value(list(results))}"
        live = {*self._inputs, *_VARIABLE.findall(last_line)}
        body = [last_line]
        for position, line in enumerate(reversed(self._lines)):
            dead = sorted(set(_VARIABLE.findall(line)) - live)
            live.update(dead)
            body += [f"del {', '.join(dead)}", line] if dead and position else [line]
        source = "\n    ".join([f"def run({', '.join(self._inputs)}):", *reversed(body)]) + "\n"
        return Wrapper(source, self._globals, self._calls_torch)

    def _define(self, node: Node, source: str, conforms: bool = False) -> None:
        variable, traced = _variable(node), nodes.traced(node)
        self._lines.append(f"{variable} = {source}")
        self._bind_symbols(node)
        # A result that is only returned keeps the strides that PyTorch gave it.
        is_read = conforms or any(user.op != "output" for user in node.users)
        is_ours = isinstance(traced, Tensor) and (traced.is_cpu or traced.is_cuda)
        if is_read and is_ours and _torch.is_plain(traced):
            gpu = f", {traced.device.index}" if traced.is_cuda else ""
            layout = f"{self._layout(traced)}, {traced.dtype}{gpu}"
            self._lines.append(f"{variable} = conform({variable}, {layout})")
        for item in filter(nodes.is_item, node.users):
            self._define(item, f"{variable}[{item.args[1]}]", conforms)

    def _bind_symbols(self, node: Node) -> None:
        """Reads the symbols that first appear in a node from its real value."""
        variable, traced = _variable(node), nodes.traced(node)
        unknown = nodes.symbols(traced) - self._symbols
        if not unknown:
            return
        sources: dict[sympy.Expr, str] = {}
        if isinstance(traced, torch.SymBool):
            sources = {unknown.copy().pop(): f"int({variable})"}
        elif isinstance(traced, torch.SymFloat):
            sources = {_torch.expression(traced): f"float({variable})"}
        elif isinstance(traced, _torch.Symbolic):
            sources = {_torch.expression(traced): variable}
        elif isinstance(traced, Tensor):
            measures: list[tuple[Any, str]] = [
                (n, f"size({i})") for i, n in enumerate(traced.shape)
            ]
            if traced.layout == torch.strided:
                measures += [(n, f"stride({i})") for i, n in enumerate(traced.stride())]
                measures.append((traced.storage_offset(), "storage_offset()"))
            sources = {_torch.expression(n): f"{variable}.{call}" for n, call in reversed(measures)}
        for symbol in sorted(unknown & sources.keys(), key=str):
            self._lines.append(f"{symbol} = {sources[symbol]}")
            self._symbols.add(symbol)

    def _value(self, value: Any) -> str:
        if isinstance(value, Node):
            return self._node(value)
        if isinstance(value, list):
            return f"[{', '.join(map(self._value, value))}]"
        if isinstance(value, tuple):
            return _tuple(map(self._value, value))
        if isinstance(value, dict):
            pairs = (f"{self._value(key)}: {self._value(item)}" for key, item in value.items())
            return f"{{{', '.join(pairs)}}}"
        if isinstance(value, _torch.Symbolic):
            return self._number(_torch.expression(value))
        if value is None or type(value) in (bool, int):
            return repr(value)
        return self._constant(value, "constant")

    def _node(self, node: Node) -> str:
        role = self._roles.of[node]
        if node.op == "get_attr":
            return self._constant(nodes.attribute(node), "attribute")
        if role is Role.SIZE or node in self._absent_numbers:
            return self._value(nodes.traced(node))
        if role is Role.VIEW and node not in self._views:
            self._add_view(node)
        return _variable(node)

    def _add_view(self, node: Node) -> None:
        """Takes a chain of views in one step, with exactly the traced strides."""
        base = self._roles.base(node)
        view, source = nodes.traced(node), self._node(base)
        start, base_start = (
            _torch.expression(tensor.storage_offset()) for tensor in (view, nodes.traced(base))
        )
        layout, offset = self._layout(view), self._number(start - base_start)
        if self._is_only_alias(node):
            taken = f"reinterpret({source}, {layout}, {offset})"
        elif start == base_start:
            taken = f"{source}.as_strided({layout})"
        else:
            taken = f"{source}.as_strided({layout}, {source}.storage_offset() + ({offset}))"
        self._lines.append(f"{_variable(node)} = {taken}")
        self._views.add(node)

    def _is_only_alias(self, view: Node) -> bool:
        """Whether nothing else shows a segment's result, so that none need know it for a view."""
        while self._roles.of[view] is Role.VIEW:
            if len((view := nodes.first_operand(view)).users) > 1:
                return False
        return self._roles.of[view] is Role.COMPILED

    def _layout(self, traced: Tensor) -> str:
        return f"{self._value(tuple(traced.shape))}, {self._value(traced.stride())}"

    def _number(self, expr: sympy.Expr) -> str:
        if unknown := expr.free_symbols - self._symbols:
            raise RuntimeError(f"no value of the graph gives the size {unknown.pop()}")
        return _torch.python_source(expr)

    def _constant(self, value: object, stem: str) -> str:
        name = f"{stem}_{len(self._globals)}_"
        self._globals[name] = value
        return name
