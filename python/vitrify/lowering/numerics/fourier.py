"""Discrete Fourier transforms of any length, on real and imaginary parts.

A short one is a product with its matrix. A longer one is split into two factors (Cooley and Tukey).
One that has none, or whose length varies, is a convolution of a length that has (Bluestein).
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from vitrify.lowering.sizes import typical

Parts: TypeAlias = tuple[Any, Any]
"""The real and the imaginary."""

_LONGEST_DIRECT = 128
"""Up to here a product at the processor's peak beats two more passes through memory."""

_RADIX = 64


def _roots(exponents: Tensor, count: Any, dtype: torch.dtype) -> Parts:
    """Powers of the first root of unity, clockwise. They are looked up, as most repeat."""
    angles = (
        torch.arange(count, dtype=torch.float64, device=exponents.device) * (-2 * math.pi) / count
    )
    places = exponents % count
    return angles.cos().to(dtype)[places], angles.sin().to(dtype)[places]


def _twiddles(rows: Any, columns: Any, count: Any, like: Tensor) -> Parts:
    down, across = (torch.arange(size, device=like.device) for size in (rows, columns))
    return _roots(down[:, None] * across, count, like.dtype)


def product(a: Parts, b: Parts, times: Callable[..., Any] = operator.mul) -> Parts:
    """Of two complex numbers, or with another `times` of two matrices."""
    return times(a[0], b[0]) - times(a[1], b[1]), times(a[0], b[1]) + times(a[1], b[0])


def _each(x: Parts, function: Callable[[Tensor], Tensor]) -> Parts:
    return function(x[0]), function(x[1])


def _direct(x: Parts) -> Parts:
    count = x[0].shape[-1]
    return product(x, _twiddles(count, count, count, x[0]), torch.matmul)


def _split(x: Parts, outer: int, inner: Any) -> Parts:
    x = _forward(_each(x, lambda part: part.unflatten(-1, (outer, inner)).mT))
    x = product(x, _twiddles(inner, outer, inner * outer, x[0]))
    x = (_forward if isinstance(inner, int) else _direct)(_each(x, lambda part: part.mT))
    return _each(x, lambda part: part.mT.flatten(-2))


def _convolve(x: Parts) -> Parts:
    count = x[0].shape[-1]
    outer = _RADIX if typical(count) <= _RADIX**2 else _RADIX**2
    inner = 2 * count // outer + 2
    if isinstance(inner, int) and inner > _LONGEST_DIRECT:
        inner = 2 ** math.ceil(math.log2(inner))
    places = torch.arange(outer * inner, device=x[0].device)
    chirp = _roots(places.minimum(outer * inner - places).square(), 2 * count, x[0].dtype)
    head = _roots(torch.arange(count, device=x[0].device).square(), 2 * count, x[0].dtype)
    padded = _each(product(x, head), lambda part: functional.pad(part, (0, outer * inner - count)))
    spectrum = product(_split(padded, outer, inner), _split((chirp[0], -chirp[1]), outer, inner))
    imaginary, real = _split((spectrum[1], spectrum[0]), outer, inner)
    return product(
        _each((real, imaginary), lambda part: part.narrow(-1, 0, count) / (outer * inner)), head
    )


def _forward(x: Parts) -> Parts:
    """Along the last axis."""
    count = x[0].shape[-1]
    if not isinstance(count, int):
        return _convolve(x)
    if count <= _LONGEST_DIRECT:
        return _direct(x)
    factor = next(f for f in range(math.isqrt(count), 0, -1) if count % f == 0)
    return _convolve(x) if factor == 1 else _split(x, factor, count // factor)


def _along(x: Parts, axis: int, is_forward: bool, normalization: int) -> Parts:
    """The inverse is the transform itself, with the parts swapped before and after."""
    order = slice(None, None, 1 if is_forward else -1)
    count = x[0].shape[axis]
    moved: Any = _each(x, lambda part: part.movedim(axis, -1))[order]
    results: Any = _forward(moved)[order]
    size = torch.full((), count, dtype=x[0].dtype, device=x[0].device)
    divisor = (1, size.sqrt(), size)[normalization]
    return _each(results, lambda part: (part / divisor).movedim(-1, axis))


def _complex_to_complex(
    x: Parts, axes: Sequence[int], normalization: int, is_forward: bool
) -> Parts:
    for axis in axes:
        x = _along(x, axis, is_forward, normalization)
    return x


def _real_to_complex(x: Parts, axes: Sequence[int], normalization: int, is_onesided: bool) -> Parts:
    last = axes[-1]
    x = _along(x, last, True, normalization)
    if is_onesided:
        x = _each(x, lambda part: part.narrow(last, 0, part.shape[last] // 2 + 1))
    return _complex_to_complex(x, axes[:-1], normalization, True)


def _complex_to_real(x: Parts, axes: Sequence[int], normalization: int, count: Any) -> Tensor:
    last = axes[-1]
    real, imaginary = _complex_to_complex(x, axes[:-1], normalization, False)
    places = torch.arange(count, device=real.device)
    mirrored = places.minimum(count - places)
    signs = (count - 2 * places).sign().view(-1, *[1] * (real.dim() - 1 - last % real.dim()))
    whole = real.index_select(last, mirrored), imaginary.index_select(last, mirrored) * signs
    signal: Tensor = _along(whole, last, False, normalization)[0]
    return signal


TRANSFORMS: dict[str, Callable[..., Any]] = {
    "_fft_c2c": _complex_to_complex,
    "_fft_r2c": _real_to_complex,
    "_fft_c2r": _complex_to_real,
}
