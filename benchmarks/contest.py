"""Runs several engines on one workload: each one's cold first call, then alternating rounds."""

import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from benchmarks import machine
from benchmarks.engines import Case, Eager, Engine, OnnxExport, environment
from benchmarks.results import SUBJECT, Result, relative_error
from benchmarks.worker import Worker, WorkerError

# While it compiles, an engine may hold the weights, a folded copy and a packed one.
COPIES_OF_WEIGHTS = 3
# Libraries, activations and a compiler's processes.
OTHER_BYTES = 2 << 30


@dataclass(frozen=True)
class Schedule:
    rounds: int = 7
    turn_seconds: float = 0.5
    timeout_seconds: float = 1800


@dataclass(frozen=True)
class Turn:
    seconds: list[float]
    output: NDArray[Any]
    peak_bytes: int
    graphs: int | None
    weight_bytes: int


class Stopwatch:
    """Times an engine from inside its worker, so that no message is part of a time."""

    def __init__(self, engine: type[Engine], case: Case, folder: Path) -> None:
        self.engine = engine(case, folder)

    def first_call(self) -> Turn:
        start = time.perf_counter()
        self.engine.compile()
        output = self.engine.run()
        return self._turn([time.perf_counter() - start], output)

    def repeat(self, duration: float) -> Turn:
        self.engine.run()  # Wakes the threads, and refills the caches that another engine used.
        seconds: list[float] = []
        end = time.perf_counter() + duration
        while True:
            start = time.perf_counter()
            output = self.engine.run()
            seconds.append(time.perf_counter() - start)
            if start + seconds[-1] >= end:
                return self._turn(seconds, output)
            del output

    def _turn(self, seconds: list[float], output: ArrayLike) -> Turn:
        peak, engine = machine.peak_resident_bytes(), self.engine
        return Turn(seconds, np.asarray(output), peak, engine.graphs(), engine.weight_bytes)


def run_contest(
    case: Case,
    engines: Sequence[type[Engine]],
    schedule: Schedule,
    folder: Path,
    reference: type[Engine] = Eager,
    progress: Callable[[str], None] = lambda message: None,
) -> dict[str, Result]:
    """Returns a result for each engine, and leaves its log in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    for log in folder.glob("*.log"):
        log.unlink()
    with ExitStack() as cleanup:
        contest = _Contest(case, schedule, folder, cleanup, progress)
        try:
            contest.take_reference(reference)
        except WorkerError as error:
            return {e.name: Result(failure=f"no answer to check against: {error}") for e in engines}
        if reference not in engines:
            contest.dismiss(reference.name)
        for engine in sorted(engines, key=lambda engine: engine.name != SUBJECT):
            if engine is not reference:
                contest.make_room()
                contest.enter(engine)
        contest.run_rounds()
    return {engine.name: contest.results[engine.name] for engine in engines}


class _Contest:
    def __init__(
        self,
        case: Case,
        schedule: Schedule,
        folder: Path,
        cleanup: ExitStack,
        progress: Callable[[str], None],
    ) -> None:
        self.case, self.schedule, self.folder = case, schedule, folder
        self.cleanup, self.progress = cleanup, progress
        # Beside the logs, as the system's temporary folder may be held in memory.
        self.scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir=folder)))
        self.results: dict[str, Result] = {}
        self.workers: dict[str, Worker] = {}
        self.export: float | WorkerError | None = None

    def take_reference(self, engine: type[Engine]) -> None:
        self.reference = self._first_call(engine)
        self.results[engine.name] = Result(first_call_seconds=self.reference.seconds[0])
        self._check(engine.name, self.reference)

    def enter(self, engine: type[Engine]) -> None:
        try:
            export_seconds = self._export_seconds() if engine.reads_onnx else 0.0
            turn = self._first_call(engine)
        except WorkerError as error:
            self.dismiss(engine.name)
            if engine.fallback:
                self.enter(engine.fallback)
                self.results[engine.name].not_fully_compiled = str(error)
            else:
                self.results[engine.name] = Result(failure=str(error))
            return
        self.results[engine.name] = Result(first_call_seconds=export_seconds + turn.seconds[0])
        self._check(engine.name, turn)

    def make_room(self) -> None:
        """If one more engine may not fit in memory, times the peers so far and lets them go.

        The subject stays, so that it still alternates with every peer.
        """
        needed = COPIES_OF_WEIGHTS * self.reference.weight_bytes + OTHER_BYTES
        peers = [name for name in self.workers if name != SUBJECT]
        if peers and machine.available_bytes() < needed:
            self.run_rounds()
            for name in peers:
                self.dismiss(name)

    def run_rounds(self) -> None:
        names = list(self.workers)
        seconds: dict[str, list[float]] = {name: [] for name in names}
        for index in range(self.schedule.rounds if names else 0):
            self.progress(f"round {index + 1} of {self.schedule.rounds}")
            first = index % len(names)
            for name in names[first:] + names[:first]:
                if name in self.workers:
                    seconds[name] += self._take_turn(name)
        for name in self.workers:
            self.results[name].seconds += seconds[name]
            if name != SUBJECT and SUBJECT in self.workers:
                theirs, ours = (statistics.median(seconds[key]) for key in (name, SUBJECT))
                self.results[name].subject_speedup = theirs / ours

    def dismiss(self, name: str) -> None:
        if name in self.workers:
            self.workers.pop(name).close()

    def _start_worker(self, name: str) -> Worker:
        caches = Path(tempfile.mkdtemp(dir=self.scratch)).resolve()
        variables = environment(self.case.threads, caches)
        worker = Worker(self.folder / f"{name}.log", variables, self.schedule.timeout_seconds)
        self.cleanup.callback(worker.close)
        return worker

    def _first_call(self, engine: type[Engine]) -> Turn:
        self.progress(f"first call of {engine.name}")
        worker = self.workers[engine.name] = self._start_worker(engine.name)
        worker.create(Stopwatch, engine, self.case, self.scratch)
        turn: Turn = worker.call("first_call")
        return turn

    def _export_seconds(self) -> float:
        """Exports to ONNX once, in a process that is gone before any engine reads the file."""
        if self.export is None:
            self.progress("export to ONNX")
            worker = self._start_worker("export")
            try:
                worker.create(OnnxExport, self.case, self.scratch)
                self.export = float(worker.call("export"))
            except WorkerError as error:
                self.export = WorkerError(f"export to ONNX: {error}")
            worker.close()
        if isinstance(self.export, WorkerError):
            raise self.export
        return self.export

    def _take_turn(self, name: str) -> list[float]:
        try:
            turn: Turn = self.workers[name].call("repeat", self.schedule.turn_seconds)
        except WorkerError as error:
            self.results[name].failure = str(error)
            self.dismiss(name)
            return []
        self._check(name, turn)
        return turn.seconds

    def _check(self, name: str, turn: Turn) -> None:
        result = self.results[name]
        result.error = max(result.error or 0.0, relative_error(turn.output, self.reference.output))
        result.peak_bytes, result.graphs = turn.peak_bytes, turn.graphs
