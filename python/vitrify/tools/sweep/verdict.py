"""Which setting to recommend: the plainest that no other is faster than, beyond their spreads."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from vitrify.tools.sweep.rows import Measurement, Row, Setting

_Timed = Mapping[Setting, Measurement]


def choose(rows: Iterable[Row], min_sqnr: float) -> Setting | None:
    timed = _accurate(rows, min_sqnr)

    def rank(setting: Setting) -> tuple[float, ...]:
        victors = [timed[other] for other in timed if _beats(other, setting, timed)]
        # A defeat in the same rounds is surer than one by a setting timed at another moment.
        defeats = sum(bool(_shared_rounds(x, timed[setting])) for x in victors), len(victors)
        loss = (timed[setting].error or 0) if setting.is_lossy else 0
        return *defeats, setting.is_lossy, setting.compile, setting.batch_size, loss, -setting.fuse

    return min(timed, key=rank, default=None)


def recommend(rows: Sequence[Row], common: Mapping[str, Any], min_sqnr: float) -> str:
    """Its last line is the recommendation. Any before it say what the times could not settle."""
    if (best := choose(rows, min_sqnr)) is None:
        has_run = any(row.measured for row in rows)
        reason = f"no run is known to keep {min_sqnr:g} dB" if has_run else "every run failed"
        return f"Nothing can be recommended: {reason}."
    timed, lines = _accurate(rows, min_sqnr), []
    if close := [x for x in timed if _speedup(x, best, timed) > 1 and not _beats(x, best, timed)]:
        lines.append(f"Ahead, but within the spread of the rounds: {'; '.join(map(str, close))}.")
    if apart := [x for x in timed if not _shared_rounds(timed[x], timed[best])]:
        lines.append(
            "For lack of memory these were timed at another time, so a change in the machine's "
            f"load may count for or against them: {'; '.join(map(str, apart))}."
        )
    options = "".join(f", {name}={value!r}" for name, value in best.options(common).items())
    options += ", calibration=samples" if best.is_calibrated else ""
    how = f"vitrify.compile(model{options})" if best.compile else "the model as it is"
    line = f"Recommended: {how} at batch size {best.batch_size}"
    line += f": {_milliseconds(timed[best].time / best.batch_size)} ms an item"
    if best.compile and (eager := Setting(best.batch_size)) in timed:
        ours, theirs = _times_for_an_item(best, eager, timed)
        line += f", {_speedup(best, eager, timed):.2f}x as fast as eager"
        line += f" ({min(theirs) / max(ours):.2f}x to {max(theirs) / min(ours):.2f}x)"
    return "\n".join([*lines, f"{line}."])


def _milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:{'.3g' if seconds < 0.1 else '.0f'}}"


def _accurate(rows: Iterable[Row], min_sqnr: float) -> _Timed:
    def is_accurate(setting: Setting, error: float | None) -> bool:
        if error is None:
            return not setting.is_lossy
        return not setting.compile or error <= 10 ** (-min_sqnr / 20)

    return {
        row.setting: row.measured
        for row in rows
        if row.measured and row.measured.rounds and is_accurate(row.setting, row.measured.error)
    }


def _beats(one: Setting, other: Setting, timed: _Timed) -> bool:
    """Whether the slowest round of one is faster than the fastest of the other."""
    ours, theirs = _times_for_an_item(one, other, timed)
    return max(ours) < min(theirs)


def _speedup(one: Setting, other: Setting, timed: _Timed) -> float:
    ours, theirs = _times_for_an_item(one, other, timed)
    return statistics.median(theirs) / statistics.median(ours)


def _shared_rounds(one: Measurement, other: Measurement) -> set[int]:
    return one.rounds.keys() & other.rounds.keys()


def _times_for_an_item(one: Setting, other: Setting, timed: _Timed) -> list[list[float]]:
    """Of each of the two, in the rounds that they shared, if there are any."""
    shared = _shared_rounds(timed[one], timed[other])
    return [
        [timed[x].rounds[number] / x.batch_size for number in shared or timed[x].rounds]
        for x in (one, other)
    ]
