"""The benchmark's own logic, on engines whose answers and faults are known."""

import json
import math
import shutil
import signal
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
from fake_engines import (
    SHARERS,
    Caching,
    CachingReference,
    CachingSubject,
    CrashesLater,
    Peer,
    Refuses,
    Right,
    Spinner,
    StrictSubject,
    Subject,
    Variant,
    WrongLater,
)

from benchmarks import chart, machine
from benchmarks.catalog import MODELS
from benchmarks.comparison import Schedule, run_comparison
from benchmarks.engines import Case
from benchmarks.pools import SharingPool, StandingPool
from benchmarks.report import Report
from benchmarks.results import (
    Breakdown,
    Result,
    fastest_correct_peer,
    median_of_ratios,
    ratio_of_medians,
    relative_error,
)
from benchmarks.suites import ENGINES, SUITES
from vitrify.tools.sweep.worker import Worker, WorkerError

# A slice of no length is one call to warm up and one that is timed.
SCHEDULE = Schedule(rounds=3, slice_seconds=0)


def comparison(folder, *engines, reference=Right, pool=None, **settings):
    schedule = replace(SCHEDULE, **settings)
    # The engines leave their notes in the folder that the workload names.
    return run_comparison(
        Case(str(folder), threads=2), engines, schedule, folder, reference, pool=pool
    )


def starts(folder, engine):
    """How many processes the engine has had, and the state of its cache at each start."""
    words = (folder / f"{engine}.starts").read_text().split()
    return len(set(words[::2])), words[1::2]


def slices(folder, first_calls):
    return (folder / "calls").read_text().split()[first_calls::2]


def report_of(results, workload="model", suite="speed", batch=1, peaks="no probe"):
    workloads = {workload: results}
    return Report(SUITES[suite], list(results), 1, batch, False, SCHEDULE, peaks, workloads)


def everyone(speedup):
    peers = {
        name: Result(error=0.0, seconds=[0.05 * speedup], subject_speedup=speedup)
        for name in ("eager", "inductor", "onnxruntime", "openvino")
    }
    return peers | {"vitrify": Result(error=0.0, seconds=[0.05], weight_bytes=10**9)}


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


def test_a_peers_process_does_not_hold_vitrify(tmp_path):
    worker = Worker(tmp_path / "log", {}, timeout=60)
    try:
        worker.create(eval, "set(__import__('fake_engines') and __import__('sys').modules)")
        assert worker.call("intersection", ["vitrify", "benchmarks"]) == {"benchmarks"}
    finally:
        worker.close()


def test_a_worker_that_hangs_is_ended(tmp_path):
    worker = Worker(tmp_path / "log", {}, timeout=0.2)
    with pytest.raises(WorkerError, match=r"no answer in 0\.2 s"):
        worker.create(signal.pause)
    assert not Path(f"/proc/{worker.pid}").exists()


def test_engines_alternate_and_each_goes_first_in_turn(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "available_bytes", lambda: math.inf)
    results = comparison(tmp_path, Right, Subject, Peer)
    assert slices(tmp_path, first_calls=3) == [
        *("right", "vitrify", "peer"),
        *("vitrify", "peer", "right"),
        *("peer", "right", "vitrify"),
    ]
    assert all(result.correct and len(result.seconds) == 3 for result in results.values())
    peer, subject = results["peer"], results["vitrify"]
    assert peer.subject_speedup == peer.median_seconds / subject.median_seconds


def test_a_paired_schedule_compares_the_turns_of_each_round(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "available_bytes", lambda: math.inf)
    results = comparison(tmp_path, Subject, Variant, paired=True)
    variant, subject = results["vitrify-variant"], results["vitrify"]
    ratios = sorted(a / b for a, b in zip(variant.seconds, subject.seconds, strict=True))
    assert variant.subject_speedup == ratios[1]


def test_a_machine_that_slows_down_within_a_round_does_not_move_a_paired_ratio():
    ours = [[1.0, 1.0], [1.0, 1.0], [2.0, 2.0]]
    theirs = [[3.0], [6.0], [6.0]]
    assert median_of_ratios(theirs, ours) == 3
    assert ratio_of_medians(theirs, ours) == 6


def test_short_of_memory_the_subject_meets_each_peer_in_rounds_of_their_own(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "available_bytes", lambda: 0)
    results = comparison(tmp_path, Peer, Subject, WrongLater)
    calls = (tmp_path / "calls").read_text().split()
    assert "peer" not in calls[calls.index("wrong_later") :]
    assert [len(result.seconds) for result in results.values()] == [3, 6, 3]
    assert results["peer"].subject_speedup and results["wrong_later"].subject_speedup


def test_wrong_and_failing_engines_are_shown_as_such_and_do_not_stop_the_rest(tmp_path):
    results = comparison(tmp_path, WrongLater, Refuses, CrashesLater, Peer, Subject)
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
    results = comparison(tmp_path, StrictSubject)
    assert results["vitrify"].correct
    table = report_of(results).markdown()
    assert " no |" in table
    assert "did not compile fully: NotImplementedError: no such operation" in table


def test_a_variant_of_the_subject_is_compared_with_it_and_is_no_peer(tmp_path):
    results = comparison(tmp_path, Subject, Variant)
    assert fastest_correct_peer(results) is None
    assert f"{results['vitrify-variant'].subject_speedup:.2f} |" in report_of(results).markdown()


def test_a_warm_start_is_a_new_process_with_the_same_caches(tmp_path):
    result = comparison(tmp_path, CachingSubject, warm_start=True)["vitrify"]
    assert starts(tmp_path, "vitrify") == (2, ["cold", "warm"])
    assert result.correct and result.warm_first_call_seconds


def test_only_peers_reuse_their_caches_and_the_table_says_so(tmp_path):
    settings = {"reference": CachingReference, "reuse": True}
    first, second = (comparison(tmp_path, Caching, CachingSubject, **settings) for _ in range(2))
    assert starts(tmp_path, "caching") == (2, ["cold", "warm"])
    assert starts(tmp_path, "vitrify") == (2, ["cold", "cold"])
    assert [report_of(r).markdown().count("warm (") for r in (first, second)] == [0, 1]


def test_a_standing_pool_keeps_its_processes_and_replaces_one_that_dies(tmp_path):
    pool = StandingPool(tmp_path, threads=1, timeout=60)
    try:
        for _ in range(2):
            results = comparison(tmp_path, Caching, CrashesLater, reference=Caching, pool=pool)
            assert results["crashes_later"].failure == "died with SIGKILL"
            assert results["crashes_later"].error == 0
        assert starts(tmp_path, "caching") == (1, ["cold", "warm"])
    finally:
        pool.close()


def test_engines_that_share_are_dealt_out_among_a_process_for_each_thread(tmp_path):
    sharers = [type_.name for type_ in SHARERS]
    pool = SharingPool(tmp_path, threads=2, timeout=60, sharers=sharers)
    try:
        for _ in range(2):
            engines = CachingSubject, *SHARERS
            settings = {"overlaps": True, "enough_seconds": 0}
            results = comparison(
                tmp_path, *engines, reference=CachingSubject, pool=pool, **settings
            )
            assert all(r.correct and len(r.seconds) == 1 for r in results.values())
    finally:
        pool.close()
    first, second, third = (
        set((tmp_path / f"{n}.starts").read_text().split()[::2]) for n in sharers
    )
    assert len(first) == 1 and first == third != second


def lossy_report(workload, **engines):
    """Each engine is given as its time over float32's, and its error."""
    results = {"vitrify": Result(error=0.0, seconds=[1.0])}
    for name, (time, error) in engines.items():
        name = name if "-" in name else f"vitrify-{name}"
        results[name] = Result(error=error, tolerance=1, seconds=[time], subject_speedup=time)
    return report_of(results, workload, "schemes").markdown()


def test_a_scheme_is_judged_against_float32_by_its_workloads_target():
    table = lossy_report("llm_token", int8wo=(1 / 2.6, 0.01), int4wo=(1 / 3, 0.1), fp6=(0.1, 1.5))
    assert "2.60 (2.5 met)" in table and "3.00 (3.5 missed)" in table
    assert "wrong (" in table and "10.00" not in table
    assert "0.91 (0.93 missed)" in lossy_report("bert@4", int8dq=(1.1, 0.01))


def test_int8_is_compared_with_the_faster_of_its_peers():
    peers = {"onnxruntime-int8": (0.6, 0.01), "torchao-int8": (0.9, 0.01)}
    assert "1.20 onnxruntime-int8" in lossy_report("bert", int8dq=(0.5, 0.01), **peers)


def test_autoquant_is_compared_with_the_best_scheme_that_is_accurate():
    schemes = {"int8wo": (0.5, 1e-3), "int4wo": (0.25, 0.5)}
    assert "1.04 int8wo (1.05 met)" in lossy_report("vit", autoquant=(0.52, 1e-3), **schemes)
    assert "1.10 int8wo (1.05 missed)" in lossy_report("vit", autoquant=(0.55, 1e-3), **schemes)
    assert "0.50 int8wo (1.05 missed)" in lossy_report("vit", autoquant=(0.25, 0.5), **schemes)


def test_a_target_is_judged_only_against_all_peers_at_its_own_batch():
    assert "1.25x met" in report_of(everyone(1.3), "resnet50").markdown()
    assert "1.25x missed" in report_of(everyone(1.2), "resnet50").markdown()
    assert "target" not in report_of(everyone(1.3), "resnet50", batch=2).markdown()
    fewer = {name: result for name, result in everyone(1.3).items() if name != "openvino"}
    assert "target" not in report_of(fewer, "resnet50").markdown()


def test_a_token_is_compared_with_the_bandwidth():
    report = report_of(everyone(1), "llm_token", peaks=machine.Peaks(256, 100, 25))
    assert "20.0 GB/s, 80% of" in report.markdown()


def test_few_tasks_bound_what_many_cores_gain():
    # On one core these would take 2 s and 1 s; on 64, 2/64 s and 1 s.
    found = Breakdown.of(
        [(128, 1.0, False), (1, 1.0, False), (0, 0.0, False)], threads=2, wall=2.5, size=0
    )
    assert (found.steps, found.wide_share, found.prepare_seconds) == (3, 0.5, 0.5)
    assert found.speedup_bound == pytest.approx(3 / (1 + 2 / 64))
    together = Breakdown.of([(1, 1.0, False), (128, 1.0, True)], threads=2, wall=2.5, size=0)
    assert together.speedup_bound == pytest.approx(3)


@pytest.mark.parametrize("suite", SUITES.values(), ids=list(SUITES))
def test_a_suite_names_what_exists_and_can_report_a_failure(suite):
    assert {Case.split(label)[0] for label in suite.workloads} <= set(MODELS)
    assert set(suite.engines) <= set(ENGINES)
    results = {name: Result(failure="no luck") for name in suite.engines}
    report = report_of(results, suite.workloads[0], suite.name, suite.batch)
    assert "vitrify failed: no luck" in report.markdown()
    assert json.loads(report.json())["suite"] == suite.name


def test_the_chart_has_a_bar_in_proportion_for_each_result(tmp_path):
    reports = [
        report_of(everyone(9), "a<b"),
        report_of(everyone(2), "a<b"),
        report_of(everyone(0.5), "slow"),
        report_of({"vitrify": Result(failure="no luck")}, "broken"),
    ]
    files = [tmp_path / f"{number}.json" for number in range(len(reports))]
    for file, report in zip(files, reports, strict=True):
        file.write_text(report.json())
    chart.main([*map(str, files), f"--output={tmp_path / 'chart.svg'}"])
    picture = ElementTree.parse(tmp_path / "chart.svg")
    _, fast, slow = (float(bar.get("width")) for bar in picture.findall("{*}rect"))
    assert fast == 4 * slow
    labels = {text.text for text in picture.findall("{*}text")}
    assert {"a<b", "2.00x eager", "0.50x eager", "no result"} <= labels


def test_nothing_is_timed_without_a_reference(tmp_path):
    result = comparison(tmp_path, Peer, reference=Refuses)["peer"]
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
