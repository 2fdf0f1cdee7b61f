"""Traces a Python slice with its clamps, where they act at some sizes and not at others.

PyTorch traces only what they do at the example's size, so `b[:n]` would always have `n` elements.
"""

import itertools
from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch import Tensor

from vitrify import _torch
from vitrify.frontend.export.ranges import Domain, evaluate

_FAR = 2**20
"""Stands for the open end of a range."""


class Slicer:
    """It only looks at the ends of ranges. What it misses, PyTorch's own conditions catch."""

    def __init__(self, domain: Domain, declared: Mapping[sympy.Expr, sympy.Expr]) -> None:
        """`declared` gives each traced symbol in those of the domain."""
        self.has_clamped = False
        self._domain, self._declared = domain, declared

    def apply(self, tensor: Tensor, index: Any) -> tuple[Tensor, Any]:
        """A view with those slices taken, and the rest of the index."""
        items = list(index) if isinstance(index, tuple) else [index]
        if not any(isinstance(item, slice) for item in items):
            return tensor, index
        spans, axis = list(map(_axes_taken, items)), 0
        for position, item in enumerate(items):
            is_slice = isinstance(item, slice) and axis < tensor.dim()
            if is_slice and (ends := self._ends(item, tensor.shape[axis])):
                tensor = torch.ops.aten.slice.Tensor(tensor, axis, *ends, item.step or 1)
                items[position] = slice(None)
                index, self.has_clamped = tuple(items), True
            axis += tensor.dim() - sum(spans) if item is ... else spans[position]
        return tensor, index

    def _ends(self, piece: slice, size: Any) -> tuple[Any, Any] | None:
        given = (
            0 if piece.start is None else piece.start,
            size if piece.stop is None else piece.stop,
        )
        if not all(map(self._is_declared, (*given, size))) or not isinstance(
            piece.step, int | None
        ):
            return None
        if any(min(self._values(end)) < 0 <= max(self._values(end)) for end in given):
            return None
        start, stop = (end + size if min(self._values(end)) < 0 else end for end in given)
        margins = map(self._values, (start, stop, size - start, size - stop, stop - start))
        if not any(min(values) < 0 < max(values) for values in margins):
            return None
        start, stop = (self._at_most(self._at_least(end, 0), size) for end in (start, stop))
        return start, self._at_least(stop, start)

    def _at_least(self, number: Any, low: Any) -> Any:
        return torch.sym_max(number, low) if min(self._values(number - low)) < 0 else number

    def _at_most(self, number: Any, high: Any) -> Any:
        return torch.sym_min(number, high) if min(self._values(high - number)) < 0 else number

    def _is_declared(self, number: Any) -> bool:
        return type(number) is int or (
            isinstance(number, torch.SymInt)
            and _torch.expression(number).free_symbols <= self._declared.keys()
        )

    def _values(self, number: Any) -> list[int]:
        if isinstance(number, int):
            return [number]
        expr = sympy.sympify(_torch.expression(number).xreplace(self._declared))
        symbols = [symbol for symbol in self._domain.ranges if symbol in expr.free_symbols]
        # A size without a bound that takes part of a table ends where the table does.
        ends = [
            (sizes.low, sizes.opt, sizes.high or (_FAR if symbols[1:] else sizes.opt))
            for sizes in map(self._domain.ranges.__getitem__, symbols)
        ]
        values = []
        for point in itertools.product(*ends):
            try:
                values.append(int(evaluate(expr, dict(zip(symbols, point, strict=True)))))
            except (ZeroDivisionError, AssertionError):  # The model cannot take these sizes.
                continue
        return values or [0]


def _axes_taken(item: object) -> int:
    if item is None or item is ... or isinstance(item, bool):
        return 0
    is_mask = isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8)
    return item.dim() if isinstance(item, Tensor) and is_mask else 1
