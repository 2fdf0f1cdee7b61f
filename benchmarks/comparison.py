"""Runs several engines on one workload: each one's cold first call, then alternating rounds."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from benchmarks import machine
from benchmarks.engines import Case, Eager, Engine, OnnxExport
from benchmarks.pools import Proxy, WorkerPool
from benchmarks.results import (
    SUBJECT,
    Result,
    is_peer,
    median_of_ratios,
    ratio_of_medians,
    relative_error,
)
from benchmarks.stopwatch import Stopwatch, TimeSlice
from vitrify.tools.sweep.rounds import interleave
from vitrify.tools.sweep.worker import Worker, WorkerError

# While it compiles, an engine may hold the weights, a folded copy and a packed one.
COPIES_OF_WEIGHTS = 3
# Libraries, activations and a compiler's processes.
OTHER_BYTES = 2 << 30
# An empty file, which says that the export beside it is whole.
EXPORTED = "exported"


@dataclass(frozen=True)
class Schedule:
    rounds: int = 5
    slice_seconds: float = 0.3
    timeout_seconds: float = 1800
    warm_start: bool = False
    """Whether each engine makes a second first call, in a new process with the same caches."""
    reuse: bool = False
    """Whether the peers' caches and the export to ONNX are kept from one run to the next."""
    overlaps: bool = False
    """Whether first calls are made side by side, which leaves their times meaningless."""
    enough_seconds: float | None = None
    """No further round starts once a workload's rounds have taken this long."""
    paired: bool = False
    """Whether times are compared round by round, and not as the medians of all calls."""


def run_comparison(
    case: Case,
    engines: Sequence[type[Engine]],
    schedule: Schedule,
    folder: Path,
    reference: type[Engine] = Eager,
    progress: Callable[[str], None] = lambda message: None,
    pool: WorkerPool | None = None,
) -> dict[str, Result]:
    """Returns a result for each engine. Without a `pool`, it leaves their logs in `folder`."""
    with contextlib.ExitStack() as cleanup:
        if pool is None:
            pool = WorkerPool(folder, case.threads, schedule.timeout_seconds)
            cleanup.callback(pool.close)
        comparison = _Comparison(case, schedule, folder, pool, progress)
        try:
            comparison.take_reference(reference)
        except WorkerError as error:
            return {e.name: Result(failure=f"no answer to check against: {error}") for e in engines}
        if reference not in engines:
            comparison.dismiss(reference.name)
        others = sorted((e for e in engines if e is not reference), key=lambda e: e.name != SUBJECT)
        if schedule.overlaps:
            comparison.enter_together(others)
        else:
            comparison.set_up_together(others)
            for engine in others:
                comparison.make_room()
                comparison.enter(engine)
        comparison.run_rounds()
        for name, result in comparison.results.items():
            if schedule.warm_start:
                result.overhead_seconds = comparison.ask(name, "overhead")
            if name == SUBJECT and not schedule.overlaps:
                result.breakdown = comparison.ask(name, "breakdown")
    return {engine.name: comparison.results[engine.name] for engine in engines}


class _Comparison:
    def __init__(
        self,
        case: Case,
        schedule: Schedule,
        folder: Path,
        pool: WorkerPool,
        progress: Callable[[str], None],
    ) -> None:
        self.case, self.schedule, self.pool, self.progress = case, schedule, pool, progress
        kept = folder / f"kept-{case.batch}-{'symbolic' if case.symbolic else 'static'}"
        self.files = kept if schedule.reuse else pool.empty_folder()
        self.files.mkdir(parents=True, exist_ok=True)
        self.reused = {path.name for path in self.files.iterdir()}
        self.results: dict[str, Result] = {}
        self.ready: dict[str, Worker | Proxy] = {}
        """Those that hold an engine which has not been called yet."""
        self.workers: dict[str, Worker | Proxy] = {}
        self.export: float | WorkerError | None = None
        self.exporting = threading.Lock()

    def take_reference(self, engine: type[Engine]) -> None:
        self.reference = self._first_call(engine)
        self.results[engine.name] = Result(first_call_seconds=self.reference.seconds[0])
        self._check(engine.name, self.reference)

    def set_up_together(self, engines: Sequence[type[Engine]]) -> None:
        """Imports, builds and exports side by side, where memory allows. Each uses one core."""
        jobs: list[Callable[[], object]] = [
            partial(self._set_up, engine) for engine in engines if not engine.reads_onnx
        ]
        if any(engine.reads_onnx for engine in engines):
            jobs.insert(0, self._export_seconds)
        if machine.available_bytes() < len(jobs) * self._bytes_for_an_engine():
            return
        with ThreadPoolExecutor(self.case.threads) as threads:
            for job in [threads.submit(job) for job in jobs]:
                with contextlib.suppress(WorkerError):  # `enter` meets it again, and reports it.
                    job.result()

    def enter_together(self, engines: Sequence[type[Engine]]) -> None:
        """Most of a first call is capture, which uses one core."""
        queues: dict[str, list[type[Engine]]] = {}
        for engine in engines:
            if not engine.times_kernels:
                queues.setdefault(self.pool.process_of(engine.name), []).append(engine)
        with ThreadPoolExecutor(self.case.threads) as threads:
            list(threads.map(lambda queue: list(map(self.enter, queue)), queues.values()))
        for engine in engines:
            if engine.times_kernels:
                self.enter(engine)

    def enter(self, engine: type[Engine]) -> None:
        name = engine.name
        cache = EXPORTED if engine.reads_onnx else name
        result = self.results[name] = Result(
            cold=cache not in self.reused, tolerance=engine.tolerance
        )
        try:
            export_seconds = self._export_seconds() if engine.reads_onnx else 0.0
            timed = self._first_call(engine)
            result.first_call_seconds = export_seconds + timed.seconds[0]
            self._check(name, timed)
            if self.schedule.warm_start:
                self._set_up(engine, self.pool.replace(name))
                timed = self._first_call(engine)
                result.warm_first_call_seconds = timed.seconds[0]
                result.warm_compilation = timed.compilation
                self._check(name, timed)
        except WorkerError as error:
            self.dismiss(name)
            if engine.fallback:
                self.enter(engine.fallback)
                self.results[name].not_fully_compiled = str(error)
            else:
                self.results[name] = Result(failure=str(error))

    def make_room(self) -> None:
        """If one more engine may not fit in memory, times the others so far and lets them go.

        The subject stays, so that it still alternates with every peer.
        """
        others = [name for name in self.workers if name != SUBJECT]
        if others and machine.available_bytes() < self._bytes_for_an_engine():
            self.run_rounds()
            for name in others:
                self.dismiss(name)

    def run_rounds(self) -> None:
        names = list(self.workers)
        slices: dict[str, list[list[float]]] = {name: [] for name in names}
        self.progress(f"{self.schedule.rounds} rounds of {', '.join(names)}")
        start, enough = time.monotonic(), self.schedule.enough_seconds
        for order in interleave(self.workers, self.schedule.rounds):
            for name in order:
                slices[name].append(self._take_slice(name))
            if enough is not None and time.monotonic() - start >= enough:
                break
        compare = median_of_ratios if self.schedule.paired else ratio_of_medians
        for name in self.workers:
            self.results[name].seconds += chain(*slices[name])
            if name != SUBJECT and SUBJECT in self.workers:
                self.results[name].subject_speedup = compare(slices[name], slices[SUBJECT])

    def ask(self, name: str, method: str) -> Any:
        """None if the engine has gone, or fails."""
        try:
            return self.workers[name].call(method) if name in self.workers else None
        except WorkerError as error:
            self.results[name].failure = str(error)
            return None

    def dismiss(self, name: str) -> None:
        self.workers.pop(name, None)
        self.pool.dismiss(name)

    def _bytes_for_an_engine(self) -> int:
        return COPIES_OF_WEIGHTS * self.reference.weight_bytes + OTHER_BYTES

    def _set_up(self, engine: type[Engine], worker: Worker | None = None) -> None:
        keeps_caches = self.schedule.reuse and is_peer(engine.name)
        caches = self.files / engine.name if keeps_caches else None
        home = worker or self.pool.place(engine.name, caches)
        home.create(Stopwatch, engine, self.case, self.files)
        self.ready[engine.name] = home

    def _first_call(self, engine: type[Engine]) -> TimeSlice:
        self.progress(f"first call of {engine.name}")
        if engine.name not in self.ready:
            self._set_up(engine)
        worker = self.workers[engine.name] = self.ready.pop(engine.name)
        timed: TimeSlice = worker.call("first_call")
        return timed

    def _export_seconds(self) -> float:
        with self.exporting:
            return self._export_once()

    def _export_once(self) -> float:
        """Exports to ONNX once, in a process that is gone before any engine reads the file."""
        finished = self.files / EXPORTED
        if self.export is None and finished.exists():
            self.export = 0.0
        if self.export is None:
            self.progress("export to ONNX")
            worker = self.pool.spawn("export")
            try:
                worker.create(OnnxExport, self.case, self.files)
                self.export = float(worker.call("export"))
                finished.touch()
            except WorkerError as error:
                self.export = WorkerError(f"export to ONNX: {error}")
            worker.close()
        if isinstance(self.export, WorkerError):
            raise self.export
        return self.export

    def _take_slice(self, name: str) -> list[float]:
        try:
            timed: TimeSlice = self.workers[name].call("repeat", self.schedule.slice_seconds)
        except WorkerError as error:
            self.results[name].failure = str(error)
            self.dismiss(name)
            return []
        self._check(name, timed)
        return timed.seconds

    def _check(self, name: str, timed: TimeSlice) -> None:
        result = self.results[name]
        result.error = max(result.error or 0.0, relative_error(timed.output, self.reference.output))
        result.peak_bytes = max(result.peak_bytes or 0, timed.peak_bytes)
        result.graphs, result.weight_bytes = timed.graphs, self.reference.weight_bytes
        result.resident_bytes = timed.resident_bytes
        result.resident_weight_bytes = timed.resident_weight_bytes
        result.compilation = result.compilation or timed.compilation
