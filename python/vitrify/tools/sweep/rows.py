"""The settings of a sweep, what each run gives, and which is the best."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vitrify.schemes import SCHEMES


@dataclass(frozen=True)
class Setting:
    batch_size: int
    compile: bool = False
    fuse: bool = False
    quantization: str | None = None
    sparsify: bool = False

    @property
    def is_calibrated(self) -> bool:
        scheme = SCHEMES.get(self.quantization or "")
        return scheme is not None and scheme.is_static

    def options(self, common: dict[str, Any]) -> dict[str, Any]:
        """For `vitrify.compile`."""
        options = dict(common)
        if not self.fuse:
            options["disabled_passes"] = [*common.get("disabled_passes", ()), "join_projections"]
        if self.quantization:
            options["quantization"] = self.quantization
        if self.sparsify:
            options["sparsify"] = True
        return options

    def __str__(self) -> str:
        words = {
            f"batch {self.batch_size}": True,
            "compiled" if self.compile else "eager": True,
            "unfused": self.compile and not self.fuse,
            str(self.quantization): bool(self.quantization),
            "2:4": self.sparsify,
        }
        return ", ".join(word for word, applies in words.items() if applies)


def grid(
    batch_sizes: Sequence[int],
    compile: Sequence[bool],
    fuse: Sequence[bool],
    quantization: Sequence[str | None],
    sparsify: Sequence[bool],
) -> list[Setting]:
    """Every combination, where the last three matter only if compiled. Eager leads each batch."""
    settings = []
    for batch in batch_sizes:
        if False in compile:
            settings.append(Setting(batch))
        if True in compile:
            combinations = itertools.product(fuse, quantization, sparsify)
            settings += [Setting(batch, True, *rest) for rest in combinations]
    return settings


@dataclass(frozen=True)
class Measurement:
    memory: float
    """The most gigabytes that the process held during the timed calls."""
    time: float
    """The median seconds of a call."""
    first_call_time: float
    error: float | None
    """Relative to the model in float32, if that ran."""


@dataclass(frozen=True)
class Row:
    setting: Setting
    measured: Measurement | None = None
    note: str = ""
    """Why the run failed, or how much of it was left to PyTorch."""


def recommend(rows: Sequence[Row], common: dict[str, Any], min_sqnr: float) -> str:
    """One line, on the least time for each item of a batch among the runs that are accurate."""
    times = {row.setting: row.measured.time for row in rows if row.measured}
    accurate = [row.setting for row in rows if _is_accurate(row, 10 ** (-min_sqnr / 20))]
    if not accurate:
        reason = f"no run is known to keep {min_sqnr:g} dB" if times else "every run failed"
        return f"Nothing can be recommended: {reason}."
    best = min(accurate, key=lambda setting: times[setting] / setting.batch_size)
    options = "".join(f", {name}={value!r}" for name, value in best.options(common).items())
    options += ", calibration=samples" if best.is_calibrated else ""
    how = f"vitrify.compile(model{options})" if best.compile else "the model as it is"
    line = f"Recommended: {how} at batch size {best.batch_size}"
    line += f": {1e3 * times[best] / best.batch_size:.3g} ms an item"
    if best.compile and (eager := times.get(Setting(best.batch_size))):
        line += f", {eager / times[best]:.2f}x as fast as eager"
    return f"{line}."


def _is_accurate(row: Row, most_error: float) -> bool:
    if row.measured is None:
        return False
    if row.measured.error is None:
        return not (row.setting.quantization or row.setting.sparsify)
    return not row.setting.compile or row.measured.error <= most_error
