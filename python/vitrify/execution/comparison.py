"""How far two results lie apart, whatever holds their numbers."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

_MAX_DEPTH = 12
"""A page of recognised text nests about this deep. An object that refers to itself ends here."""

Leaf = Tensor | str


def leaves(value: object, depth: int = _MAX_DEPTH) -> Iterator[Leaf]:
    """Copies of the tensors, arrays, images, numbers and strings inside a result."""
    if isinstance(value, Tensor):
        yield value.detach().to_dense().clone()
    elif isinstance(value, str):
        yield value
    elif isinstance(value, int | float | complex) or hasattr(value, "__array_interface__"):
        array = np.array(value)
        yield torch.from_numpy(array) if array.dtype.kind in "biufc" else str(array.tolist())
    elif depth > 0 and not callable(value):
        for item in _items(value):
            yield from leaves(item, depth - 1)


def _items(value: object) -> Iterable[object]:
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, list | tuple):
        return value
    if dataclasses.is_dataclass(value):  # It may have slots.
        return (getattr(value, field.name, None) for field in dataclasses.fields(value))
    return getattr(value, "__dict__", {}).values()


def relative_error(actual: Leaf, expected: Leaf) -> float:
    """The largest difference, over the largest magnitude expected.

    It is infinite if the strings, the shapes, or the places of infinities and NaNs differ.
    """
    if isinstance(actual, str) or isinstance(expected, str):
        return 0.0 if type(actual) is type(expected) and actual == expected else math.inf
    if actual.shape != expected.shape:
        return math.inf
    wide = torch.complex128 if expected.is_complex() else torch.float64
    actual, expected = actual.to(wide), expected.to(wide)
    differs = (actual != expected) & ~(actual.isnan() & expected.isnan())
    if not differs.any():
        return 0.0
    difference = (actual - expected)[differs].abs().max().item()
    if not math.isfinite(difference):
        return math.inf
    scale = expected[expected.isfinite()].abs().max().item()
    return float(difference / scale if scale else difference)


def worst_error(actual: Sequence[Leaf], expected: Sequence[Leaf]) -> float | None:
    """None if there is nothing to compare."""
    if len(actual) != len(expected):
        return math.inf
    return max(map(relative_error, actual, expected), default=None)
