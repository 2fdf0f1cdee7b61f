"""Computes within a graph the numbers that the backend would compute in Python, on each call."""

import functools
from typing import Any

import sympy
import torch

from vitrify import _core
from vitrify._core import DType, Extent, Unsupported, Value
from vitrify.frontend.export import scaling
from vitrify.frontend.export.ranges import Domain
from vitrify.lowering.sizes import INT64_MAX, Sizes

_FLOAT_OPERATIONS: dict[str, tuple[Any, ...]] = {
    "Add": ("add.Tensor", 1),
    "Mul": ("mul.Tensor",),
    "Max": ("maximum.default",),
    "Min": ("minimum.default",),
    **dict.fromkeys(("FloatTrueDiv", "IntTrueDiv"), ("div.Tensor",)),
    **dict.fromkeys(("Pow", "FloatPow"), ("pow.Tensor_Tensor",)),
}
"""For sympy's functions of two or more floats: ATen's, and its further arguments."""

_LARGEST_UNBOUNDED = 2**14
"""For a size without a bound that a float scales. The formula grows with each power of two."""

_UNARY_PREFIX = "OpaqueUnaryFn_"


def _is_to_float(expr: sympy.Expr) -> bool:
    return type(expr).__name__ == "ToFloat"


def _exact(expr: sympy.Expr) -> sympy.Expr:
    """With fractions for floats, but for those from which an integer has been rounded."""
    if _is_to_float(expr):
        return expr.args[0]
    if expr.is_Float:
        return sympy.Rational(expr)
    return expr if expr.is_integer or not expr.args else expr.func(*map(_exact, expr.args))


class DeclaredSizes(Sizes):
    """Has the symbols of a domain, with their ranges, and those that the graph measures."""

    def __init__(self, graph: _core.Graph, domain: Domain, among: torch.SymInt) -> None:
        super().__init__(graph)
        self._domain, self._among = domain, among
        self.readings: dict[sympy.Expr, Value] = {}
        """The integers that have been read from data, which may then be sizes."""
        self.measured: dict[sympy.Expr, Value] = {}
        """Those that are, in the order of their symbols."""
        for symbol, sizes in domain.ranges.items():
            high = INT64_MAX if sizes.high is None else sizes.high
            self._extents[symbol] = graph.add_symbol(sizes.low, high, sizes.opt)

    def _translate(self, expr: sympy.Expr, among: torch.SymInt) -> Extent | None:
        return super()._translate(expr, among) or self._scaled(expr)

    def _scaled(self, expr: sympy.Expr) -> Extent | None:
        """A size times a float, rounded down, as `interpolate` computes from a `scale_factor`."""
        if type(expr).__name__ not in ("FloorToInt", "TruncToInt"):
            return None
        factor, rest = expr.args[0].as_coeff_Mul()
        if not (factor.is_Float and factor > 0 and _is_to_float(rest)):
            return None
        size = self.integer(rest.args[0])
        largest = high if (high := size.bounds()[1]) <= scaling.LARGEST else _LARGEST_UNBOUNDED
        what = f"a product with {float(factor)}, which is known for sizes up to {largest}"
        self._graph.require_less_equal(Extent(0), size, what)
        self._graph.require_less_equal(size, Extent(largest), what)
        return scaling.floor_of_product(size, float(factor), largest)

    def _add_symbol(self, expr: sympy.Expr, among: torch.SymInt) -> Extent:
        if expr in self.readings:
            self.measured[expr] = self.readings[expr]
            return super()._add_symbol(expr, self._among)
        if not expr.free_symbols <= self._domain.ranges.keys() | self.readings.keys():
            raise Unsupported("a size depends on data")
        raise Unsupported(f"a program cannot compute the size {self._domain.describe(expr)}")

    def integer(self, expr: sympy.Expr) -> Extent:
        return self._convert(expr, self._among)

    def slack(self, condition: sympy.Expr) -> Extent:
        """An extent that is negative exactly where a condition on sizes is false."""
        if condition in (sympy.true, sympy.false):
            return Extent(0 if condition else -1)
        if isinstance(condition, sympy.And | sympy.Or):
            join = Extent.min if isinstance(condition, sympy.And) else Extent.max
            return functools.reduce(join, map(self.slack, condition.args))
        if isinstance(condition, sympy.Not):
            return -self.slack(condition.args[0]) + Extent(-1)
        if not condition.is_Relational:
            return self._add_symbol(condition, self._among)
        excess = self.integer(_exact(condition.lhs - condition.rhs).as_content_primitive()[1])
        at_least = {">": excess, "<": -excess, "!": excess.max(-excess), "=": excess.min(-excess)}
        is_strict = condition.rel_op in (">", "<", "!=")
        return at_least[condition.rel_op[0]] + Extent(-is_strict)

    def value(self, expr: sympy.Expr, dtype: torch.dtype) -> Value:
        """A bool or a float64 of rank 0."""
        if dtype is torch.bool:
            slack = self._apply("scalar_tensor.default", DType.int64, self.slack(expr))
            return self._apply("ge.Scalar", DType.bool, slack, 0)
        kind = type(expr).__name__
        if expr.is_number or expr.is_integer:
            number = float(expr) if expr.is_number else self.integer(expr)
            return self._apply("scalar_tensor.default", DType.float64, number)
        operands = [self.value(part, dtype) for part in expr.args]
        if _is_to_float(expr):
            return operands[0]
        if kind.startswith(_UNARY_PREFIX):
            name = f"{kind.removeprefix(_UNARY_PREFIX)}.default"
            return self._apply(name, DType.float64, *operands)
        if kind not in _FLOAT_OPERATIONS:
            raise Unsupported(f"a program cannot compute the number {self._domain.describe(expr)}")
        name, *further = _FLOAT_OPERATIONS[kind]
        return functools.reduce(
            lambda one, other: self._apply(name, DType.float64, one, other, *further), operands
        )

    def _apply(self, name: str, dtype: DType, *arguments: Any) -> Value:
        (result,) = self._graph.lower(f"aten.{name}", list(arguments), [(dtype, [])])
        assert result is not None
        return result
