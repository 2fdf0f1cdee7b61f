"""Gives each setting a worker, and times as many together, in rounds, as memory holds."""

import importlib
import itertools
import shutil
import tempfile
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vitrify import options
from vitrify.tools.cli import UsageError
from vitrify.tools.sweep import verdict
from vitrify.tools.sweep.rounds import interleave
from vitrify.tools.sweep.rows import Conditions, Row, Setting, Subject
from vitrify.tools.sweep.worker import Worker, WorkerDied, WorkerError


@dataclass(frozen=True)
class Schedule:
    rounds: int
    seconds: float
    """Of timed calls for each setting, over all the rounds."""
    timeout: float
    """For each step of a setting."""


def _make_trial(subject: Subject, setting: Setting) -> object:
    """Runs in the worker, so that only that imports PyTorch."""
    return importlib.import_module("vitrify.tools.sweep.trial").Trial(subject, setting)


class Sweep:
    def __init__(self, subject: Subject, settings: Sequence[Setting], schedule: Schedule) -> None:
        self._subject, self._settings, self._schedule = subject, settings, schedule
        self.conditions = Conditions(subject.device, subject.drawing)
        self._rows: dict[Setting, Row] = {}
        self._workers: dict[Setting, Worker] = {}
        self._waiting = deque(settings)
        self._needs_all_memory: set[Setting] = set()
        self._lost_references: dict[int, str] = {}
        """By batch size, why there is no answer to compare with."""
        self._round_numbers = itertools.count()

    @property
    def rows(self) -> list[Row]:
        """Those that there are so far."""
        return [self._rows[setting] for setting in self._settings if setting in self._rows]

    def run(self, announce: Callable[[str], None]) -> None:
        """Calls `announce` before each step. Raises only `UsageError`, and leaves no process."""
        self._announce = announce
        with tempfile.TemporaryDirectory(prefix="vitrify-bench-") as name:
            self._folder = Path(name)
            try:
                for batch in dict.fromkeys(setting.batch_size for setting in self._settings):
                    self._write_reference(Setting(batch))
                while self._waiting:
                    setting = self._waiting.popleft()
                    self._make_room(setting)
                    self._start(setting)
                    if not self._waiting:
                        self._time()  # This may send a setting back to wait.
            finally:
                for setting in list(self._workers):
                    self._dismiss(setting)

    def _write_reference(self, eager: Setting) -> None:
        """In a process of its own, since it widens the model. Without it, no error is known."""
        self._announce(f"batch {eager.batch_size}, the answer in float32")
        try:
            outcome = self._spawn(eager).call("write_reference", self._reference(eager))
        except WorkerError as error:
            self._lost_references[eager.batch_size] = f"no answer in float32: {error}"
            self._reference(eager).unlink(missing_ok=True)
            return
        finally:
            self._dismiss(eager)
        if isinstance(outcome, UsageError):
            raise outcome
        self.conditions = outcome

    def _make_room(self, setting: Setting) -> None:
        """The best so far stays if it can, so that it is interleaved with each later setting."""
        if self._has_room_for(setting):
            return
        self._time()
        rows = [self._rows[each] for each in self._workers]
        best = verdict.choose(rows, options.parse(self._subject.options).min_sqnr)
        for other in [each for each in self._workers if each != best]:
            self._dismiss(other)
        if best and not self._has_room_for(setting):
            self._dismiss(best)

    def _has_room_for(self, setting: Setting) -> bool:
        if self._workers and not self._needs_all_memory.isdisjoint([setting, *self._workers]):
            return False
        return all(self._ask(each, "has_room") for each in list(self._workers)[-1:])

    def _start(self, setting: Setting) -> None:
        self._announce(f"{setting}, first calls")
        try:
            row: Row = self._spawn(setting).call("start", self._reference(setting))
        except WorkerError as error:
            self._fail(setting, error)
            return
        if not row.measured:
            self._dismiss(setting)
        elif reason := self._lost_references.get(setting.batch_size):
            row = replace(row, note="; ".join(filter(None, (row.note, reason))))
        self._rows[setting] = row

    def _time(self) -> None:
        found = (self._rows[setting].measured for setting in self._workers)
        if all(each and each.rounds for each in found):
            return
        count, seconds = self._schedule.rounds, self._schedule.seconds
        for position, order in enumerate(interleave(self._workers, count), 1):
            self._announce(f"round {position} of {count}")
            number = next(self._round_numbers)
            for setting in order:
                row = self._rows[setting]
                if row.measured and (timed := self._ask(setting, "repeat", seconds / count)):
                    measured = row.measured.with_round(number, *timed)
                    self._rows[setting] = replace(row, measured=measured)

    def _ask(self, setting: Setting, method: str, *args: object) -> Any:
        """None if the worker fails."""
        try:
            return self._workers[setting].call(method, *args)
        except WorkerError as error:
            self._fail(setting, error)
            return None

    def _fail(self, setting: Setting, error: WorkerError) -> None:
        """A setting that the others may have left too little memory gets another try, alone."""
        note = str(error)
        if isinstance(error, WorkerDied) and error.was_killed:
            note = "the process was killed, perhaps for lack of memory"
        elif isinstance(error, WorkerDied):
            lines = (self._home(setting) / "log").read_text(errors="replace").strip().splitlines()
            note = f"the process {error}" + (f", after: {lines[-1]}" if lines else "")
        self._rows[setting] = Row(setting, note=note)
        self._dismiss(setting)
        if self._workers and "memory" in note.lower():
            self._needs_all_memory.add(setting)
            self._waiting.append(setting)

    def _spawn(self, setting: Setting) -> Worker:
        home = self._home(setting)
        home.mkdir()
        # With an empty cache, every first call is a cold one.
        worker = Worker(home / "log", {"VITRIFY_CACHE_DIR": str(home)}, self._schedule.timeout)
        self._workers[setting] = worker
        worker.create(_make_trial, self._subject, setting)
        return worker

    def _dismiss(self, setting: Setting) -> None:
        if worker := self._workers.pop(setting, None):
            worker.close()
        shutil.rmtree(self._home(setting), ignore_errors=True)

    def _home(self, setting: Setting) -> Path:
        return self._folder / "-".join(map(str, vars(setting).values()))

    def _reference(self, setting: Setting) -> Path:
        return self._folder / f"reference-{setting.batch_size}"
