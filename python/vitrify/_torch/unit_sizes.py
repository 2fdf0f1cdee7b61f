"""Lets the graph for any batch or length serve one of 1, which PyTorch would trace on its own.

PyTorch's operations ask all the time whether a size is 1, mostly to choose strides. They are told
what holds for every larger size, with no guard. The model's own questions are guarded as usual. In
return, Dynamo's graph is rehearsed with each such size at 1. It must then give the shapes that
were traced and share memory as it does for larger sizes. If not, the size is guarded after all.
"""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import sympy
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
from vitrify._torch.rehearsal import Rehearsal

_SHOWING_LAYOUTS = ("is_contiguous", "stride", "storage_offset", "dim_order")

Roles = Mapping[str, Mapping[int, str]]
"""By the name of a tensor, what some of its axes count. Those that count the same share a size."""


class _Attempt:
    """One at a trace."""

    def __init__(self, sizes: Any) -> None:
        self.sizes = sizes
        self.symbols: dict[str, sympy.Symbol] = {}
        """By role."""
        self.is_in_operation = False
        self._answers: dict[sympy.Basic, Any] = {}

    def hint(self, role: str) -> int:
        return int(self.sizes.backed_var_to_val[self.symbols[role]])

    def open_sizes(self) -> dict[str, sympy.Expr]:
        """Those that no guard keeps from being 1."""
        found = {role: self.sizes.simplify(symbol) for role, symbol in self.symbols.items()}
        return {role: x for role, x in found.items() if self.sizes.bound_sympy(x).lower <= 1}

    def general_answer(self, question: sympy.Basic) -> Any:
        """None unless all that it depends on is which sizes are 1."""
        if question not in self._answers:
            self._answers[question] = None
            asked = question.free_symbols.intersection(self.symbols.values())
            if asked := list(asked and asked.intersection(self.open_sizes().values())):
                with contextlib.suppress(ZeroDivisionError):
                    answers = [
                        self.sizes._maybe_evaluate_static(question.xreplace(case))
                        for case in _cases({x: (x + 1, sympy.S.One) for x in asked})
                    ]
                    if all(answer is not None for answer in answers):
                        self._answers[question] = answers[0]
        return self._answers[question]

    def close(self, role: str) -> None:
        self._answers.clear()
        self.sizes.evaluate_expr(sympy.Ge(self.sizes.replace(self.symbols.pop(role)), 2))


def _cases(values: Mapping[sympy.Expr, Any]) -> Iterator[dict[sympy.Expr, sympy.Expr]]:
    """Each way to give each symbol one of its values, starting with the first of all."""
    for case in itertools.product(*values.values()):
        yield dict(zip(values, case, strict=True))


class _Trace:
    def __init__(self, roles: Roles) -> None:
        self.attempt: _Attempt | None = None
        self._roles = roles
        self._given_up: set[str] = set()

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
        if not is_new_size or value < 1:
            return usual(sizes, value, source, *args, **kw)
        name = source.base.name.removesuffix("._base")
        roles = {i: x for i, x in self._roles.get(name, {}).items() if x not in self._given_up}
        kept = kw | {"do_not_specialize_zero_one": True}
        if roles and name != source.base.name:
            # Dynamo also guards the sizes of what an argument is a view of.
            symbol = usual(sizes, value, source, DimDynamic.DYNAMIC, *args[1:], **kept)
        elif (role := roles.get(source.idx)) is not None:
            if self.attempt is None or self.attempt.sizes is not sizes:
                self.attempt = _Attempt(sizes)
            symbols = self.attempt.symbols
            known = {self.attempt.hint(role): symbols[role]} if role in symbols else {}
            with (
                replaced(sizes, "val_to_var", known),
                replaced(sizes, "settings", replace(sizes.settings, duck_shape=True)),
            ):
                symbol = usual(sizes, value, source, DimDynamic.DUCK, **kept)
            symbols.setdefault(role, symbol)
        else:
            return usual(sizes, value, source, *args, **kw)
        if symbol.is_Symbol:
            sizes.var_to_range[symbol] &= ValueRanges(1, int_oo)
        return symbol

    def evaluate(
        self, usual: Callable[..., Any], sizes: Any, node: Any, *args: Any, **kw: Any
    ) -> Any:
        attempt, answer = self.attempt, None
        if attempt and attempt.is_in_operation and attempt.sizes is sizes and node.pytype is bool:
            answer = attempt.general_answer(node.expr)
        return usual(sizes, node, *args, **kw) if answer is None else answer

    def run_node(self, usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            with answering_generally():
                return usual(*args, **kwargs)
        except RestartAnalysis:
            raise
        except Exception:  # It may succeed for a size of 1, as by broadcasting.
            self._give_up_all()
            raise

    def call_method(
        self, usual: Callable[..., Any], x: Any, tx: Any, name: str, *rest: Any, **kw: Any
    ) -> Any:
        if name in _SHOWING_LAYOUTS:
            self._give_up_all()
        return usual(x, tx, name, *rest, **kw)

    def before_pruning(self, prune: Callable[[Any], None], output: Any) -> None:
        """The model may have read the shape of a node that nothing uses."""
        if (attempt := self.attempt) and attempt.open_sizes():
            rehearsal = Rehearsal(output.graph)
            while (sizes := attempt.open_sizes()) and not _suit_one(rehearsal, attempt, sizes):
                self._give_up([next(reversed(sizes))])  # A batch comes first, and goes last.
        prune(output)

    def _give_up_all(self) -> None:
        self._give_up({role for roles in self._roles.values() for role in roles.values()})

    def _give_up(self, roles: Collection[str]) -> None:
        self._given_up.update(roles)
        if (attempt := self.attempt) is None:
            return
        for role in sorted(attempt.symbols.keys() & roles):
            if attempt.hint(role) == 1:
                self.attempt = None
                raise UnspecializeRestartAnalysis(restart_reason=f"a {role} of 1 needs a graph")
            attempt.close(role)


_traces: list[_Trace] = []


@contextlib.contextmanager
def admitting_one(roles: Roles) -> Iterator[None]:
    """Around a trace, under Dynamo's lock. `roles` may grow as tensors come."""
    trace = _Trace(roles)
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


def answering_generally(is_on: bool = True) -> contextlib.AbstractContextManager[None]:
    """Around code that gives the same values whatever it learns of those sizes."""
    attempt = _traces[-1].attempt if _traces else None
    return replaced(attempt, "is_in_operation", is_on) if attempt else contextlib.nullcontext()


def _generally(usual: Callable[..., Any], *args: Any) -> Any:
    with answering_generally():
        return usual(*args)


def answering_for(target: Any) -> contextlib.AbstractContextManager[None]:
    """Around the trace of one of Dynamo's calls into ATen operations, which might differ for 1."""
    return answering_generally(askers.only_chooses_layouts(_torch.operation_name(target)))


@contextlib.contextmanager
def within_aot_autograd() -> Iterator[None]:
    """Between the graph's calls, it only asks about layouts."""

    def run_node(usual: Callable[..., Any], interpreter: Any, node: fx.Node) -> Any:
        with answering_for(node.target):
            return usual(interpreter, node)

    with answering_generally(), around(PropagateUnbackedSymInts, "run_node", run_node):
        yield


def _suit_one(rehearsal: Rehearsal, attempt: _Attempt, sizes: Mapping[str, sympy.Expr]) -> bool:
    hints, values = dict(attempt.sizes.backed_var_to_val), {}
    for size in set(sizes.values()) - {1}:
        offset, symbol = size.as_coeff_Add()  # A guard may have put it in terms of another.
        if not symbol.is_Symbol or symbol in values:
            return False
        values[symbol] = max(hints[symbol], 2 - offset), 1 - offset
    try:
        return len({rehearsal.run(hints | case) for case in _cases(values)}) == 1
    except Exception:
        return False
