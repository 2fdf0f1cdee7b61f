"""Gives each engine a process, and a folder for its caches."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.engines import environment
from vitrify.tools.sweep.worker import Worker


class Objects:
    """What a worker holds in order to hold several objects, by name."""

    def __init__(self) -> None:
        self._held: dict[str, object] = {}

    def create(self, name: str, factory: Callable[..., object], *args: object) -> None:
        self._held.pop(name, None)
        self._held[name] = factory(*args)

    def call(self, name: str, method: str, *args: object) -> Any:
        return getattr(self._held[name], method)(*args)


class Proxy:
    """Stands for a worker, whose object lives in the `Objects` of another."""

    def __init__(self, worker: Worker, name: str) -> None:
        self._worker, self._name = worker, name

    def create(self, factory: Callable[..., object], *args: object) -> None:
        self._worker.call("create", self._name, factory, *args)

    def call(self, method: str, *args: object) -> Any:
        return self._worker.call("call", self._name, method, *args)


class WorkerPool:
    """Every worker is a new process. Its caches are empty, unless it is given others."""

    def __init__(self, folder: Path, threads: int, timeout: float) -> None:
        """Each engine's log is left in `folder`."""
        folder.mkdir(parents=True, exist_ok=True)
        for log in folder.glob("*.log"):
            log.unlink()
        self._folder, self._threads, self._timeout = folder, threads, timeout
        # Beside the logs, as the system's temporary folder may be held in memory.
        self._scratch = tempfile.TemporaryDirectory(dir=folder)
        self._workers: dict[str, Worker] = {}
        self._caches: dict[str, Path] = {}

    def empty_folder(self) -> Path:
        """It lasts as long as the pool."""
        return Path(tempfile.mkdtemp(dir=self._scratch.name))

    def process_of(self, name: str) -> str:
        return name

    def place(self, name: str, caches: Path | None = None) -> Worker | Proxy:
        """Where an engine is to live."""
        return self.spawn(name, caches)

    def spawn(self, name: str, caches: Path | None = None) -> Worker:
        self._end(name)
        self._caches[name] = (caches or self.empty_folder()).resolve()
        self._caches[name].mkdir(parents=True, exist_ok=True)
        variables = environment(self._threads, self._caches[name])
        self._workers[name] = Worker(self._folder / f"{name}.log", variables, self._timeout)
        return self._workers[name]

    def replace(self, name: str) -> Worker:
        """A new process that finds the caches as the last one left them."""
        self._end(name)
        return self.spawn(name, self._caches[name])

    def dismiss(self, name: str) -> None:
        self._end(name)

    def close(self) -> None:
        for name in list(self._workers):
            self._end(name)
        self._scratch.cleanup()

    def _end(self, name: str) -> None:
        if name in self._workers:
            self._workers.pop(name).close()


class StandingPool(WorkerPool):
    """Keeps each process for the next model, since imports take longer than a small model does.

    First calls are then not cold, and peak memory is not one model's.
    """

    def spawn(self, name: str, caches: Path | None = None) -> Worker:
        worker = self._workers.get(name)
        return worker if worker and worker.is_alive else super().spawn(name, caches)

    def dismiss(self, name: str) -> None:
        """The process waits, stopped, for the next model."""


class SharingPool(StandingPool):
    """Deals some engines out among a process for each thread, which then builds a model once."""

    def __init__(self, folder: Path, threads: int, timeout: float, sharers: Sequence[str]) -> None:
        super().__init__(folder, threads, timeout)
        self._processes = {name: f"shared-{i % threads}" for i, name in enumerate(sharers)}

    def process_of(self, name: str) -> str:
        return self._processes.get(name, name)

    def place(self, name: str, caches: Path | None = None) -> Worker | Proxy:
        if name not in self._processes:
            return self.spawn(name, caches)
        earlier = self._workers.get(self._processes[name])
        worker = self.spawn(self._processes[name])
        if worker is not earlier:
            worker.create(Objects)
        return Proxy(worker, name)
