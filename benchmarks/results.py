"""What is measured, and what follows from it."""

import heapq
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
from numpy.typing import ArrayLike

SUBJECT = "vitrify"
# Rounding in float32 stays well below this; a wrong formula or a narrower type does not.
TOLERANCE = 1e-4
MANY_CORES = 64

Slices = Sequence[Sequence[float]]
"""The seconds of an engine's calls, in each round."""


def is_peer(engine: str) -> bool:
    """The others are the subject, and its variants such as "vitrify-symbolic"."""
    return not engine.startswith(SUBJECT)


def relative_error(actual: ArrayLike, expected: ArrayLike) -> float:
    """The norm of the difference over the norm of `expected`. NaN or another shape is infinite."""
    got, wanted = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    if got.shape != wanted.shape:
        return math.inf
    # Summed by hand: `linalg.norm` would wake BLAS's threads, to spin through the next slice.
    difference, size = (math.sqrt(np.square(x).sum()) for x in (got - wanted, wanted))
    if difference == 0:
        return 0.0
    return difference / size if size > 0 and math.isfinite(difference) else math.inf


@dataclass(frozen=True)
class Compilation:
    """What the subject did to a model once PyTorch had captured it."""

    seconds: float
    core_seconds: float
    """The part of that which follows lowering."""
    kernels: int
    kernels_compiled: int


@dataclass(frozen=True)
class Breakdown:
    """One call of the subject, for which it prepared its weights anew."""

    prepare_seconds: float
    prepared_bytes: int
    steps: int
    wide_share: float
    """The share of the steps' time in those that have a task for each of `MANY_CORES`."""
    speedup_bound: float
    """What that many cores would gain over one, if task counts were the only limit."""

    @staticmethod
    def of(
        steps: Sequence[tuple[int, float, bool]], threads: int, wall: float, size: int
    ) -> "Breakdown":
        """`steps` has each one's tasks, its seconds on `threads`, and whether it may run beside the
        one before. `wall` is the whole call."""

        def on(cores: int) -> float:
            """Each task goes to the core that is free first."""
            free = [0.0] * cores
            for tasks, seconds, joins in steps:
                free = free if joins else [max(free)] * cores
                for _ in range(tasks):
                    heapq.heapreplace(free, free[0] + seconds / math.ceil(tasks / threads))
            return max(free)

        total = sum(seconds for _, seconds, _ in steps)
        wide = sum(seconds for tasks, seconds, _ in steps if tasks >= MANY_CORES)
        return Breakdown(wall - total, size, len(steps), wide / total, on(1) / on(MANY_CORES))


@dataclass
class Result:
    """One engine on one workload."""

    failure: str | None = None
    first_call_seconds: float | None = None
    cold: bool = True
    """Whether that call found its caches empty."""
    warm_first_call_seconds: float | None = None
    peak_bytes: int | None = None
    resident_bytes: int = 0
    """What the engine's process held after its last call."""
    weight_bytes: int = 0
    resident_weight_bytes: int | None = None
    compilation: Compilation | None = None
    warm_compilation: Compilation | None = None
    breakdown: Breakdown | None = None
    overhead_seconds: float | None = None
    error: float | None = None
    """The worst relative error against the reference, of the first call and each slice's last."""
    tolerance: float = TOLERANCE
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
        return not self.failure and self.error is not None and self.error <= self.tolerance


def ratio_of_medians(theirs: Slices, ours: Slices) -> float:
    return statistics.median(chain(*theirs)) / statistics.median(chain(*ours))


def median_of_ratios(theirs: Slices, ours: Slices) -> float:
    """Compares each round's slices, so that a machine whose speed drifts affects both alike."""
    return statistics.median(ratio_of_medians([a], [b]) for a, b in zip(theirs, ours, strict=True))


def fastest_correct_peer(results: Mapping[str, Result]) -> tuple[str, float] | None:
    """The peer's name and the subject's speed-up over it. A wrong subject has no speed-up."""
    if SUBJECT not in results or not results[SUBJECT].correct:
        return None
    speedups = [
        (name, result.subject_speedup)
        for name, result in results.items()
        if is_peer(name) and result.correct and result.subject_speedup is not None
    ]
    return min(speedups, key=lambda pair: pair[1], default=None)
