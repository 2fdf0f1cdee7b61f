"""The option `calibration`: sample inputs, and what the layers saw of them.

The backend meets graphs, never the model. So the compiled model itself is called on the samples,
while its graphs run unquantized and leave their observations here. These are kept by weight: all
graphs of a model share them, and another model of the same class has its own.
"""

import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from vitrify.errors import OptionError

if TYPE_CHECKING:
    from torch import Tensor

LEAST_ROWS = 256
"""Fewer rows, such as a classifier gets from a few images, say little about any one channel."""

_Item = TypeVar("_Item")


class ByWeights(Generic[_Item]):
    """A table whose keys are tuples of tensors, by identity. An entry goes with any of them."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[_Item, list[weakref.ref[Any]]]] = {}

    def get(self, weights: Iterable[object]) -> _Item | None:
        entry = self._entries.get(tuple(map(id, weights)))
        return None if entry is None else entry[0]

    def setdefault(self, weights: tuple[object, ...], item: _Item) -> _Item:
        key, table = tuple(map(id, weights)), weakref.ref(self)

        def drop(_: object) -> None:
            if (alive := table()) is not None:
                alive._entries.pop(key, None)

        watchers = [weakref.ref(weight, drop) for weight in weights]
        return self._entries.setdefault(key, (item, watchers))[0]


@dataclass
class _Seen:
    peaks: "Tensor"
    rows: int = 0


@dataclass
class Moments:
    """What GPTQ needs to know of a layer's activations."""

    products: "Tensor"
    """Of each two channels, summed over the rows."""
    rows: int = 0

    def add(self, activations: "Tensor") -> None:
        if activations.isfinite().all():
            self.products.addmm_(activations.T, activations)
            self.rows += len(activations)


class Calibration:
    """Equals only itself, so that Dynamo can compare the options that hold it."""

    def __init__(self, samples: object) -> None:
        if isinstance(samples, str | bytes) or not (
            isinstance(samples, Iterable) or callable(samples)
        ):
            raise OptionError(
                "calibration must be a list of sample inputs, such as [(x1,), (x2,)], or a "
                f"function that calls the model that it is given, not {samples!r}"
            )
        self._samples: Any = samples
        self.has_started = False
        self.is_running = False
        self._seen: ByWeights[dict[tuple[int, Hashable], _Seen]] = ByWeights()
        """By the number of channels, as a weight may also be used transposed, and by the use. The
        use None has all of them."""
        self.roundings: ByWeights[dict[Hashable, Moments | Tensor | None]] = ByWeights()
        """By the use: its moments, until they have been turned into adjustments of its codes."""
        self.trials: ByWeights[list[Any]] = ByWeights()
        """The calls that each segment had, by the weights of its layers."""
        self._generations: ByWeights[int] = ByWeights()
        self.has_expired = False
        """Whether a weight has changed since, which makes all that was seen untrue."""

    def __reduce__(self) -> tuple[Any, ...]:
        """What was observed belongs to tensors of this process."""
        return Calibration, ((),), {"has_started": True}

    def check(self, weight: "Tensor", generation: int) -> None:
        """Notes a weight's generation, or expires if it has had another."""
        if self._generations.setdefault((weight,), generation) != generation:
            self.expire()

    def expire(self) -> None:
        self.has_expired = True
        self._seen, self.roundings, self.trials = ByWeights(), ByWeights(), ByWeights()

    def note(self, weight: "Tensor", use: Hashable, peaks: "Tensor", rows: int) -> None:
        """`peaks` holds the largest magnitude in each channel of activations that met `weight`."""
        if not (rows and peaks.isfinite().all()):
            return
        for key in ((len(peaks), use), (len(peaks), None)):
            seen = self._seen.setdefault((weight,), {}).setdefault(key, _Seen(peaks))
            seen.peaks, seen.rows = seen.peaks.maximum(peaks), seen.rows + rows

    def peaks(self, weight: "Tensor", use: Hashable, channels: int) -> "Tensor | None":
        """The magnitude to expect in each channel. Zeros alone say nothing of it."""
        uses = self._seen.get((weight,)) or {}
        seen = uses.get((channels, use)) or uses.get((channels, None))
        if seen is None or not seen.peaks.any():
            return None
        if seen.rows < LEAST_ROWS:
            seen.peaks = seen.peaks.max().repeat(channels)
        return seen.peaks

    def run(self, model: Callable[..., Any]) -> None:
        """Calls a model that was compiled with this calibration on each sample."""
        import torch

        self.has_started = self.is_running = True
        try:
            with torch.no_grad():
                if not isinstance(self._samples, Iterable):
                    self._samples(model)
                    return
                if not callable(model):
                    raise OptionError(
                        f"a {type(model).__name__} cannot be called on samples; give calibration "
                        "a function that takes it and runs it"
                    )
                count = 0
                for args, kwargs in self._calls(torch.Tensor):
                    model(*args, **kwargs)
                    count += 1
                if count == 0:
                    raise OptionError("calibration holds no samples")
        except BaseException as fault:
            self.has_started = False
            if isinstance(fault, Exception) and not isinstance(fault, OptionError):
                raise OptionError(
                    f"the model failed on a sample of calibration: {fault}"
                ) from fault
            raise
        finally:
            self.is_running = False

    def _calls(self, tensor: type) -> Iterator[tuple[Iterable[Any], Mapping[str, Any]]]:
        is_single = isinstance(self._samples, tensor | Mapping)
        for sample in [self._samples] if is_single else self._samples:
            if isinstance(sample, Mapping):
                yield (), sample
            else:
                yield sample if isinstance(sample, tuple | list) else (sample,), {}
