"""Singular values by Jacobi's rotations, and the functions of a matrix.

Singular vectors and eigenvectors themselves are left out: their signs are LAPACK's own choice.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from vitrify._torch.aot import loop
from vitrify.lowering.numerics import matrices, reflections
from vitrify.lowering.numerics.iteration import in_float64, largest, repeat
from vitrify.lowering.numerics.matrices import columns, identity

_MOST_SWEEPS = 40
"""About ten are usual."""

_ORTHOGONAL, _NEGLIGIBLE = 1e-15, 1e-36
"""A cosine, and a column's squared length beside the largest element's."""

_TAYLOR_TERMS = 18
"""Enough in float64 for a norm up to 1."""


def _rotate(turn: Tensor, last: Tensor, a: Tensor, v: Tensor) -> Sequence[Tensor]:
    """Makes each column orthogonal to one other. `last` is the latest turn that changed any."""
    partners = (turn - columns(a)) % a.shape[-1]
    squares = a.square().sum(-2, keepdim=True)
    others = squares.index_select(-1, partners)
    products = (a * a.index_select(-1, partners)).sum(-2, keepdim=True)
    is_due = products.abs() > _ORTHOGONAL * (squares * others).sqrt()
    is_due = is_due & (squares.minimum(others) > _NEGLIGIBLE) & (partners != columns(a))
    ratio = (others - squares) / (2 * products)
    sign = ratio.sign().where(ratio != 0, (partners - columns(a)).sign())
    tangent = (sign / (ratio.abs() + (1 + ratio.square()).sqrt())).where(is_due, 0)
    cosine = (1 + tangent.square()).rsqrt()
    rotated = ((x - tangent * x.index_select(-1, partners)) * cosine for x in (a, v))
    return turn + 1, turn.where(is_due.any(), last), *rotated


def _orthogonalize(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Gives a @ v, whose columns are orthogonal, their falling lengths as a row, and v."""

    def goes_on(turn: Tensor, last: Tensor, a: Tensor, _: Tensor) -> Tensor:
        return (turn <= last + a.shape[-1]) & (turn < _MOST_SWEEPS * a.shape[-1])

    width, first = a.shape[-1], a.new_zeros((), dtype=torch.int64)
    v = identity(a, width, width)
    if isinstance(a.numel(), int) and not a.numel():
        return a, a.sum(-2, keepdim=True), v
    torch.ops.aten._assert_async.msg(a.isfinite().all(), "a matrix holds an infinity or NaN")
    unit = a.abs().amax((-2, -1), keepdim=True).clamp(min=torch.finfo(a.dtype).tiny)
    _, _, a, v = loop(goes_on, _rotate, (first, first, a / unit, v))
    lengths, order = a.square().sum(-2, keepdim=True).sqrt().sort(descending=True)
    a, v = (x.gather(-1, order.expand(x.shape)) for x in (a, v))
    return a * unit, lengths * unit, v


def _singular_values(a: Tensor, *_: Any, **__: Any) -> tuple[None, Tensor, None]:
    return None, _orthogonalize(a.mT if a.shape[-2] < a.shape[-1] else a)[1][..., 0, :], None


def _diagonalize(a: Tensor) -> tuple[Tensor, Tensor]:
    """Of a lower triangle. After a shift, its eigenvalues are its singular values."""
    a = matrices.symmetric(a)
    shift = 2 * a.abs().sum(-1, keepdim=True).amax(-2, keepdim=True) if a.shape[-1] else 0
    _, values, vectors = _orthogonalize(a + shift * identity(a, *a.shape[-2:]))
    return (values - shift).flip(-1), vectors.flip(-1)


def _eigenvalues(a: Tensor, triangle: str = "L", *_: Any) -> tuple[Tensor, None]:
    return _diagonalize(a if triangle.upper() == "L" else a.mT)[0][..., 0, :], None


def _square_root(a: Tensor) -> Tensor:
    values, vectors = _diagonalize(a)
    return (vectors * values.clamp(min=0).sqrt()) @ vectors.mT


def _polar(a: Tensor) -> Sequence[Tensor]:
    scaled, values, v = _orthogonalize(a)
    q, r = reflections.qr(scaled)  # This gives a direction to a column of zeros too.
    return q.where(matrices.diagonal(r)[..., None, :] >= 0, -q) @ v.mT, (v * values) @ v.mT


def _pseudoinverse(
    a: Tensor, *, atol: Any = None, rtol: Any = None, hermitian: bool = False
) -> Any:
    if a.shape[-2] < a.shape[-1]:
        return _pseudoinverse(a.mT, atol=atol, rtol=rtol).mT
    atol = a.new_zeros(()) if atol is None else atol
    if rtol is None:
        rtol = (atol <= 0).double() * (torch.finfo(a.dtype).eps * a.shape[-2])
    scaled, values, v = _orthogonalize((matrices.symmetric(a) if hermitian else a).double())
    least = torch.maximum(atol[..., None, None], rtol[..., None, None] * values[..., :1])
    inverse = (1 / values).where(values > least, 0)
    return ((v * inverse) @ (scaled * inverse).mT).to(a.dtype)


def _exponential(a: Tensor) -> Tensor:
    """Scales it down, sums Taylor's series, and squares that."""

    def square(turn: Tensor, power: Tensor, halvings: Tensor) -> Sequence[Tensor]:
        return [(power @ power).where(turn < halvings, power)]

    if not a.shape[-1]:
        return a.clone()
    norm = a.abs().sum(-1, keepdim=True).amax(-2, keepdim=True)
    halvings = norm.log2().ceil().clamp(min=0).nan_to_num(0, 0)
    small = a * (-halvings).exp2()
    total = ones = identity(a, *a.shape[-2:])
    for k in range(_TAYLOR_TERMS, 0, -1):
        total = ones + small @ total / k
    return repeat(largest(halvings), square, [total], [halvings])[0]


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "aten._linalg_svd": in_float64(_singular_values),
    "aten._linalg_eigh": in_float64(_eigenvalues),
    "aten.linalg_matrix_sqrth": in_float64(_square_root),
    "aten.linalg_polar": in_float64(_polar),
    "aten.linalg_pinv": _pseudoinverse,
    "aten.linalg_matrix_exp": in_float64(_exponential),
}
