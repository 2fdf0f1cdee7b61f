"""Engines whose answers and faults are known. Each worker imports this, so it avoids PyTorch."""

import math
import os
import signal
import threading
import time
from pathlib import Path

import numpy as np

from benchmarks import stopwatch
from benchmarks.engines import Engine

# The tests count calls, and after one that a busy machine had made long, there would be no warm-up.
stopwatch.LONG_CALL_SECONDS = math.inf


class Right(Engine):
    name = "right"
    calls = 0

    def compile(self):
        cache = Path(os.environ["VITRIFY_CACHE_DIR"])
        cache.mkdir()  # Fails unless the cache is this worker's own, and cold.

    def run(self):
        self.calls += 1
        with Path(self.case.workload, "calls").open("a") as calls:
            print(self.name, file=calls)
        return self.answer()

    def answer(self):
        return np.arange(4.0)


class Peer(Right):
    name = "peer"


class Subject(Right):
    name = "vitrify"


class WrongLater(Right):
    name = "wrong_later"

    def answer(self):
        return super().answer() * (1.01 if self.calls == 3 else 1)


class Refuses(Right):
    name = "refuses"

    def compile(self):
        raise RuntimeError("the wrapper") from NotImplementedError("no such operation\nmore")


class CrashesLater(Right):
    name = "crashes_later"

    def answer(self):
        if self.calls == 4:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().answer()


class StrictSubject(Refuses):
    name = "vitrify"
    fallback = Subject


class Variant(Right):
    name = "vitrify-variant"


class Caching(Right):
    """Notes its process, and whether it found its cache full."""

    name = "caching"

    def compile(self):
        cache = Path(os.environ["VITRIFY_CACHE_DIR"])
        with Path(self.case.workload, f"{self.name}.starts").open("a") as starts:
            print(os.getpid(), "warm" if cache.exists() else "cold", file=starts)
        cache.mkdir(exist_ok=True)


class CachingReference(Caching):
    name = "reference"


class CachingSubject(Caching):
    name = "vitrify"


class Spinner:
    def __init__(self):
        threading.Thread(target=self.hang, daemon=True).start()

    def hang(self):
        while True:
            time.sleep(0)

    def pid(self):
        return os.getpid()


class FirstSharer(Caching):
    name = "first"


class SecondSharer(Caching):
    name = "second"


class ThirdSharer(Caching):
    name = "third"


SHARERS = FirstSharer, SecondSharer, ThirdSharer
