"""From Dynamo's graph to one of ATen operations, without AOTAutograd.

Most graphs only compute new tensors. For those it is enough to put each call's trace
(`call_traces.py`) in its place, and to give a tensor a new node when it is written to. A graph that
does more, such as writing to an input, returning a view of one, drawing random numbers or
branching, is `Unsuited`.
"""

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import TracingContext
from torch._subclasses import FakeTensor
from torch.amp import autocast_mode
from torch.fx import Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.node import map_aggregate

from vitrify import _torch
from vitrify._torch import Operation, aot, dynamo, interpolation, unit_sizes
from vitrify._torch.call_traces import CallTraces, Operand, Slot, Step, Unsuited

_aten = torch.ops.aten

_SCATTERS = {
    _aten.slice.Tensor: _aten.slice_scatter.default,
    _aten.select.int: _aten.select_scatter.default,
    _aten.alias.default: None,
}
"""How a write to a view reaches the tensor that it shows."""

_TAKING_FLOATS = (_aten.add, _aten.sub, _aten.mul, _aten.div, _aten.scalar_tensor)
"""A float that varies may be an operand of these. AOTAutograd can make a constant of it."""

_AUTOCASTS: tuple[Any, Any] = (autocast_mode._enter_autocast, autocast_mode._exit_autocast)
_IGNORED = (torch._C._log_api_usage_once,)
_KEPT_META = ("stack_trace", "nn_module_stack")


def capture(
    module: fx.GraphModule,
    compile_inference: Callable[[aot.Capture], aot.Function],
    replacements: Mapping[Operation, Callable[..., Any]],
) -> aot.Function:
    """Gives what `compile_inference` makes of the graph, or raises `Unsuited` before calling it."""
    placeholders = module.graph.find_nodes(op="placeholder")
    examples = [node.meta.get("example_value") for node in placeholders]
    modes = {x.fake_mode for x in examples if type(x) is FakeTensor}
    if (
        len(modes) != 1
        or not all(map(_is_plain, examples))
        or not all(map(_is_known, module.graph.nodes))
    ):
        raise Unsuited("it holds more than PyTorch's own functions on plain tensors")
    static = frozenset(i for i, node in enumerate(placeholders) if dynamo.is_static(node))
    with _tracing_in(modes.pop()):
        try:
            traced = _Builder(replacements).build(module.graph)
        except (Unsuited, MemoryError, *dynamo.SIGNALS):
            raise
        except Exception as error:
            raise Unsuited(f"tracing it raised {type(error).__name__}: {error}") from error
        with torch._C._DisableAutocast():
            return compile_inference(aot.Capture(traced, static))


def size(expression: str) -> int:
    """The target of a node for a symbolic number, which lowering reads from the node's value."""
    raise NotImplementedError(f"{expression} is computed from the sizes of a call")


def _is_plain(example: object) -> bool:
    if isinstance(example, Tensor):
        return type(example) is FakeTensor and _torch.is_plain(example)
    return isinstance(example, torch.SymInt) and not _torch.is_from_data(example)


def _float_in(placeholder: Node) -> Node:
    """Dynamo passes a float that varies as a tensor. This gives the node that takes it out."""
    users = list(placeholder.users)
    is_float = getattr(placeholder.meta.get("grapharg"), "pass_arg_as_tensor", False)
    if is_float and [user.target for user in users] == ["item"]:
        return (
            users[0] if isinstance(users[0].meta["example_value"], torch.SymFloat) else placeholder
        )
    return placeholder


def _is_known(node: Node) -> bool:
    if node.op in ("placeholder", "output"):
        return True
    target: Any = (
        getattr(Tensor, str(node.target), None) if node.op == "call_method" else node.target
    )
    if node.op not in ("call_function", "call_method") or not _torch.is_pytorchs(target):
        return False
    if target in (operator.setitem, torch._C._set_grad_enabled, *_AUTOCASTS, *_IGNORED):
        return True
    kinds = Tensor, _torch.Symbolic, int, float, tuple, list
    return isinstance(node.meta.get("example_value"), kinds) and not node.meta.get(
        "unbacked_bindings"
    )


@contextlib.contextmanager
def _tracing_in(mode: Any) -> Iterator[None]:
    """Dynamo's own examples serve, which spares making a second fake of each weight."""
    context = TracingContext.try_get()
    if context is None:
        raise Unsuited("Dynamo is not tracing")
    backends, context.fake_mode = context.fake_mode, mode
    try:
        with mode, enable_python_dispatcher(), interpolation.kept_whole():
            yield
    finally:
        context.fake_mode = backends


@dataclass(eq=False)
class _Value(Operand):
    example: Tensor
    node: Node | None
    """Its current value. None if a write through a view has changed that in a way not followed."""
    view: "_View | None" = None


@dataclass
class _View:
    of: _Value
    step: Step
    item: int | None
    taken_from: Node
    """The value that `of` had."""
    operands: tuple[Any, Any]


class _Builder:
    def __init__(self, replacements: Mapping[Operation, Callable[..., Any]]) -> None:
        self._traces = CallTraces(replacements)
        self._graph = fx.Graph()
        self._constants: dict[str, Tensor] = {}
        self._sizes: dict[object, Node] = {}
        self._meta: dict[str, Any] = {}
        self._has_floats = False

    def build(self, source: fx.Graph) -> fx.GraphModule:
        values: dict[Node, Any] = {}
        had_gradients = torch.is_grad_enabled()
        autocasts: list[Any] = []
        with contextlib.ExitStack() as undo:
            undo.callback(torch.set_grad_enabled, had_gradients)
            undo.callback(lambda: [_AUTOCASTS[1](each) for each in reversed(autocasts)])
            # It would hand back a cast that another call's trace had made.
            undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            for node in source.nodes:
                args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
                if node.op == "placeholder":
                    values[node] = self._add_input(node)
                elif node.op == "output":
                    self._graph.output(map_aggregate(args[0], self._result))
                elif node.target == "item" and isinstance(args[0], torch.SymFloat):
                    values[node] = args[0]
                elif node.target is _AUTOCASTS[0]:
                    autocasts.append(values.setdefault(node, _AUTOCASTS[0](*args)))
                elif node.target is _AUTOCASTS[1]:
                    _AUTOCASTS[1](autocasts.pop())
                elif node.target is torch._C._set_grad_enabled:
                    torch._C._set_grad_enabled(*args)
                elif node.target not in _IGNORED:
                    self._meta = {name: node.meta.get(name) for name in _KEPT_META}
                    values[node] = self._add_call(node.target, args, kwargs)
            if autocasts or torch.is_grad_enabled() != had_gradients:
                raise Unsuited("it leaves a mode changed")
        for node in reversed(self._graph.nodes):
            if not node.users and node.op in ("call_function", "get_attr"):
                self._graph.erase_node(node)
        return _LazyGraphModule(self._constants, self._graph)

    def _add_input(self, placeholder: Node) -> Any:
        example = _float_in(placeholder).meta["example_value"]
        if isinstance(example, Tensor) and example.requires_grad and torch.is_grad_enabled():
            example = example.detach()  # Backward goes through Dynamo's graph.
        node = self._graph.placeholder(f"arg{len(self._graph.nodes)}")
        node.meta["val"] = example
        if isinstance(example, Tensor):
            return _Value(example, node)
        self._sizes[_torch.expression(example)] = node
        self._has_floats |= isinstance(example, torch.SymFloat)
        return example

    def _result(self, value: Any) -> Any:
        if isinstance(value, _Value):
            is_input = _is_input(_root(value))
            if value.example.requires_grad or (
                is_input and (value.view or torch.is_grad_enabled())
            ):
                raise Unsuited("a result needs a gradient, or is a view of an input")
        return self._operand(value)

    def _add_call(self, target: Any, args: Any, kwargs: Any) -> Any:
        trace, slots = self._traces.find(target, args, kwargs)

        def fill(leaf: Any) -> Any:
            return slots[leaf.number] if type(leaf) is Slot else leaf

        for step in trace.steps:
            operands: Any = map_aggregate((step.args, step.kwargs), fill)
            node = self._add_step(step, operands)
            if step.writes:
                with unit_sizes.answering_generally():  # It only asks about layouts.
                    self._write(operands[0][0], node)
                continue
            is_several = isinstance(step.result, list | tuple)
            for item, example in enumerate(step.result) if is_several else [(None, step.result)]:
                view = None
                if step.operation.is_view:
                    view = _View(operands[0][0], step, item, node.all_input_nodes[0], operands)
                slots.append(_Value(example, self._pick(node, item), view))
        return map_aggregate(trace.result, fill)

    def _add_step(self, step: Step, operands: tuple[Any, Any]) -> Node:
        args, kwargs = map_aggregate(operands, self._operand)
        if self._has_floats and not _can_take_its_floats(step, args, kwargs):
            raise Unsuited(f"{step.operation} takes a float that varies")
        node = self._add_node(step.operation, args, kwargs, step.result)
        node.meta["alike"] = step
        return node

    def _add_node(self, target: Any, args: Any, kwargs: Any, example: Any) -> Node:
        node = self._graph.call_function(target, args, kwargs)
        node.meta.update(self._meta, val=example)
        return node

    def _pick(self, node: Node, item: int | None) -> Node:
        if item is None:
            return node
        return self._add_node(operator.getitem, (node, item), {}, node.meta["val"][item])

    def _operand(self, leaf: Any) -> Any:
        if isinstance(leaf, _Value):
            return self._read(leaf)
        if isinstance(leaf, Tensor):
            name = f"constant{len(self._constants)}"
            self._constants[name] = leaf
            return self._graph.create_node("get_attr", name)
        if not isinstance(leaf, _torch.Symbolic):
            return leaf
        if (expression := _torch.expression(leaf)).is_Integer:
            return int(expression)
        if expression.is_Float:
            return float(expression)
        if expression not in self._sizes:
            self._sizes[expression] = self._add_node(size, (str(expression),), {}, leaf)
        return self._sizes[expression]

    def _read(self, value: _Value) -> Node:
        """A view is taken again if what it shows has been written to."""
        if (view := value.view) and (current := self._read(view.of)) is not view.taken_from:
            view.taken_from = current
            value.node = self._pick(self._add_step(view.step, view.operands), view.item)
        if value.node is None:
            raise Unsuited("it reads a tensor after a write to a reshaped view of it")
        return value.node

    def _write(self, value: _Value, node: Node) -> None:
        root = _root(value)
        if _is_input(root):
            raise Unsuited("it writes to an input")
        while (view := value.view) and view.step.operation in _SCATTERS:
            if (scatter := _SCATTERS[view.step.operation]) is not None:
                whole, *place = map_aggregate(view.operands[0], self._operand)
                node = self._add_node(
                    scatter, (whole, node, *place), {}, torch.empty_like(view.of.example)
                )
            value = view.of
        # The new value takes the old one's layout, on which the strides of its views rely.
        if not _fills_its_memory(value.example):
            raise Unsuited("it writes to a view that has gaps")
        node.meta["val"] = value.example
        root.node = None
        value.node, value.view = node, None


def _can_take_its_floats(step: Step, args: Any, kwargs: Any) -> bool:
    def count(operands: Any) -> int:
        found: list[Node] = []
        fx.map_arg(operands, found.append)
        return sum(isinstance(node.meta.get("val"), torch.SymFloat) for node in found)

    if not count((args, kwargs)):
        return True
    tensors = (x.meta.get("val") for x in args if isinstance(x, Node))
    has_short_scalar = any(
        isinstance(x, Tensor) and not x.dim() and x.itemsize == 2 for x in tensors
    )
    return step.operation.overloadpacket in _TAKING_FLOATS and not (
        kwargs.get("rounding_mode") or count(kwargs) or has_short_scalar
    )


def _root(value: _Value) -> _Value:
    while value.view:
        value = value.view.of
    return value


def _is_input(root: _Value) -> bool:
    return root.node is not None and root.node.op == "placeholder"


def _fills_its_memory(example: Tensor) -> bool:
    if _torch.expression(example.storage_offset()) != 0:
        return False
    return example.is_contiguous() or torch._prims_common.is_non_overlapping_and_dense_or_false(
        example
    )
