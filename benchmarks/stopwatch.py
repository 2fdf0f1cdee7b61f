"""Times an engine from inside its worker, so that no message is part of a time."""

import math
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from benchmarks import machine
from benchmarks.engines import Case, Engine
from benchmarks.results import Breakdown, Compilation

# Waking threads and refilling the processor's caches takes a millisecond or two, which is lost in
# a call of this length.
LONG_CALL_SECONDS = 0.25


@dataclass(frozen=True)
class TimeSlice:
    seconds: list[float]
    output: NDArray[Any]
    peak_bytes: int
    graphs: int | None
    weight_bytes: int
    compilation: Compilation | None
    resident_bytes: int
    resident_weight_bytes: int | None


class Stopwatch:
    def __init__(self, engine: type[Engine], case: Case, folder: Path) -> None:
        self.engine = engine(case, folder)
        self._fastest = math.inf

    def first_call(self) -> TimeSlice:
        start = time.perf_counter()
        self.engine.compile()
        output = self.engine.run()
        return self._slice([time.perf_counter() - start], output)

    def repeat(self, duration: float) -> TimeSlice:
        """Calls the engine for `duration` seconds, and at least once."""
        if not LONG_CALL_SECONDS < self._fastest < math.inf:
            start = time.perf_counter()
            output = self.engine.run()
            taken = time.perf_counter() - start
            if self.engine.settles_at_once and taken > max(LONG_CALL_SECONDS, duration):
                self._fastest = min(self._fastest, taken)
                return self._slice([taken], output)
            del output
        seconds: list[float] = []
        end = time.perf_counter() + duration
        while True:
            start = time.perf_counter()
            output = self.engine.run()
            seconds.append(time.perf_counter() - start)
            if start + seconds[-1] >= end:
                self._fastest = min(self._fastest, *seconds)
                return self._slice(seconds, output)
            del output

    def breakdown(self) -> Breakdown | None:
        return self.engine.breakdown()

    def overhead(self) -> float | None:
        return self.engine.overhead()

    def _slice(self, seconds: list[float], output: ArrayLike) -> TimeSlice:
        peak, engine = machine.peak_resident_bytes(), self.engine
        facts = engine.graphs(), engine.weight_bytes, engine.compilation()
        resident = machine.resident_bytes(), engine.resident_weight_bytes()
        return TimeSlice(seconds, _as_array(output), peak, *facts, *resident)


def _as_array(output: Any) -> NDArray[Any]:
    """NumPy has no bfloat16."""
    is_bfloat16 = str(getattr(output, "dtype", "")).endswith("bfloat16")
    return np.asarray(output.float() if is_bfloat16 else output)
