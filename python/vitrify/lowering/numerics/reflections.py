"""QR factors by Householder's reflections, with LAPACK's signs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from vitrify.lowering.numerics import matrices
from vitrify.lowering.numerics.iteration import in_float64, repeat
from vitrify.lowering.numerics.matrices import column, columns, row, rows


def _reflect(x: Tensor, k: Tensor, below: Tensor, scale: Tensor) -> Tensor:
    normal = below.where(rows(x) > k, (rows(x) == k).double())
    return x - scale * normal * (normal * x).sum(-2, keepdim=True)


def _factor(a: Tensor) -> Sequence[Tensor]:
    def step(k: Tensor, a: Tensor, scales: Tensor) -> Sequence[Tensor]:
        own = column(a, k).where(rows(a) >= k, 0)
        top, unit = row(own, k), own.abs().amax(-2, keepdim=True)
        is_done = (own.where(rows(a) > k, 0) == 0).all(-2, keepdim=True)
        length = -((own / unit).square().sum(-2, keepdim=True).sqrt() * unit).copysign(top)
        scale, below = (x.where(~is_done, 0) for x in (1 - top / length, own / (top - length)))
        reflected = _reflect(a, k, below, scale)
        reflected = reflected.where((columns(a) > k) | (rows(a) <= k), below)
        return reflected.where(columns(a) >= k, a), scale[..., 0].where(
            columns(scales) == k, scales
        )

    count = matrices.rank_at_most(a)
    return repeat(count, step, [a, a.new_zeros(*a.shape[:-2], count)])


def _multiply(
    normals: Tensor, scales: Tensor, x: Tensor, left: bool = True, transpose: bool = False
) -> Tensor:
    if not left:
        return _multiply(normals, scales, x.mT, transpose=not transpose).mT

    def step(turn: Tensor, x: Tensor, normals: Tensor, scales: Tensor) -> Sequence[Tensor]:
        k = turn if transpose else scales.shape[-1] - 1 - turn
        return [_reflect(x, k, column(normals, k), column(scales, k)[..., None])]

    return repeat(scales.shape[-1], step, [x], [normals, scales])[0]


def _product(normals: Tensor, scales: Tensor) -> Tensor:
    return _multiply(normals, scales, matrices.identity(normals, *normals.shape[-2:]))


def qr(a: Tensor, mode: str = "reduced") -> Sequence[Tensor]:
    normals, scales = _factor(a)
    count = a.shape[-2] if mode == "complete" else matrices.rank_at_most(a)
    q = _multiply(normals, scales, matrices.identity(a, a.shape[-2], count))
    return a.new_zeros(0) if mode == "r" else q, torch.triu(normals.narrow(-2, 0, count))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "geqrf": _factor,
    "ormqr": _multiply,
    "linalg_householder_product": _product,
    "linalg_qr": qr,
}

DECOMPOSITIONS = {f"aten.{name}": in_float64(function) for name, function in _FUNCTIONS.items()}
