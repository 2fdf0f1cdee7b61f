"""Turns PyTorch's symbolic integers into the core's extents."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import sympy
import torch

from vitrify import _core, _torch
from vitrify._core import Extent

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1

_UNKNOWN_SIZE_HINT = 64
"""Code is tuned for this where a size depends on data: neither a few rows nor very many."""

_EXACT_DENOMINATOR = 1024
"""A size times a float with no larger denominator is not rounded."""

_FOLDS: dict[str, Callable[[Extent, Extent], Extent]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": Extent.max,
    "Min": Extent.min,
}


def typical(size: int | torch.SymInt) -> int:
    """A size's value in the traced call, or a likely one."""
    if isinstance(size, int):
        return size
    return _typical(_torch.expression(size), size)


def _typical(expr: sympy.Expr, among: torch.SymInt) -> int:
    if (known := _torch.hint(expr, among)) is not None:
        return known
    if not expr.is_Symbol:
        return int(expr.xreplace({s: sympy.Integer(_typical(s, among)) for s in expr.free_symbols}))
    low, high = _bounds(expr, among)
    return min(max(_UNKNOWN_SIZE_HINT, low), high)


def _bounds(expr: sympy.Expr, among: torch.SymInt) -> tuple[int, int]:
    low, high = _torch.bounds(expr, among)
    return (
        INT64_MIN if low is None else max(low, INT64_MIN),
        INT64_MAX if high is None else min(high, INT64_MAX),
    )


def _as_ratio(expr: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr] | None:
    """Two integers whose quotient rounds to the same integers as a float expression."""
    kind = type(expr).__name__
    if kind == "IntTrueDiv":
        return expr.args[0], expr.args[1]
    if kind == "ToFloat":
        return expr.args[0], sympy.Integer(1)
    factor, rest = expr.as_coeff_Mul()
    if factor.is_Float and type(rest).__name__ == "ToFloat":
        numerator, denominator = float(factor).as_integer_ratio()
        if denominator <= _EXACT_DENOMINATOR:
            return numerator * rest.args[0], sympy.Integer(denominator)
    return None


class Sizes:
    """The symbols of one graph. What an extent cannot express becomes a symbol of its own."""

    def __init__(self, graph: _core.Graph, hints: Mapping[sympy.Expr, int] | None = None) -> None:
        """Code is tuned for `hints`, or else for the call that was traced."""
        self._graph, self._hints = graph, hints or {}
        self._extents: dict[sympy.Expr, Extent] = {}
        self.arguments: list[sympy.Expr] = []
        """What each call must pass for each symbol."""
        self.traced: list[int] = []
        """What the traced call would."""

    def extent(self, size: int | torch.SymInt) -> Extent | int:
        return size if isinstance(size, int) else self._convert(_torch.expression(size), size)

    def shape(self, sizes: Iterable[Any]) -> list[Extent | int]:
        return [self.extent(size) for size in sizes]

    def _convert(self, expr: sympy.Expr, among: torch.SymInt) -> Extent:
        if expr not in self._extents:
            self._extents[expr] = self._translate(expr, among) or self._add_symbol(expr, among)
        return self._extents[expr]

    def _translate(self, expr: sympy.Expr, among: torch.SymInt) -> Extent | None:
        def convert(part: sympy.Expr) -> Extent:
            return self._convert(part, among)

        kind = type(expr).__name__
        if expr.is_Integer:
            return Extent(int(expr))
        if all(part.is_integer for part in expr.args):
            if kind in _FOLDS:
                return functools.reduce(_FOLDS[kind], map(convert, expr.args))
            if kind in ("Pow", "PowByNatural") and expr.args[1].is_Integer and expr.args[1] > 0:
                return functools.reduce(operator.mul, [convert(expr.args[0])] * int(expr.args[1]))
        if kind in ("FloorToInt", "CeilToInt", "TruncToInt") and (ratio := _as_ratio(expr.args[0])):
            if kind == "CeilToInt":
                return -(-convert(ratio[0]) // convert(ratio[1]))
            if kind == "FloorToInt" or all(_bounds(part, among)[0] >= 0 for part in ratio):
                return convert(ratio[0]) // convert(ratio[1])
        return None

    def _add_symbol(self, expr: sympy.Expr, among: torch.SymInt) -> Extent:
        low, high = _bounds(expr, among)
        self.arguments.append(expr)
        self.traced.append(_typical(expr, among))
        hint = self._hints.get(expr, self.traced[-1])
        return self._graph.add_symbol(low, high, min(max(hint, low), high))
