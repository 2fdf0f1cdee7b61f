"""The tables of docs/performance.md and of the README, from docs/results/."""

import csv
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from scripts.docs.regions import ROOT, Regions

_PEERS = "the best of Inductor, ONNX Runtime and OpenVINO"
_RUNTIMES = "the better of ONNX Runtime and OpenVINO"

HEADLINES = (
    ("12 models in float32", _PEERS, "avx512", "A call in float32", "`.*"),
    ("6 mobile networks", _RUNTIMES, "avx512", "Mobile networks", ".* pixels;.*"),
    ("4 models, in the better int8 scheme", _RUNTIMES, "avx512", "Whole models in int8", "`.*"),
    ("Reading a prompt", "llama.cpp", "avx512", "Language models", "reading.*"),
    ("Writing from a loop", "llama.cpp", "avx512", "Language models", "writing from.*"),
    ("Writing with `generate`", "llama.cpp", "avx512", "Language models", "writing with.*"),
    ("A token with `int8wo`", "float32", "avx512", "Quantization", "`int8wo`, one token.*"),
    ("`int8dq` with VNNI", "float32", "avx512", "Quantization", "`int8dq`, many rows; float32"),
    ("`int8dq` without", "float32", "avx2", "Quantization", "`int8dq`, many rows; float32"),
    ("`vitrify.compile`'s first call", "Inductor", "avx2", "Starting", ".*empty caches; Inductor"),
    ("The slowest 6 of 77 operations", "eager", "avx512", "Single operations", "the slowest.*"),
    ("A new process's first token", "llama.cpp", "avx512", "Saved programs", "first token.*"),
)
"""For each row of the README: its two first cells, and the kind of machine, the measure and a
pattern of "row; peer" that choose its results."""

_MORE_IS_BETTER = ("tokens/s", "%")


@dataclass(frozen=True)
class Result:
    """A line of a file of results. Figures stay text, so that they keep their digits."""

    measure: str
    row: str
    """Results of one measure, row and peer share a row of the table."""
    case: str
    machine: str
    recorded: str
    unit: str
    vitrify: str
    peer: str
    peers_figure: str
    paired_ratio: str

    @property
    def gain(self) -> float | None:
        """Above 1, Vitrify does better. Decibels are logarithms, and have no such ratio."""
        if self.paired_ratio:
            return float(self.paired_ratio)
        if not (self.vitrify and self.peers_figure) or self.unit == "dB":
            return None
        ours, theirs = float(self.vitrify), float(self.peers_figure)
        return ours / theirs if self.unit in _MORE_IS_BETTER else theirs / ours

    @property
    def ratio(self) -> str:
        """The gain as it was reported, or else rounded down to two digits."""
        if self.paired_ratio or (gain := self.gain) is None:
            return self.paired_ratio
        decimals = max(1 - math.floor(math.log10(gain)), 0)
        return f"{math.floor(round(gain * 10**decimals, 9)) / 10**decimals:.{decimals}f}"


def read() -> dict[str, list[Result]]:
    """By the kind of machine."""
    return {
        path.stem: [Result(**x) for x in csv.DictReader(path.read_text("utf-8").splitlines())]
        for path in sorted(ROOT.glob("docs/results/*.csv"))
    }


def _span(figures: Iterable[str], unit: str = "", marks_losses: bool = False) -> str:
    ordered = sorted(filter(None, figures), key=float)
    ends = dict.fromkeys(ordered[:1] + ordered[-1:])
    text = " to ".join(f"**{end}**" if marks_losses and float(end) < 1 else end for end in ends)
    return f"{text} {unit}".strip() if text else ""


def _distinct(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))


def _ratios(results: Sequence[Result]) -> list[str]:
    """The cells of the ratio, the worst case and the machines."""
    machines = _distinct(result.machine for result in results)
    worst = ""
    if len(results) > 1 and results[0].ratio:
        least = min(results, key=lambda result: result.gain or math.inf)
        rows = _distinct(result.row for result in results)
        names = least.row * (len(rows) > 1), least.case, least.machine * (len(machines) > 1)
        worst = ", ".join(filter(None, names))
    return [_span((x.ratio for x in results), marks_losses=True), worst, ", ".join(machines)]


def _markdown(rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |".replace("  ", " ") for row in rows)


def _table(results: Sequence[Result]) -> str:
    rows = [
        ["", "Vitrify", "beside", "its figure", "ratio", "worst case", "machine"],
        ["---", "--:", "---", "--:", "--:", "---", "---"],
    ]
    for measure in _distinct(result.measure for result in results):
        anchor = re.sub(r"[^\w -]", "", measure).lower().replace(" ", "-")
        rows.append([f"**[{measure}](#{anchor})**", *[""] * 6])
        own = [result for result in results if result.measure == measure]
        for row, peer, unit in dict.fromkeys((x.row, x.peer, x.unit) for x in own):
            alike = [x for x in own if (x.row, x.peer, x.unit) == (row, peer, unit)]
            ours = _span((x.vitrify for x in alike), unit)
            theirs = _span((x.peers_figure for x in alike), unit)
            rows.append([row, ours, peer, theirs, *_ratios(alike)])
    return _markdown(rows)


def _headlines(results: dict[str, list[Result]]) -> str:
    rows = [
        ["", "beside", "times as fast", "worst case", "machine"],
        ["---", "---", "--:", "---", "---"],
    ]
    for title, peer, kind, measure, pattern in HEADLINES:
        own = (result for result in results[kind] if result.measure == measure)
        chosen = [x for x in own if re.fullmatch(pattern, f"{x.row}; {x.peer}")]
        if not chosen:
            raise LookupError(f"no result in {kind}.csv is for the headline {title!r}")
        rows.append([title, peer, *_ratios(chosen)])
    return _markdown(rows)


def describe() -> Regions:
    results = read()
    tables = {("docs/performance.md", kind): _table(each) for kind, each in results.items()}
    return tables | {("README.md", "speed"): _headlines(results)}
