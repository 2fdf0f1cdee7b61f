"""Bessel's and Airy's functions."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, special

from vitrify.lowering.numerics.fitting import Fit, Function, piecewise
from vitrify.lowering.numerics.iteration import elementwise

INF = math.inf


def _decay(x: Tensor) -> list[Tensor]:
    return [x.rsqrt()]


def _waves(x: Tensor) -> list[Tensor]:
    return [x.cos() * x.rsqrt(), x.sin() * x.rsqrt()]


def _with_parity(function: Function, order: int) -> Function:
    return lambda x: function(x.abs()) * x.sign() if order else function(x.abs())


def _singular(order: int) -> Callable[[Tensor], list[Tensor]]:
    return lambda x: [1 / x, x * x.log()] if order else [torch.ones_like(x), x.log()]


def _first_kind(eager: Function, order: int) -> Function:
    near = Fit(eager, 0, 5, 2, lambda x: [x**order])
    return _with_parity(piecewise(near, Fit(eager, 5, INF, -1, _waves)), order)


def _second_kind(eager: Function, order: int) -> Function:
    near = Fit(eager, 0, 1, 2, _singular(order))
    fitted = piecewise(near, Fit(eager, 1, 5), Fit(eager, 5, INF, -1, _waves))
    return lambda x: fitted(x).where(x != 0, -INF)


def _scaled_modified_first_kind(eager: Function, order: int) -> Function:
    near = Fit(eager, 0, 8, 1, lambda x: [x**order])
    return _with_parity(piecewise(near, Fit(eager, 8, INF, -1, _decay)), order)


def _scaled_modified_second_kind(eager: Function, order: int) -> Function:
    near = Fit(eager, 0, 0.5, 2, lambda x: [each * x.exp() for each in _singular(order)(x)])
    fitted = piecewise(near, Fit(eager, 0.5, 2), Fit(eager, 2, INF, -1, _decay))
    return lambda x: fitted(x).where(x != 0, INF)


_i0e = _scaled_modified_first_kind(special.i0e, 0)
_i1e = _scaled_modified_first_kind(special.i1e, 1)
_k0e = _scaled_modified_second_kind(special.scaled_modified_bessel_k0, 0)
_k1e = _scaled_modified_second_kind(special.scaled_modified_bessel_k1, 1)


def i0(x: Tensor) -> Tensor:
    return _i0e(x) * x.abs().exp()


def _i1(x: Tensor) -> Tensor:
    return _i1e(x) * x.abs().exp()


def _airy_phase(x: Tensor) -> Tensor:
    return 2 * x * x.sqrt() / 3


_AIRY_NEAR, _AIRY_UNDERFLOW = 2.09, 103.8

_airy_right = piecewise(
    Fit(special.airy_ai, -_AIRY_NEAR, _AIRY_NEAR),
    Fit(
        special.airy_ai,
        _AIRY_NEAR,
        _AIRY_UNDERFLOW,
        -1.5,
        lambda x: [(-_airy_phase(x)).exp() * x**-0.25],
    ),
)
_airy_left = Fit(
    lambda x: special.airy_ai(-x),
    _AIRY_NEAR,
    INF,
    -1.5,
    lambda x: [wave(_airy_phase(x)) * x**-0.25 for wave in (torch.cos, torch.sin)],
)


def _airy(x: Tensor) -> Tensor:
    return _airy_left(-x).where(x < -_AIRY_NEAR, _airy_right(x)).where(x != INF, math.nan)


_FUNCTIONS: dict[str, Function] = {
    "i0": i0,
    "special_i1": _i1,
    "special_i0e": _i0e,
    "special_i1e": _i1e,
    "special_modified_bessel_i0": i0,
    "special_modified_bessel_i1": _i1,
    "special_modified_bessel_k0": lambda x: _k0e(x) * (-x).exp(),
    "special_modified_bessel_k1": lambda x: _k1e(x) * (-x).exp(),
    "special_scaled_modified_bessel_k0": _k0e,
    "special_scaled_modified_bessel_k1": _k1e,
    "special_bessel_j0": _first_kind(special.bessel_j0, 0),
    "special_bessel_j1": _first_kind(special.bessel_j1, 1),
    "special_bessel_y0": _second_kind(special.bessel_y0, 0),
    "special_bessel_y1": _second_kind(special.bessel_y1, 1),
    "special_spherical_bessel_j0": lambda x: (x.sin() / x).where(x != 0, 1).where(~x.isinf(), 0),
    "special_airy_ai": _airy,
}

DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    f"aten.{name}": elementwise(function) for name, function in _FUNCTIONS.items()
}
