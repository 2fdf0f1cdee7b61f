"""The tables that compare lossy engines with Vitrify in float32. Each has a row for each engine."""

import math
from collections.abc import Callable, Iterable

from benchmarks import lossy
from benchmarks.engines import Case
from benchmarks.lossy import variant
from benchmarks.results import SUBJECT, Result
from benchmarks.tables import NOTHING, Measurements, Results, layout, time_of
from vitrify import _core
from vitrify.options import Options

TOKEN_TARGETS = {
    variant("int8wo"): 2.5,
    variant("int4wo"): 3.5,
    variant("int4dq"): 3.5,
    variant("fp8wo"): 1.8,
    variant("fp6"): 1.8,
}
NEVER_SLOWER = 0.93
INT8_TARGET, INT8_TARGET_WITH_VNNI = 1.5, 2.3
AUTOQUANT_TARGET = 1.05
"""Its time over that of the best single scheme."""
MEMORY_TARGETS = dict(zip(lossy.OFFLOADED, (0.3, 0.2), strict=True))


def times(data: Measurements) -> str:
    title = "Median time of a call, in ms"
    return _by_engine(title, data, data.engines, lambda _, name, results: time_of(results[name]))


def speedups(data: Measurements) -> str:
    def cell(workload: str, engine: str, results: Results) -> str:
        if (speedup := _speedup(results[engine])) is None:
            return NOTHING
        target = _target(workload, engine)
        return f"{speedup:.2f}" + (_verdict(f"{target:g}", speedup >= target) if target else "")

    return _by_engine("Speed over Vitrify's in float32 (target)", data, _others(data), cell)


def accuracy(data: Measurements) -> str:
    def cell(_: str, engine: str, results: Results) -> str:
        return NOTHING if results[engine].error is None else f"{_sqnr(results[engine]):.1f}"

    title = "Signal over error against float32, in dB, with random weights"
    return _by_engine(title, data, _others(data), cell)


def beside_peers(data: Measurements) -> str:
    rivals = {
        variant("int8dq"): lossy.DYNAMIC_PEERS,
        **dict.fromkeys(lossy.WHOLE_INT8, (*lossy.DYNAMIC_PEERS, *lossy.STATIC_PEERS)),
        **dict.fromkeys(lossy.HALF_PRECISION, lossy.BFLOAT16_PEERS),
    }

    def cell(_: str, engine: str, results: Results) -> str:
        ours, peer = _speedup(results[engine]), _fastest(results, rivals[engine])
        return f"{ours / peer[0]:.2f} {peer[1]}" if ours and peer else NOTHING

    rows = [name for name in data.engines if set(rivals.get(name, ())) & set(data.engines)]
    return _by_engine("Speed over the fastest peer's of the same precision", data, rows, cell)


def autoquant(data: Measurements) -> str:
    bound = Options().min_sqnr

    def cell(_: str, engine: str, results: Results) -> str:
        if (ours := _speedup(results[engine])) is None:
            return NOTHING
        ran = (name for name in lossy.SINGLE_SCHEMES if name in results)
        single = _fastest(results, [name for name in ran if _sqnr(results[name]) >= bound])
        best, name = max(single or (0, ""), (1.0, "float32"))
        is_met = best / ours <= AUTOQUANT_TARGET and _sqnr(results[engine]) >= bound
        verdict = _verdict(f"{AUTOQUANT_TARGET:g}", is_met)
        return f"{best / ours:.2f} {name.removeprefix(variant(''))}{verdict}"

    title = f"Time over that of the fastest scheme above which keeps {bound:g} dB (target)"
    return _by_engine(title, data, {lossy.AUTOQUANT} & set(data.engines), cell)


def resident_memory(data: Measurements) -> str:
    def cell(_: str, engine: str, results: Results) -> str:
        ours, plain = results[engine], results[SUBJECT]
        if not (ours.correct and ours.resident_weight_bytes):
            return NOTHING
        share, target = ours.resident_weight_bytes / ours.weight_bytes, MEMORY_TARGETS[engine]
        return (
            f"{ours.resident_weight_bytes >> 20} of {ours.weight_bytes >> 20} MiB, {share:.1%}"
            f"{_verdict(f'{target:.0%}', share < target)}; "
            f"process {ours.resident_bytes >> 20} MiB against {plain.resident_bytes >> 20}"
        )

    title = "Resident memory of the weights, prepared ones included, beside float32's (target)"
    return _by_engine(title, data, [name for name in data.engines if name in MEMORY_TARGETS], cell)


TABLES = (times, speedups, beside_peers, autoquant, resident_memory, accuracy)


def _target(workload: str, engine: str) -> float | None:
    model, batch = Case.split(workload)
    if engine in lossy.HALF_PRECISION:
        return 1.0
    if model == "llm_token":
        return TOKEN_TARGETS.get(engine) if batch == 1 else None
    if engine == variant("int8dq") and model in ("pixart", "bert", "vit") and batch == 1:
        has_vnni = _core.host_instructions().get("int8", "pmaddwd") != "pmaddwd"
        return INT8_TARGET_WITH_VNNI if has_vnni else INT8_TARGET
    is_scheme = engine in (*lossy.SINGLE_SCHEMES, lossy.AUTOQUANT)
    return NEVER_SLOWER if is_scheme and model in ("pixart", "bert") else None


def _speedup(result: Result) -> float | None:
    return 1 / result.subject_speedup if result.correct and result.subject_speedup else None


def _fastest(results: Results, names: Iterable[str]) -> tuple[float, str] | None:
    found = ((_speedup(results[name]), name) for name in names if name in results)
    return max(((speedup, name) for speedup, name in found if speedup), default=None)


def _sqnr(result: Result) -> float:
    if result.error is None:
        return -math.inf
    return -20 * math.log10(result.error) if result.error else math.inf


def _verdict(target: str, is_met: bool) -> str:
    return f" ({target} {'met' if is_met else 'missed'})"


def _others(data: Measurements) -> list[str]:
    return [name for name in data.engines if name != SUBJECT]


def _by_engine(
    title: str,
    data: Measurements,
    engines: Iterable[str],
    cell: Callable[[str, str, Results], str],
) -> str:
    rows = list(engines)
    columns = {
        workload: [cell(workload, engine, results) for engine in rows]
        for workload, results in data.workloads.items()
    }
    return layout(title, {"engine": rows, **columns}) if rows else ""
