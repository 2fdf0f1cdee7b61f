"""The normal distribution's tails and quantiles."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor, special

from vitrify.lowering.numerics.fitting import Fit, piecewise
from vitrify.lowering.numerics.iteration import elementwise

_ROOT_OF_TWO = math.sqrt(2)

_scaled_tail = piecewise(
    Fit(special.erfcx, 0, 3), Fit(special.erfcx, 3, math.inf, -1, lambda x: [1 / x])
)
_central_inverse = Fit(special.erfinv, 0, 0.5, 2, lambda x: [x])


def _quantile_at(depth: Tensor) -> Tensor:
    quantile: Tensor = special.ndtri((-depth.square() / 2).exp())
    return quantile


# The ends are where eager's own formulas change, and where the chance becomes subnormal.
_tail_inverse = piecewise(
    *(Fit(_quantile_at, low, high, -1, lambda x: [x]) for low, high in ((1.6, 8), (8, 37.6)))
)


def _erfcx(x: Tensor) -> Tensor:
    tail = _scaled_tail(x.abs())
    return (2 * x.square().exp() - tail).where(x < 0, tail)


def _log_ndtr(x: Tensor) -> Tensor:
    scaled = x / _ROOT_OF_TWO
    far = (_scaled_tail(-scaled) / 2).log() - scaled.square()
    return far.where(x < -1, (-scaled.erfc() / 2).log1p())


def _quantile(centred: Tensor, tail: Tensor) -> Tensor:
    """Of a chance p, given as both 2p - 1 and the smaller of p and 1 - p."""
    far = _tail_inverse((-2 * tail.log()).sqrt()).copysign(centred)
    return (_central_inverse(centred) * _ROOT_OF_TWO).where(centred.abs() <= 0.5, far)


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "aten.special_erfcx": elementwise(_erfcx),
    "aten.special_log_ndtr": elementwise(_log_ndtr),
    "aten.special_ndtri": elementwise(lambda p: _quantile(2 * p - 1, p.minimum(1 - p))),
    "aten.erfinv": elementwise(lambda x: _quantile(x, (1 - x.abs()) / 2) / _ROOT_OF_TWO),
}
