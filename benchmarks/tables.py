"""The tables that a report can show. Each has a row for each workload."""

import statistics
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from benchmarks import machine
from benchmarks.results import (
    MANY_CORES,
    SUBJECT,
    TOLERANCE,
    Breakdown,
    Compilation,
    Result,
    fastest_correct_peer,
    is_peer,
)

# A cell holds the start of a failure's reason. The notes under the tables hold all of it.
REASON_WIDTH = 28
NOTHING = "-"
READS_EACH_WEIGHT_ONCE = "llm_token"


@dataclass(frozen=True)
class Measurements:
    engines: Sequence[str]
    workloads: Mapping[str, Mapping[str, Result]]
    peaks: machine.Peaks | str
    targets: Mapping[str, float]


Results = Mapping[str, Result]
Columns = dict[str, list[str]]
Table = Callable[[Measurements], str]
"""Gives Markdown, which is empty if the engines that it needs did not run."""


def times(data: Measurements) -> str:
    columns = _for_each_engine(data, time_of)
    if SUBJECT in data.engines:
        if any(map(is_peer, data.engines)):
            columns["speed-up over the fastest correct peer"] = _column(data, _speedup)
        if data.targets:
            columns["target"] = [
                _verdict(data.targets.get(name), results)
                for name, results in data.workloads.items()
            ]
        columns |= _of_subject(data, {"fully compiled": _coverage})
    return _layout("Median time of a call, in ms", data, columns)


def summary(data: Measurements) -> str:
    peers = {name: fastest_correct_peer(results) for name, results in data.workloads.items()}
    speedups = {name: peer[1] for name, peer in peers.items() if peer}
    if not speedups:
        return ""
    least = min(speedups, key=speedups.__getitem__)
    return (
        f"Faster than every correct peer on {sum(s > 1 for s in speedups.values())} of "
        f"{len(peers)}. Geometric mean {statistics.geometric_mean(speedups.values()):.2f}x; "
        f"least {speedups[least]:.2f}x, on {least}."
    )


def bandwidth(data: Measurements) -> str:
    result = data.workloads.get(READS_EACH_WEIGHT_ONCE, {}).get(SUBJECT)
    if not (result and result.correct and result.median_seconds) or isinstance(data.peaks, str):
        return ""
    rate = result.weight_bytes / result.median_seconds / 1e9
    share = rate / data.peaks.read_gb_per_second
    return (
        f"{READS_EACH_WEIGHT_ONCE} reads its weights at {rate:.1f} GB/s, {share:.0%} of the "
        "memory's bandwidth."
    )


def variants(data: Measurements) -> str:
    columns = _for_each_engine(data, lambda r: _number(r.correct and r.subject_speedup, ".2f"))
    columns = {name: cells for name, cells in columns.items() if name.startswith(f"{SUBJECT}-")}
    return _layout(f"Time over that of {SUBJECT}", data, columns)


def first_calls(data: Measurements) -> str:
    def seconds(result: Result) -> str:
        time = _number(result.first_call_seconds, ".1f")
        return time if result.cold else f"warm ({time})"

    columns = _for_each_engine(data, seconds)
    columns |= _against_inductor(data, lambda r: r.first_call_seconds if r.cold else None)
    return _layout("First call with empty caches, in s, with any export to ONNX", data, columns)


def warm_first_calls(data: Measurements) -> str:
    def compiled(result: Result) -> str | None:
        return str(warm.kernels_compiled) if (warm := result.warm_compilation) else None

    columns = _for_each_engine(data, lambda r: _number(r.warm_first_call_seconds, ".1f"))
    columns |= _against_inductor(data, lambda r: r.warm_first_call_seconds)
    columns |= _of_subject(data, {"kernels compiled": compiled})
    return _layout("First call of a new process with full caches, in s", data, columns)


def start_ratios(data: Measurements) -> str:
    def ratio(one: str, other: str, field: str) -> list[str]:
        pairs = [
            [getattr(r[name], field) for name in (one, other)] for r in data.workloads.values()
        ]
        ratios = [a / b if a and b else None for a, b in pairs]
        mean = statistics.geometric_mean(filter(None, ratios)) if all(ratios) else None
        return [_number(each, ".2f") for each in (*ratios, mean)]

    comparisons = (
        ("inductor", f"{SUBJECT}.compile", "cold", "first_call_seconds"),
        ("inductor", f"{SUBJECT}.compile", "cached", "warm_first_call_seconds"),
        (SUBJECT, "dynamo", "cached", "warm_first_call_seconds"),
    )
    columns = {
        f"{one} / {other}, {state}": ratio(one, other, field)
        for one, other, state, field in comparisons
        if {one, other} <= set(data.engines)
    }
    rows = {"workload": [*data.workloads, "geometric mean"]}
    return layout("Ratios of first calls", rows | columns) if columns else ""


def overheads(data: Measurements) -> str:
    columns = _for_each_engine(data, lambda r: _number((r.overhead_seconds or 0) * 1e6, ".0f"))
    ours = {name: column for name, column in columns.items() if not is_peer(name)}
    return _layout("Time outside kernels in a call, in microseconds", data, ours)


def own_share(data: Measurements) -> str:
    cells: dict[str, Callable[[Compilation, Breakdown], str]] = {
        "in all": lambda work, call: f"{work.seconds + call.prepare_seconds:.2f}",
        "lowering": lambda work, _: f"{work.seconds - work.core_seconds:.2f}",
        "planning and code": lambda work, _: f"{work.core_seconds:.2f}",
        "preparing weights": lambda _, call: f"{call.prepare_seconds:.2f}",
        "kernels": lambda work, _: str(work.kernels),
    }
    title = "Vitrify's own share of the cold first call, after capture, in s"
    return _layout(title, data, _of_details(data, cells))


def tasks(data: Measurements) -> str:
    cells: dict[str, Callable[[Compilation, Breakdown], str]] = {
        "steps": lambda _, call: str(call.steps),
        f"time in steps of {MANY_CORES} tasks or more": lambda _, call: f"{call.wide_share:.0%}",
        "bound": lambda _, call: f"{call.speedup_bound:.0f}x",
    }
    title = f"Task counts, and the most that they let {MANY_CORES} cores gain over one"
    return _layout(title, data, _of_details(data, cells))


def memory(data: Measurements) -> str:
    columns = _for_each_engine(data, lambda r: str(r.peak_bytes >> 20) if r.peak_bytes else NOTHING)
    columns |= _against_inductor(data, lambda r: r.peak_bytes)
    columns |= _of_subject(data, {"model's weights": lambda r: str(r.weight_bytes >> 20)})
    columns |= _of_details(data, {"prepared": lambda _, call: str(call.prepared_bytes >> 20)})
    return _layout("Peak memory of the engine's process, in MiB", data, columns)


def errors(data: Measurements) -> str:
    columns = _for_each_engine(data, lambda r: NOTHING if r.error is None else f"{r.error:.1e}")
    return _layout(f"Relative error against eager; above {TOLERANCE:.0e} is wrong", data, columns)


def _column(data: Measurements, cell: Callable[[Results], str]) -> list[str]:
    return list(map(cell, data.workloads.values()))


def _for_each_engine(data: Measurements, cell: Callable[[Result], str]) -> Columns:
    return {name: [cell(r[name]) for r in data.workloads.values()] for name in data.engines}


def _against_inductor(data: Measurements, value: Callable[[Result], float | None]) -> Columns:
    def ratio(results: Results) -> str:
        ours, theirs = value(results[SUBJECT]), value(results["inductor"])
        return f"{ours / theirs:.2f}" if ours and theirs else NOTHING

    both_ran = {SUBJECT, "inductor"} <= set(data.engines)
    return {f"{SUBJECT} / inductor": _column(data, ratio)} if both_ran else {}


def _of_subject(data: Measurements, cells: Mapping[str, Callable[[Result], str | None]]) -> Columns:
    if SUBJECT not in data.engines:
        return {}
    ours = [results[SUBJECT] for results in data.workloads.values()]
    return {name: [cell(result) or NOTHING for result in ours] for name, cell in cells.items()}


def _of_details(
    data: Measurements, cells: Mapping[str, Callable[[Compilation, Breakdown], str]]
) -> Columns:
    def if_known(cell: Callable[[Compilation, Breakdown], str]) -> Callable[[Result], str | None]:
        return lambda r: cell(r.compilation, r.breakdown) if r.compilation and r.breakdown else None

    return _of_subject(data, {name: if_known(cell) for name, cell in cells.items()})


def _layout(title: str, data: Measurements, columns: Columns) -> str:
    return layout(title, {"workload": list(data.workloads), **columns}) if columns else ""


def layout(title: str, cells: Columns) -> str:
    """A table that also reads well in a terminal."""
    widths = [max(map(len, [name, *column])) for name, column in cells.items()]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    lines = (
        f"| {' | '.join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])} |"
        for row in [list(cells), rule, *map(list, zip(*cells.values(), strict=True))]
    )
    return f"{title}\n\n" + "\n".join(lines)


def _number(value: float | None, style: str) -> str:
    return format(value, style) if value else NOTHING


def time_of(result: Result) -> str:
    if result.median_seconds is None:
        reason = (result.failure or "").replace("|", "/")
        return "failed: " + textwrap.shorten(reason, REASON_WIDTH, placeholder="...")
    milliseconds = result.median_seconds * 1e3
    time = f"{milliseconds:.2f}" if milliseconds >= 1 else f"{milliseconds:.3g}"
    return time if result.correct else f"wrong ({time})"


def _speedup(results: Results) -> str:
    peer = fastest_correct_peer(results)
    return f"{peer[1]:.2f}x {peer[0]}" if peer else NOTHING


def _verdict(target: float | None, results: Results) -> str:
    if target is None:
        return NOTHING
    peer = fastest_correct_peer(results)
    return f"{target:.2f}x {'met' if peer and peer[1] >= target else 'missed'}"


def _coverage(result: Result) -> str:
    if result.failure:
        return NOTHING
    answer = "no" if result.not_fully_compiled else "yes"
    return f"{answer}, in {result.graphs} graphs" if (result.graphs or 1) > 1 else answer
