"""The benchmark's own logic, on engines whose answers and faults are known."""

import json
import math
import os
import shutil
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from benchmarks import machine
from benchmarks.contest import Schedule, run_contest
from benchmarks.engines import Case, Engine
from benchmarks.report import Report
from benchmarks.results import Result, fastest_correct_peer, relative_error
from benchmarks.worker import Worker, WorkerError

# A turn of no length is one call to warm up and one that is timed.
SCHEDULE = Schedule(rounds=3, turn_seconds=0)


class Right(Engine):
    name = "right"
    calls = 0

    def compile(self):
        cache = Path(os.environ["VITRIFY_CACHE_DIR"])
        cache.mkdir()  # Fails unless the cache is this worker's own, and cold.

    def run(self):
        self.calls += 1
        with (self.folder.parent / "calls").open("a") as calls:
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


class Spinner:
    def __init__(self):
        threading.Thread(target=self.hang, daemon=True).start()

    def hang(self):
        while True:
            time.sleep(0)

    def pid(self):
        return os.getpid()


def contest(folder, *engines, reference=Right):
    return run_contest(Case("none", threads=1), engines, SCHEDULE, folder, reference)


def turns(folder, first_calls):
    return (folder / "calls").read_text().split()[first_calls::2]


def report_of(results):
    return Report(list(results), 1, 1, False, SCHEDULE, "no probe", {"model": results})


def test_every_thread_of_a_worker_is_stopped_between_calls(tmp_path):
    worker = Worker(tmp_path / "log", {}, timeout=60)
    try:
        worker.create(Spinner)
        for _ in range(3):
            assert worker.call("pid") == worker.pid
            threads = list(Path(f"/proc/{worker.pid}/task").glob("*/status"))
            assert len(threads) > 1
            assert all("T (stopped)" in thread.read_text() for thread in threads)
    finally:
        worker.close()
    assert not Path(f"/proc/{worker.pid}").exists()


def test_a_worker_that_hangs_is_ended(tmp_path):
    worker = Worker(tmp_path / "log", {}, timeout=0.2)
    with pytest.raises(WorkerError, match=r"no answer in 0\.2 s"):
        worker.create(signal.pause)
    assert not Path(f"/proc/{worker.pid}").exists()


def test_engines_alternate_and_each_goes_first_in_turn(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "available_bytes", lambda: math.inf)
    results = contest(tmp_path, Right, Subject, Peer)
    assert turns(tmp_path, first_calls=3) == [
        *("right", "vitrify", "peer"),
        *("vitrify", "peer", "right"),
        *("peer", "right", "vitrify"),
    ]
    assert all(result.correct and len(result.seconds) == 3 for result in results.values())
    peer, subject = results["peer"], results["vitrify"]
    assert peer.subject_speedup == peer.median_seconds / subject.median_seconds


def test_short_of_memory_the_subject_meets_each_peer_in_rounds_of_their_own(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "available_bytes", lambda: 0)
    results = contest(tmp_path, Peer, Subject, WrongLater)
    calls = (tmp_path / "calls").read_text().split()
    assert "peer" not in calls[calls.index("wrong_later") :]
    assert [len(result.seconds) for result in results.values()] == [3, 6, 3]
    assert results["peer"].subject_speedup and results["wrong_later"].subject_speedup


def test_wrong_and_failing_engines_are_shown_as_such_and_do_not_stop_the_rest(tmp_path):
    results = contest(tmp_path, WrongLater, Refuses, CrashesLater, Peer, Subject)
    assert [name for name, result in results.items() if result.correct] == ["peer", "vitrify"]
    assert results["wrong_later"].error == pytest.approx(0.01)
    assert results["refuses"].failure == "NotImplementedError: no such operation"
    assert "the wrapper" in (tmp_path / "refuses.log").read_text()
    assert fastest_correct_peer(results)[0] == "peer"
    table = report_of(results).markdown()
    assert "wrong (" in table
    assert "failed: died with SIGKILL" in table
    assert "model: refuses failed: NotImplementedError: no such operation" in table


def test_a_model_that_does_not_compile_fully_is_timed_and_marked(tmp_path):
    results = contest(tmp_path, StrictSubject)
    assert results["vitrify"].correct
    table = report_of(results).markdown()
    assert " no |" in table
    assert "did not compile fully: NotImplementedError: no such operation" in table


def test_nothing_is_timed_without_a_reference(tmp_path):
    result = contest(tmp_path, Peer, reference=Refuses)["peer"]
    assert result.failure.startswith("no answer to check against")
    assert not result.seconds


def test_the_ratio_is_to_the_fastest_peer_that_is_correct():
    results = {
        "slow": Result(error=0.0, seconds=[4.0], subject_speedup=4.0),
        "fast": Result(error=1e-6, seconds=[2.0], subject_speedup=2.0),
        "wrong": Result(error=math.inf, seconds=[0.5], subject_speedup=0.5),
        "vitrify": Result(error=1e-6, seconds=[1.0]),
    }
    assert "2.00x fast" in report_of(results).markdown()
    data = json.loads(report_of(results).json())["workloads"]["model"]
    assert (data["fastest_correct_peer"], data["speedup"]) == ("fast", 2.0)
    assert data["engines"]["wrong"]["correct"] is False

    results["vitrify"].error = 1e-3
    assert fastest_correct_peer(results) is None


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([3, 4], [3, 4], 0),
        ([3, 5], [3, 4], 0.2),
        ([3, math.nan], [3, 4], math.inf),
        ([[3, 4]], [3, 4], math.inf),
        ([0], [0], 0),
        ([1], [0], math.inf),
    ],
)
def test_relative_error(actual, expected, error):
    assert relative_error(actual, expected) == error


@pytest.mark.skipif(not shutil.which("c++"), reason="the probe is built for the host when it runs")
def test_the_probe_uses_the_widest_vectors():
    flags = Path("/proc/cpuinfo").read_text().split()
    peaks = machine.measure_peaks(threads=2)
    assert peaks.vector_bits == (512 if "avx512f" in flags else 256 if "avx" in flags else 128)
    assert 0 < peaks.gflops < math.inf
    assert 0 < peaks.read_gb_per_second < math.inf


def test_without_a_compiler_the_probe_says_why(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "no-such-compiler" in machine.measure_peaks(threads=1)
