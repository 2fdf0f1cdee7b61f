"""Orthogonal polynomials of any degree, by their recurrences."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from vitrify.lowering.numerics.iteration import as_tensors, largest, repeat

First = Callable[[Tensor], Tensor]
"""The polynomial of degree 1."""

Next = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""That of degree k + 1, from x, k, and those of the degrees k and k - 1."""

_HERMITE_OVERFLOW = {torch.float32: 128, torch.float64: 512}
"""Eager gives NaN for a higher degree."""


def _evaluate(first: First, following: Next, x: Any, degree: Any, name: str) -> Tensor:
    dtype, (x, degree) = as_tensors(x, degree)
    # In its own dtype it overflows where eager's does.
    x, degree = x.to(dtype), degree.trunc().where(degree.abs() < 2.0**63, -1)
    limit = _HERMITE_OVERFLOW[dtype] if "hermite" in name else math.inf
    x = 2 * x - 1 if name.startswith("shifted") else x

    def step(turn: Tensor, last: Tensor, before: Tensor, *fixed: Tensor) -> Sequence[Tensor]:
        x, degree = fixed
        return following(x, turn + 1, last, before).where(turn + 1 < degree, last), last

    count = largest(degree.where(degree <= limit, 0)) - 1
    result, _ = repeat(count, step, (first(x), torch.ones_like(x)), (x, degree))
    return result.where(degree > 0, (degree == 0).to(dtype)).masked_fill(degree > limit, math.nan)


def _chebyshev(x: Tensor, _: Tensor, last: Tensor, before: Tensor) -> Tensor:
    return 2 * x * last - before


_CHEBYSHEV: dict[str, First] = {
    "t": lambda x: x,
    "u": lambda x: 2 * x,
    "v": lambda x: 2 * x - 1,
    "w": lambda x: 2 * x + 1,
}

_FAMILIES: dict[str, tuple[First, Next]] = {
    **{
        f"{shift}chebyshev_polynomial_{kind}": (first, _chebyshev)
        for shift in ("", "shifted_")
        for kind, first in _CHEBYSHEV.items()
    },
    "hermite_polynomial_h": (lambda x: 2 * x, lambda x, k, p, q: 2 * x * p - 2 * k * q),
    "hermite_polynomial_he": (lambda x: x, lambda x, k, p, q: x * p - k * q),
    "laguerre_polynomial_l": (
        lambda x: 1 - x,
        lambda x, k, p, q: ((2 * k + (1 - x)) * p - k * q) / (k + 1),
    ),
    "legendre_polynomial_p": (
        lambda x: x,
        lambda x, k, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1),
    ),
}

DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    f"aten.special_{name}": functools.partial(_evaluate, *family, name=name)
    for name, family in _FAMILIES.items()
}
