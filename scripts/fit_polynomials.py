"""Derives the coefficients in src/codegen/math.cpp, and prints them with their relative errors.

Each fit is minimax, by Lawson's iteration: least squares, with the weights moved again and again
to where the error is greatest. Coefficients are rounded one at a time, lowest power first, and
the rest are fitted anew to make up for it.
"""

import math

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

POINTS = 2000
ITERATIONS = 300


def grid(low: float, high: float) -> Array:
    """Chebyshev's points, which crowd towards the ends as the extremes of the error do."""
    return (low + high) / 2 + (high - low) / 2 * np.cos(np.pi * (np.arange(POINTS) + 0.5) / POINTS)


def fit(
    name: str,
    z: Array,
    wanted: Array,
    degrees: tuple[int, int],
    known: tuple[float, ...] = (1.0,),
    dtype: type[np.floating] = np.float32,
) -> None:
    """Fits P(z) / Q(z) to `wanted`, where Q(0) is 1 and P starts with the `known` coefficients."""
    above = np.vander(z, degrees[0] + 1, increasing=True)
    below = np.vander(z, degrees[1] + 1, increasing=True)
    # P / wanted - Q is linear in the coefficients, and is Q times the relative error.
    columns = np.hstack([above / wanted[:, None], -below[:, 1:]])
    powers = [*range(degrees[0] + 1), *range(1, degrees[1] + 1)]
    values = np.zeros(len(powers))
    values[: len(known)] = known
    free = sorted(range(len(known), len(powers)), key=lambda index: powers[index])

    def denominator() -> Array:
        return np.asarray(1 + below[:, 1:] @ values[degrees[0] + 1 :])

    def error() -> Array:
        return np.asarray(np.abs((columns @ values - 1) / denominator()))

    while free:
        weights = np.ones(POINTS)
        for _ in range(ITERATIONS):
            rows = np.sqrt(weights) / denominator()
            system = columns[:, free] * rows[:, None]
            norms = np.linalg.norm(system, axis=0)
            values[free] += (
                np.linalg.lstsq(system / norms, (1 - columns @ values) * rows)[0] / norms
            )
            weights *= error()
            weights /= weights.max()
        rounded = free.pop(0)
        values[rounded] = dtype(values[rounded])

    print(f"{name}: relative error {error().max():.1e}")
    print("  P:", ", ".join(str(dtype(value)) for value in values[: degrees[0] + 1]))
    if degrees[1]:
        print("  Q: 1.0,", ", ".join(str(dtype(value)) for value in values[degrees[0] + 1 :]))


def main() -> None:
    r = grid(-0.3467, 0.3467)
    fit("exp(r)", r, np.exp(r), (5, 0))
    fit("expm1(r) / r", r, np.expm1(r) / r, (5, 0))
    f = grid(math.sqrt(0.5) - 1, math.sqrt(2) - 1)
    fit("log1p(f) / f", f, np.log1p(f) / f, (8, 0))
    x = grid(0, math.pi / 4)
    fit("sin(x) / x, in x^2", x * x, np.sin(x) / x, (3, 0))
    fit("cos(x), in x^2", x * x, np.cos(x), (4, 0), known=(1.0, -0.5))
    x = grid(0, 9)
    fit("tanh(x) / x, in x^2", x * x, np.tanh(x) / x, (4, 4))
    x = grid(0, 3.9)
    fit("erf(x) / x, in x^2", x * x, np.vectorize(math.erf)(x) / x, (5, 5), known=())
    x = grid(0, 10.2)
    fit("erfc(x) exp(x^2)", x, np.vectorize(math.erfc)(x) * np.exp(x * x), (4, 5))
    s = grid(0, 3 - 2 * math.sqrt(2))
    log2_ratio = 2 * np.arctanh(s) / math.log(2)
    fit("log2((1 + s) / (1 - s)) / s, in s^2", s * s, log2_ratio / s, (4, 0), (), np.float64)
    r = grid(-0.5, 0.5)
    fit("exp2(r)", r, np.exp2(r), (7, 0), dtype=np.float64)


if __name__ == "__main__":
    main()
