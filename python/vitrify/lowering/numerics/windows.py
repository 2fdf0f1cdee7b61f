"""The windows of signal processing."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vitrify.lowering.numerics import bessel


def _window(shape: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`shape` takes positions from -1 to 1, and the window's own arguments."""

    def window(length: Any, periodic: bool = True, *settings: float, **options: Any) -> Tensor:
        span = torch.sym_max(length if periodic else length - 1, 1)
        steps = torch.arange(length, dtype=torch.float64, device=options.get("device"))
        places = (2 * steps / span - 1) * torch.sym_min(length - 1, 1)
        return shape(places, *settings).to(options.get("dtype") or torch.get_default_dtype())

    return window


def _hamming(x: Tensor, alpha: float = 0.54, beta: float = 0.46) -> Tensor:
    return alpha + beta * (math.pi * x).cos() if x.shape[0] != 1 else torch.ones_like(x)


def _blackman(x: Tensor) -> Tensor:
    return 0.42 + 0.5 * (math.pi * x).cos() + 0.08 * (2 * math.pi * x).cos()


def _kaiser(x: Tensor, beta: float = 12) -> Tensor:
    return bessel.i0(beta * (1 - x.square()).abs().sqrt()) / bessel.i0(x.new_full((), beta))


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "aten.hann_window": _window(lambda x: _hamming(x, 0.5, 0.5)),
    "aten.hamming_window": _window(_hamming),
    "aten.blackman_window": _window(_blackman),
    "aten.bartlett_window": _window(lambda x: 1 - x.abs()),
    "aten.kaiser_window": _window(_kaiser),
}
