"""Where eager's answer depends on something that the core cannot see."""

from typing import Any

import torch
from torch import Tensor

_COMPARISONS = frozenset(
    f"aten.{name}.{overload}"
    for name in ("eq", "ne", "lt", "le", "gt", "ge")
    for overload in ("Scalar", "Tensor")
)

_ANGLE_HEEDS_THE_SIGN_OF_ZERO = bool(torch.tensor(-0.0, device="cpu").angle())


def further_arguments(name: str, traced: list[Any]) -> list[bool]:
    """What the lowering takes after the arguments of the schema."""
    if name == "aten.angle.default":
        return [_ANGLE_HEEDS_THE_SIGN_OF_ZERO]
    if name.startswith("aten._embedding_bag"):
        weight, *_, scales, _, padding = traced
        are_dense = all(x is None or _is_one(x.stride(-1)) for x in (weight, scales))
        return [weight.dtype != torch.float64 and padding < 0 and are_dense]
    return []


def dtype_of_comparison(name: str, traced: list[Any]) -> torch.dtype | None:
    """That in which a tensor of integers is compared with a Python float."""
    if name not in _COMPARISONS or not isinstance(traced[1], float | torch.SymFloat):
        return None
    is_integer = isinstance(traced[0], Tensor) and not traced[0].is_floating_point()
    return torch.get_default_dtype() if is_integer else None


def _is_one(stride: object) -> bool:
    return isinstance(stride, int) and stride == 1
