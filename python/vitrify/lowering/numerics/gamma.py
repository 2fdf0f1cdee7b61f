"""The gamma function's family, by recurrences that lead to asymptotic series."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from vitrify._torch.aot import loop
from vitrify.lowering.numerics.iteration import elementwise

INF, NAN = math.inf, math.nan

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
"""Those of even index, from 2."""

_FAR = 10
"""From here on those terms reach float64's last digit."""

_EPSILON = 2.0**-52

_LARGE_SHAPE = 1e6
"""From here on one term of Temme's expansion is as exact as the sums, which grow long."""


def _polynomial(coefficients: Sequence[float], x: Tensor) -> Tensor:
    """From the constant term up."""
    return functools.reduce(lambda y, c: y * x + c, reversed(coefficients), torch.zeros_like(x))


def _is_pole(x: Tensor) -> Tensor:
    return (x <= 0) & (x == x.floor())


def _lgamma(x: Tensor) -> Tensor:
    near = (1 - x).where(x <= 0, x)
    steps = functools.reduce(torch.mul, (near + step for step in range(_FAR)))
    far = (near + _FAR).where(near < _FAR, near)
    terms = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]
    result = (far - 0.5) * (far.log() - 1) + _polynomial(terms, far**-2) / far
    result = result + (math.log(2 * math.pi) - 1) / 2 - steps.log().where(near < _FAR, 0)
    reflected = math.log(math.pi) - ((x - x.round()) * math.pi).sin().abs().log() - result
    return reflected.where(x <= 0, result).where(~x.isinf(), INF).where((x != 1) & (x != 2), 0)


def _digamma(x: Tensor) -> Tensor:
    near = (1 - x).where(x < 0, x)
    far, terms = near + _FAR, [b / (2 * k) for k, b in enumerate(_BERNOULLI, 1)]
    result = far.log() - 0.5 / far - _polynomial([0, *terms], far**-2)
    result = functools.reduce(torch.sub, (1 / (near + step) for step in range(_FAR)), result)
    reflected = (result - math.pi / (x.frac() * math.pi).tan()).where(~_is_pole(x), NAN)
    return reflected.where(x < 0, result.where(x != 0, -1 / x))


def _zeta(power: Tensor, start: Tensor) -> Tensor:
    """Hurwitz's, by Euler and Maclaurin."""
    is_undefined = (start < 0) & (power != power.floor())
    first = start.where(~_is_pole(start) & ~is_undefined, 1)

    def is_near(turn: Tensor, first: Tensor) -> Tensor:
        return (turn < 2 * _FAR) | (first + turn < 2 * _FAR)

    def add(turn: Tensor, total: Tensor, first: Tensor, power: Tensor) -> Sequence[Tensor]:
        return turn + 1, total + (first + turn) ** -power

    count, total = loop(
        lambda turn, _total, first, _power: is_near(turn, first).any(),
        add,
        (first.new_zeros(()), torch.zeros_like(first)),
        (first, power),
    )
    far = first + count
    term, tail = power / far, far / (power - 1) + 0.5
    for k, bernoulli in enumerate(_BERNOULLI, 1):
        tail = tail + term * (bernoulli / math.factorial(2 * k))
        term = term * (power + (2 * k - 1)) * (power + 2 * k) / far.square()
    last = far**-power
    total = (total + tail * last).where((last != 0) | far.isinf(), total)
    total = total.where(~is_undefined, NAN).where(~_is_pole(start), INF)
    return total.where(~(power < 1), NAN).where(power != 1, INF)


def _trigamma(x: Tensor) -> Tensor:
    near = (1 - x).where(x < 0.5, x)
    far = near + _FAR
    result = (_polynomial([1, *_BERNOULLI], far**-2) + 0.5 / far) / far
    result = functools.reduce(torch.add, ((near + step) ** -2 for step in range(_FAR)), result)
    # As in eager, rounding keeps the poles below zero finite.
    return ((math.pi / (x * math.pi).sin()).square() - result).where(x < 0.5, result)


def _polygamma(order: int, x: Tensor) -> Tensor:
    def derivative(x: Tensor) -> Tensor:
        factor = torch.full_like(x, order + 1)
        return _zeta(factor, x) * _lgamma(factor).exp() * (1 if order % 2 else -1)

    return elementwise({0: _digamma, 1: _trigamma}.get(order, derivative))(x)


def _mvlgamma(x: Tensor, dimension: int) -> Tensor:
    def total(x: Tensor) -> Tensor:
        halves = torch.arange(dimension, device=x.device, dtype=x.dtype) / 2
        constant = dimension * (dimension - 1) * math.log(math.pi) / 4
        return _lgamma(x[..., None] - halves).sum(-1) + constant

    return elementwise(total)(x)


def _smaller_tail(shape: Tensor, x: Tensor) -> Tensor:
    """The lower one by its series if x < shape + 1, and else the upper by a continued fraction."""

    def step(turn: Tensor, *state: Tensor) -> Sequence[Tensor]:
        total, term, c, d, is_open, shape, x = state
        numerator, denominator = -turn * (turn - shape), x + (2 * turn + 1) - shape
        d, c = 1 / (denominator + numerator * d), denominator + numerator / c
        term = term * x / (shape + turn)
        following = (total + term).where(x < shape + 1, total * c * d).where(is_open, total)
        return turn + 1, following, term, c, d, (following - total).abs() > 2 * _EPSILON * total

    d = 1 / (x + 1 - shape)
    total = (1 / shape).where(x < shape + 1, d)
    start = x.new_ones(()), total, 1 / shape, torch.full_like(x, INF), d, shape < _LARGE_SHAPE
    total = loop(lambda *state: state[5].any(), step, start, (shape, x))[1]
    return total * (shape * x.log() - x - _lgamma(shape)).exp()


def _incomplete(shape: Tensor, x: Tensor, is_upper: bool) -> Tensor:
    is_none, is_all = (x == 0) | (shape == INF), ((shape == 0) & (x > 0)) | (x == INF)
    is_plain = (shape > 0) & (x > 0) & ~is_none & ~is_all
    small = _smaller_tail(shape.where(is_plain, 1), x.where(is_plain, 1))
    result = small.where((x < shape + 1) != is_upper, 1 - small)

    sign, excess = (1 if is_upper else -1), ((x - shape) / shape).clamp(-0.05, 0.05)
    eta = excess * _polynomial([2 / (k + 2) for k in range(13)], -excess).sqrt()
    depth = eta * (shape / 2).sqrt()
    correction = _polynomial([-1 / 3, 1 / 12, -2 / 135, 1 / 864], eta) * (-depth.square()).exp()
    large = (sign * depth).erfc() / 2 + sign * correction * (2 * math.pi * shape).rsqrt()
    result = result.where(shape < _LARGE_SHAPE, large)
    edge = (is_all != is_upper).double().where((is_none != is_all) & (shape != x), NAN)
    return result.where(is_plain, edge).masked_fill((shape < 0) | (x < 0), NAN)


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "aten.lgamma": elementwise(_lgamma),
    "aten.digamma": elementwise(_digamma),
    "aten.polygamma": _polygamma,
    "aten.mvlgamma": _mvlgamma,
    "aten.special_zeta": elementwise(_zeta),
    "aten.igamma": elementwise(functools.partial(_incomplete, is_upper=False)),
    "aten.igammac": elementwise(functools.partial(_incomplete, is_upper=True)),
}
