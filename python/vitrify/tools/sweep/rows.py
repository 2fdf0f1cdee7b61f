"""What a sweep runs, its settings, and what each of them gives."""

import itertools
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from vitrify.schemes import SCHEMES
from vitrify.tools.cli.drawing import Drawing


@dataclass(frozen=True)
class Subject:
    """What every setting of a sweep runs."""

    model: str
    device: str = "cpu"
    drawing: Drawing = field(default_factory=Drawing)
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Conditions:
    """What a subject turned out to run on, and to draw."""

    device: str
    drawing: Drawing = field(default_factory=Drawing)


@dataclass(frozen=True)
class Setting:
    batch_size: int
    compile: bool = False
    fuse: bool = False
    quantization: str | None = None
    sparsify: bool = False

    @property
    def is_lossy(self) -> bool:
        return bool(self.quantization or self.sparsify)

    @property
    def is_calibrated(self) -> bool:
        scheme = SCHEMES.get(self.quantization or "")
        return scheme is not None and scheme.is_static

    def options(self, common: Mapping[str, Any]) -> dict[str, Any]:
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
    """The most gigabytes that the process, or PyTorch on the GPU, held during the timed calls."""
    time: float
    """The median of the rounds, in seconds. Before the first round, it is that of one call."""
    first_call_time: float
    error: float | None
    """Relative to the model in float32, if that ran."""
    rounds: Mapping[int, float] = field(default_factory=dict)
    """The median seconds of a call in each round, by the round's number within the sweep."""

    @property
    def spread(self) -> tuple[float, float] | None:
        """The fastest round and the slowest."""
        times = self.rounds.values()
        return (min(times), max(times)) if len(times) > 1 else None

    def with_round(self, number: int, time: float, memory: float) -> "Measurement":
        rounds = {**self.rounds, number: time}
        median = statistics.median(rounds.values())
        return replace(self, memory=max(self.memory, memory), time=median, rounds=rounds)


@dataclass(frozen=True)
class Row:
    setting: Setting
    measured: Measurement | None = None
    note: str = ""
    """Why the run failed, or how much of it was left to PyTorch."""
