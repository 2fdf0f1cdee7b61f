"""The operations on a float's exponent and its last place."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vitrify.lowering.numerics.iteration import as_tensors


def _split(x: Tensor) -> tuple[Tensor, Tensor]:
    exponent = (x.abs().log2().floor() + 1).nan_to_num(0, 0, 0)
    half = (exponent / 2).floor()  # Either factor alone could overflow.
    fraction = x * (-half).exp2() * (half - exponent).exp2()
    # Beside a power of two, the logarithm may round to the other side.
    excess = (fraction.abs() >= 1).double() - (fraction.abs() < 0.5).double()
    excess = excess.where(x.isfinite() & (x != 0), 0)
    return fraction * (-excess).exp2(), exponent + excess


def _frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    fraction, exponent = _split(x.double())
    return fraction.to(x.dtype), exponent.int()


def _nextafter(start: Tensor, goal: Tensor) -> Tensor:
    dtype, (x, goal) = as_tensors(start, goal)
    info, direction = torch.finfo(dtype), (goal - x).sign()
    fraction, exponent = _split(x)
    # Below a power of two the numbers lie twice as close.
    exponent = (exponent - 1).where(fraction * direction == -0.5, exponent).where(x != 0, -math.inf)
    step = (exponent - 1).clamp(min=math.log2(info.tiny)).exp2() * info.eps
    moved = (x + direction * step).where(~x.isinf(), x.clamp(info.min, info.max))
    moved = moved.copysign(x).where(x != 0, moved)
    return moved.where((x != goal) & ~goal.isnan(), goal).to(dtype)


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "aten.frexp": _frexp,
    "aten.nextafter": _nextafter,
}
