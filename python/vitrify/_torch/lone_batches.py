"""Lets the graph for any batch serve a batch of one, which PyTorch would trace on its own.

PyTorch's operations ask all the time whether a size is 1, mostly to choose strides. They are told
what holds for every larger batch, with no guard. The model's own questions are guarded as usual. In
return, Dynamo's graph is rehearsed with a batch of one. It must then give the shapes that
were traced and share memory as it does for a larger batch. If not, the batch is guarded after all.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import fx
from torch._dynamo import utils, variables
from torch._dynamo.exc import RestartAnalysis, UnspecializeRestartAnalysis
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import TensorProperty, TensorPropertySource
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import DimDynamic, PropagateUnbackedSymInts, ShapeEnv
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from vitrify import _torch
from vitrify._torch import around, askers, dynamo, replaced
from vitrify._torch.rehearsal import rehearse

_SHOWING_LAYOUTS = ("is_contiguous", "stride", "storage_offset", "dim_order")
_OPERATORS = {"iadd": "add_", "isub": "sub_", "imul": "mul_", "itruediv": "div_"}


class _Batch:
    """Its size, in one attempt at a trace."""

    def __init__(self, sizes: Any, symbol: sympy.Symbol) -> None:
        self.sizes, self.symbol = sizes, symbol
        self.hint = int(sizes.backed_var_to_val[symbol])
        self.is_in_operation = False
        self._answers: dict[sympy.Basic, Any] = {}
        sizes.var_to_range[symbol] &= ValueRanges(1, int_oo)

    @property
    def can_be_one(self) -> bool:
        return bool(self.sizes.bound_sympy(self.sizes.replace(self.symbol)).lower <= 1)

    def general_answer(self, question: sympy.Basic) -> Any:
        """None unless all that it depends on is whether the size is 1."""
        if question not in self._answers:
            self._answers[question] = None
            if self.symbol in question.free_symbols and self.can_be_one:
                with contextlib.suppress(ZeroDivisionError):
                    lone, general = (
                        self.sizes._maybe_evaluate_static(question.xreplace({self.symbol: size}))
                        for size in (sympy.S.One, self.symbol + 1)
                    )
                    self._answers[question] = None if lone is None else general
        return self._answers[question]


class _Trace:
    def __init__(self, tensors: Collection[str], specializes: bool) -> None:
        self.batch: _Batch | None = None
        self.specializes = specializes
        self._tensors = tensors
        self._has_given_up = False

    def create_symbol(
        self, usual: Callable[..., Any], sizes: Any, value: Any, source: Any, *args: Any, **kw: Any
    ) -> Any:
        is_new_size = (
            isinstance(source, TensorPropertySource)
            and source.prop is TensorProperty.SIZE
            and source.name not in sizes.source_to_var
            and args[:1] in ((DimDynamic.DYNAMIC,), (DimDynamic.DUCK,))
            and dynamo.is_tracing_for_vitrify()
        )
        if self._has_given_up or not is_new_size or value < 1:
            return usual(sizes, value, source, *args, **kw)
        kept = kw | {"do_not_specialize_zero_one": True}
        if any(source.base.name == f"{name}._base" for name in self._tensors):
            # Dynamo also guards the sizes of what an argument is a view of.
            symbol = usual(sizes, value, source, DimDynamic.DYNAMIC, *args[1:], **kept)
            sizes.var_to_range[symbol] &= ValueRanges(1, int_oo)
            return symbol
        if source.idx != 0 or source.base.name not in self._tensors:
            return usual(sizes, value, source, *args, **kw)
        # All the tensors share the first one's symbol.
        batch = self.batch if self.batch and self.batch.sizes is sizes else None
        known = {batch.hint: batch.symbol} if batch else {}
        with (
            replaced(sizes, "val_to_var", known),
            replaced(sizes, "settings", replace(sizes.settings, duck_shape=True)),
        ):
            symbol = usual(sizes, value, source, DimDynamic.DUCK, **kept)
        self.batch = batch or _Batch(sizes, symbol)
        return symbol

    def evaluate(
        self, usual: Callable[..., Any], sizes: Any, node: Any, *args: Any, **kw: Any
    ) -> Any:
        batch, answer = self.batch, None
        if batch and batch.is_in_operation and batch.sizes is sizes and node.pytype is bool:
            answer = batch.general_answer(node.expr)
        return usual(sizes, node, *args, **kw) if answer is None else answer

    def run_node(self, usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            with answering_generally():
                return usual(*args, **kwargs)
        except RestartAnalysis:
            raise
        except Exception:  # It may succeed for a batch of one, as by broadcasting.
            self.give_up()
            raise

    def call_method(self, usual: Callable[..., Any], x: Any, tx: Any, name: str, *rest: Any) -> Any:
        if name in _SHOWING_LAYOUTS:
            self.give_up()
        return usual(x, tx, name, *rest)

    def before_pruning(self, prune: Callable[[Any], None], output: Any) -> None:
        """The model may have read the shape of a node that nothing uses."""
        batch = self.batch
        if batch and batch.can_be_one and not _suits_one(output.graph, batch):
            self.give_up()
        prune(output)

    def give_up(self) -> None:
        if (batch := self.batch) is None:
            return
        self.batch, self._has_given_up = None, True
        if batch.hint == 1:
            raise UnspecializeRestartAnalysis(restart_reason="a batch of one needs its own graph")
        batch.sizes.evaluate_expr(sympy.Ge(batch.sizes.replace(batch.symbol), 2))


_traces: list[_Trace] = []


@contextlib.contextmanager
def admitting_one(tensors: Collection[str], specializes: bool) -> Iterator[None]:
    """Around a trace, under Dynamo's lock. `tensors` names those that have the batch first.

    If it `specializes`, a batch of one gets kernels of its own, from the same graph.
    """
    trace = _Trace(tensors, specializes)
    with (
        around(ShapeEnv, "create_symbol", trace.create_symbol),
        around(ShapeEnv, "evaluate_sym_node", trace.evaluate),
        around(utils, "_get_fake_value_impl", trace.run_node),
        around(variables.TensorVariable, "call_method", trace.call_method),
        around(OutputGraph, "remove_unused_graphargs", trace.before_pruning),
        around(proxy_tensor, "set_meta", _generally),  # It notes whether a value is contiguous.
    ):
        _traces.append(trace)
        try:
            yield
        finally:
            _traces.pop()


def symbol_to_specialize() -> sympy.Expr | None:
    """The batch's, if the backend should compile for its being 1."""
    batch = _traces[-1].batch if _traces and _traces[-1].specializes else None
    return batch.sizes.replace(batch.symbol) if batch and batch.hint == 1 else None


def answering_generally(is_on: bool = True) -> contextlib.AbstractContextManager[None]:
    """Around code that gives the same values whatever it learns of the batch."""
    batch = _traces[-1].batch if _traces else None
    return replaced(batch, "is_in_operation", is_on) if batch else contextlib.nullcontext()


def _generally(usual: Callable[..., Any], *args: Any) -> Any:
    with answering_generally():
        return usual(*args)


def answering_for(target: Any) -> contextlib.AbstractContextManager[None]:
    """Around the trace of one of Dynamo's calls into ATen operations, which might differ for 1."""
    name = _torch.operation_name(target)
    return answering_generally(name in askers.ONLY_CHOOSE_LAYOUTS or _is_pointwise(name))


@functools.cache
def _is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, _OPERATORS.get(name, name), None)
    overload = getattr(packet, "Tensor", None) or getattr(packet, "default", None)
    return torch.Tag.pointwise in getattr(overload, "tags", ())


@contextlib.contextmanager
def within_aot_autograd() -> Iterator[None]:
    """Between the graph's calls, it only asks about layouts."""

    def run_node(usual: Callable[..., Any], interpreter: Any, node: fx.Node) -> Any:
        with answering_for(node.target):
            return usual(interpreter, node)

    with answering_generally(), around(PropagateUnbackedSymInts, "run_node", run_node):
        yield


def _suits_one(graph: fx.Graph, batch: _Batch) -> bool:
    size, hints = batch.sizes.replace(batch.symbol), dict(batch.sizes.backed_var_to_val)
    if not (size.is_Symbol or size == 1):
        return False
    one, many = ({size: sympy.Integer(n)} for n in (1, max(batch.hint, 2)))
    try:
        sharing = rehearse(graph, hints | one)
        return size == 1 or sharing == rehearse(graph, hints | many)
    except Exception:
        return False
