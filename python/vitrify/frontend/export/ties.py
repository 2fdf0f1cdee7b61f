"""Finds the integer results that rounding alone can change, such as the argmax of a near tie."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from vitrify import _torch

_TRIALS = 24
"""Each turns a tie about every other time, so one in millions is missed."""

_ROUNDINGS = 16
"""How far a sum in another order strays, in steps of float32."""


class _Jitter(TorchFunctionMode):
    """Moves each float that PyTorch computes by about as much as rounding may."""

    def __init__(self, seed: int, least_step: float) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)
        self._least_step = least_step

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        is_new = type(result) is Tensor and not any(result is x for x in args)
        if torch.compiler.is_compiling() or not is_new or _torch.is_view(result):
            return result
        operands = [x for x in args if type(x) is Tensor and x.layout == torch.strided]
        if result.layout != torch.strided or any(map(result.is_set_to, operands)):
            return result
        return self.moved(result)

    def moved(self, x: Tensor) -> Tensor:
        if not x.is_floating_point():
            return x
        step = max(torch.finfo(x.dtype).eps, self._least_step)
        noise = torch.randn(x.shape, generator=self._generator, dtype=torch.float64)
        moved = (x * (1 + step * noise)).to(x.dtype)
        # A small whole number is most likely exact.
        is_exact = (x == x.round()) & (x.abs() * step < 2**-6)
        return torch.empty_like(x).copy_(torch.where(is_exact, x, moved))


def count_unexplained(
    actual: Tensor,
    expected: Tensor,
    run: Callable[[Sequence[Tensor]], Tensor],
    inputs: Sequence[Tensor],
    has_16_bits: bool,
) -> int:
    """How many elements differ, though eager's own stay as they are when it rounds another way."""
    step = _ROUNDINGS * torch.finfo(torch.float32).eps
    unexplained = actual != expected
    for seed in range(_TRIALS):
        if not unexplained.any():
            break
        jitter = _Jitter(seed, torch.finfo(torch.bfloat16).eps if has_16_bits else step)
        moved = list(map(jitter.moved, inputs))
        try:
            with jitter:
                result = run(moved)
            unexplained &= result == expected
        except Exception:
            continue
    return int(unexplained.sum())
