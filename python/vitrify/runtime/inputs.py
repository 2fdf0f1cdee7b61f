"""`vitrify.Input`, which needs no PyTorch."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass

from vitrify._core import DType


@dataclass(frozen=True, init=False)
class Input:
    """Stands for a tensor among the arguments of `vitrify.export`.

    Give `shape`, or else all three of `min_shape`, `opt_shape` and `max_shape`. Code is tuned for
    `opt_shape`, and serves the whole range. `dtype` is PyTorch's, NumPy's or a name. `name` is what
    the program calls the input, in place of the parameter's own name.
    """

    min_shape: tuple[int, ...]
    opt_shape: tuple[int, ...]
    max_shape: tuple[int, ...]
    dtype: str
    name: str | None

    def __init__(
        self,
        shape: Sequence[int] | None = None,
        *,
        min_shape: Sequence[int] | None = None,
        opt_shape: Sequence[int] | None = None,
        max_shape: Sequence[int] | None = None,
        dtype: object = "float32",
        name: str | None = None,
    ) -> None:
        ranged = {"min_shape": min_shape, "opt_shape": opt_shape, "max_shape": max_shape}
        if any((each is None) == (shape is None) for each in ranged.values()):
            raise TypeError(
                "Input takes a shape, or else all of min_shape, opt_shape and max_shape"
            )
        shapes = {
            field: _shape(field, each) if shape is None else _shape("shape", shape)
            for field, each in ranged.items()
        }
        _require_ascending(*shapes.values())
        if name is not None and not (isinstance(name, str) and name):
            raise TypeError(f"name must be a string that is not empty, not {name!r}")
        for field, value in {**shapes, "dtype": _dtype_name(dtype), "name": name}.items():
            object.__setattr__(self, field, value)


def _shape(field: str, sizes: Sequence[int] | None) -> tuple[int, ...]:
    try:
        shape = tuple(map(operator.index, sizes))  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"{field} must be a tuple of integers, not {sizes!r}") from None
    if any(size < 0 for size in shape):
        raise ValueError(
            f"{field} {shape} has a negative size; for a size that varies, give min_shape, "
            "opt_shape and max_shape"
        )
    return shape


def _require_ascending(low: tuple[int, ...], opt: tuple[int, ...], high: tuple[int, ...]) -> None:
    shapes = f"min_shape {low}, opt_shape {opt} and max_shape {high}"
    if not len(low) == len(opt) == len(high):
        raise ValueError(f"{shapes} must have the same number of axes")
    for axis, sizes in enumerate(zip(low, opt, high, strict=True)):
        if list(sizes) != sorted(sizes):
            raise ValueError(f"{shapes} must ascend, and do not on axis {axis}")


def _dtype_name(dtype: object) -> str:
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    if name not in DType.__members__:
        raise ValueError(f"dtype must be one of {', '.join(DType.__members__)}, not {dtype!r}")
    return name
