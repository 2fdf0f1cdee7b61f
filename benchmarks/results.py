"""What is measured, and what follows from it."""

import math
import statistics
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

SUBJECT = "vitrify"
# Rounding in float32 stays well below this; a wrong formula or a narrower type does not.
TOLERANCE = 1e-4


def relative_error(actual: ArrayLike, expected: ArrayLike) -> float:
    """The norm of the difference over the norm of `expected`. NaN or another shape is infinite."""
    got, wanted = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    if got.shape != wanted.shape:
        return math.inf
    # Summed by hand: `linalg.norm` would wake BLAS's threads, to spin through the next turn.
    difference, size = (math.sqrt(np.square(x).sum()) for x in (got - wanted, wanted))
    if difference == 0:
        return 0.0
    return difference / size if size > 0 and math.isfinite(difference) else math.inf


@dataclass
class Result:
    """One engine on one workload."""

    failure: str | None = None
    first_call_seconds: float | None = None
    peak_bytes: int | None = None
    error: float | None = None
    """The worst relative error against eager, of the first call and the last of each turn."""
    graphs: int | None = None
    not_fully_compiled: str | None = None
    """Why the engine's fallback was measured in its place."""
    seconds: list[float] = field(default_factory=list)
    subject_speedup: float | None = None
    """How many times faster the subject was, in the rounds that the two shared."""

    @property
    def median_seconds(self) -> float | None:
        return statistics.median(self.seconds) if self.seconds and not self.failure else None

    @property
    def correct(self) -> bool:
        return not self.failure and self.error is not None and self.error <= TOLERANCE


def fastest_correct_peer(results: dict[str, Result]) -> tuple[str, float] | None:
    """The peer's name and the subject's speed-up over it. A wrong subject has no speed-up."""
    if SUBJECT not in results or not results[SUBJECT].correct:
        return None
    speedups = [
        (name, result.subject_speedup)
        for name, result in results.items()
        if result.correct and result.subject_speedup is not None
    ]
    return min(speedups, key=lambda pair: pair[1], default=None)
