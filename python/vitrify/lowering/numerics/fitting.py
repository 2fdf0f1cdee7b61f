"""Approximates one of PyTorch's own functions by Chebyshev series, fitted as it is first needed."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.polynomial import chebyshev
from torch import Tensor

from vitrify._torch.modes import unobserved

Function = Callable[[Tensor], Tensor]

_SAMPLES = 300
_DEGREES = range(6, 44, 3)
_GOOD_ENOUGH = 1e-14


@dataclass(frozen=True)
class Fit:
    """From `low` to `high`, `function` is a sum of `factors`, each times a series in x ** `power`.

    The factors take out what no polynomial follows: a pole, a logarithm, a decay or a wave.
    """

    function: Function
    low: float
    high: float
    power: float = 1
    factors: Callable[[Tensor], Sequence[Tensor]] = lambda x: [torch.ones_like(x)]

    def __call__(self, x: Tensor) -> Tensor:
        low, high = self._ends
        place = (x**self.power - (high + low) / 2) * (2 / (high - low))
        pairs = zip(self.factors(x), self._series, strict=True)
        return functools.reduce(torch.add, (factor * _sum(each, place) for factor, each in pairs))

    @property
    def _ends(self) -> list[float]:
        return sorted([self.low**self.power, self.high**self.power])

    @functools.cached_property
    def _series(self) -> list[list[float]]:
        low, high = self._ends
        shares = np.sin((np.arange(_SAMPLES) + 0.5) * (np.pi / 2 / _SAMPLES)) ** 2
        if self.low == 0:  # A factor may grow without bound there.
            shares = np.concatenate([shares, np.logspace(-60, -6, 20)])
        points = (low + shares * (high - low)) ** (1 / self.power)
        with unobserved():
            x = torch.from_numpy(points)
            values, factors = self.function(x).numpy(), torch.stack([*self.factors(x)], 1).numpy()
        scales = np.abs(factors).max(1)
        values, factors = values / scales, factors / scales[:, None]

        def fitted(degree: int) -> tuple[float, Any]:
            terms = factors[:, :, None] * chebyshev.chebvander(2 * shares - 1, degree)[:, None]
            terms = terms.reshape(len(values), -1)
            series = np.linalg.lstsq(terms, values, rcond=1e-15)[0]
            error = np.abs(terms @ series - values).max() / np.abs(values).max()
            return max(error, _GOOD_ENOUGH), series.reshape(-1, degree + 1).tolist()

        # The noise in eager's own values may keep the error above the aim.
        fits = list(map(fitted, _DEGREES))
        least = min(error for error, _ in fits)
        return list(next(series for error, series in fits if error <= 2 * least))


def _sum(series: Sequence[float], place: Tensor) -> Tensor:
    """Clenshaw's recurrence."""
    last: Any = series[-1]
    before: Any = 0.0
    twice = 2 * place
    for coefficient in reversed(series[1:-1]):
        last, before = twice * last - before + coefficient, last
    total: Tensor = place * last - before + series[0]
    return total


def piecewise(*fits: Fit) -> Function:
    """Each serves up to its `high`, and the last from there on."""

    def function(x: Tensor) -> Tensor:
        result = fits[-1](x)
        for fit in reversed(fits[:-1]):
            result = fit(x).where(x <= fit.high, result)
        return result

    return function
