"""`int(size * factor)` as an extent, to the last rounding of Python's floats."""

import functools

import numpy as np

from vitrify._core import Extent, Unsupported

LARGEST = 2**22
"""Each size is tried, and this many take some tens of milliseconds."""


def floor_of_product(size: Extent, factor: float, largest: int) -> Extent:
    """For a size from 0 to `largest`."""
    numerator, denominator, shortfalls = _formula(factor, largest)
    shortfall = Extent(0)
    for first, last in shortfalls:
        shortfall = shortfall.max((size + Extent(1 - first)).min(Extent(last + 1) + -size))
    return (size * Extent(numerator) + -shortfall.min(Extent(1))) // Extent(denominator)


@functools.cache
def _formula(factor: float, largest: int) -> tuple[int, int, list[tuple[int, int]]]:
    """A fraction, and the intervals in which a product that should be whole is rounded to less.

    So 10 * 0.7 is 7, and 90 * 0.7 is under 63. There is at most one for each power of two.
    """
    sizes = np.arange(1, max(largest, 1) + 1)
    wanted = np.floor(sizes * factor).astype(np.int64)
    best = int(np.argmax(wanted / sizes))
    numerator, denominator = int(wanted[best]), int(sizes[best])
    is_short = wanted != sizes * numerator // denominator
    is_whole = sizes * numerator % denominator == 0
    if not np.array_equal(wanted, (sizes * numerator - is_short) // denominator):
        raise Unsupported(f"a program cannot compute a size times {factor}")
    edges = np.flatnonzero(np.diff(is_short[is_whole], prepend=False, append=False))
    multiples = sizes[is_whole].tolist()
    intervals = [(multiples[first], multiples[end - 1]) for first, end in edges.reshape(-1, 2)]
    return numerator, denominator, intervals
