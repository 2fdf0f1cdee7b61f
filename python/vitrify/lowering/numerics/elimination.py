"""LU and Cholesky factors, and the systems that they solve, with LAPACK's conventions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from vitrify.lowering.numerics import matrices
from vitrify.lowering.numerics.iteration import in_float64, repeat
from vitrify.lowering.numerics.matrices import column, columns, diagonal, identity, row, rows


def _substitute(a: Tensor, b: Tensor, upper: bool, unit: bool = False) -> Tensor:
    def step(turn: Tensor, b: Tensor, a: Tensor) -> Sequence[Tensor]:
        k = a.shape[-1] - 1 - turn if upper else turn
        factors = column(a, k)
        known = row(b, k) if unit else row(b, k) / row(factors, k)
        is_open = rows(b) < k if upper else rows(b) > k
        return [(b - factors * known).where(is_open, known.where(rows(b) == k, b))]

    a, b = matrices.with_one_batch(a, b)
    return repeat(a.shape[-1], step, [b], [a])[0]


def _solve_triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    if left:
        return _substitute(a, b, upper, unitriangular)
    return _substitute(a.mT, b.mT, not upper, unitriangular).mT


def _triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> Sequence[Tensor]:
    a, b = matrices.with_one_batch(a, b)
    return _substitute(a.mT if transpose else a, b, upper != transpose, unitriangular), a


def _first(flags: Tensor) -> Tensor:
    """LAPACK's `info`: the position of the first true one, from 1, or else 0."""
    return ((flags.cumsum(-1) == 0).sum(-1) + 1).where(flags.any(-1), 0).int()


def _checked(info: Tensor, is_wanted: bool, problem: str) -> Tensor:
    if is_wanted:
        torch.ops.aten._assert_async.msg((info == 0).all(), problem)
    return info


def _swap(a: Tensor, k: Tensor, other: Tensor) -> Tensor:
    """Of two rows. `other` has the batch's shape, and then 1 x 1."""
    sources = other.where(rows(a) == k, k.where(rows(a) == other, rows(a)))
    return a.gather(-2, sources.expand(a.shape))


def _factor(a: Tensor, *, pivot: bool = True, check_errors: bool = False) -> Any:
    def step(k: Tensor, a: Tensor, pivots: Tensor) -> Sequence[Tensor]:
        best = column(a, k).abs().where(rows(a) >= k, -1).argmax(-2, keepdim=True)
        a = _swap(a, k, best)
        below = column(a, k)
        factors = below / row(below, k).where(row(below, k) != 0, 1)
        reduced = (a - factors * row(a, k)).where(columns(a) > k, factors)
        is_open = (rows(a) > k) & (columns(a) >= k)
        return reduced.where(is_open, a), (best[..., 0] + 1).where(columns(pivots) == k, pivots)

    if not pivot:
        return NotImplemented
    count = matrices.rank_at_most(a)
    a, pivots = repeat(count, step, [a, a.new_zeros(*a.shape[:-2], count, dtype=torch.int64)])
    return a, pivots.int(), _checked(_first(diagonal(a) == 0), check_errors, "a matrix is singular")


def _permutation(factors: Tensor, pivots: Tensor) -> Tensor:
    """The row of the matrix that each row of its factors stands for, as a column."""

    def step(k: Tensor, order: Tensor, pivots: Tensor) -> Sequence[Tensor]:
        return [_swap(order, k, column(pivots, k)[..., None])]

    order = rows(factors).expand(*factors.shape[:-1], 1)
    return repeat(pivots.shape[-1], step, [order], [pivots.long() - 1])[0]


def _unpack(
    factors: Tensor, pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True
) -> Sequence[Tensor]:
    count, nothing = matrices.rank_at_most(factors), factors.new_zeros(0)
    lower = factors.narrow(-1, 0, count).tril(-1) + identity(factors, factors.shape[-2], count)
    upper = factors.narrow(-2, 0, count).triu()
    permutation = (_permutation(factors, pivots).mT == rows(factors)).double()
    return permutation if unpack_pivots else nothing, *(
        (lower, upper) if unpack_data else (nothing, nothing)
    )


def _lu(a: Tensor, *, pivot: bool = True) -> Any:
    return _unpack(*_factor(a)[:2]) if pivot else NotImplemented


def _solve_factored(
    factors: Tensor, pivots: Tensor, b: Tensor, *, left: bool = True, adjoint: bool = False
) -> Tensor:
    if not left:
        return _solve_factored(factors, pivots, b.mT, adjoint=not adjoint).mT
    factors, order, b = matrices.with_one_batch(factors, _permutation(factors, pivots), b)
    order = order.expand(b.shape)
    if adjoint:
        x = _substitute(factors.mT, _substitute(factors.mT, b, False), True, unit=True)
        return torch.zeros_like(x).scatter(-2, order, x)
    return _substitute(factors, _substitute(factors, b.gather(-2, order), False, unit=True), True)


def _solve(a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> Any:
    factors, pivots, info = _factor(a, check_errors=check_errors)
    is_vector = b.dim() == 1 or (b.dim() == a.dim() - 1 and b.shape == a.shape[:-1])
    x = _solve_factored(factors, pivots, b[..., None] if is_vector else b, left=left)
    return x[..., 0] if is_vector else x, factors, pivots, info


def _invert(a: Tensor, *, check_errors: bool = False) -> Sequence[Tensor]:
    factors, pivots, info = _factor(a, check_errors=check_errors)
    return _solve_factored(factors, pivots, identity(a, *a.shape[-2:])), info


def _signed_pivots(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Those whose product is the determinant, and the factors."""
    factors, pivots, _ = _factor(a)
    return diagonal(factors).where(pivots == columns(a) + 1, -diagonal(factors)), factors, pivots


def _determinant(a: Tensor) -> Sequence[Tensor]:
    values, *rest = _signed_pivots(a)
    return values.prod(-1), *rest


def _log_determinant(a: Tensor) -> Sequence[Tensor]:
    values, *rest = _signed_pivots(a)
    return values.sign().prod(-1), values.abs().log().sum(-1), *rest


def _cholesky(a: Tensor, *, upper: bool = False, check_errors: bool = False) -> Sequence[Tensor]:
    def step(k: Tensor, a: Tensor) -> Sequence[Tensor]:
        root = row(column(a, k), k).sqrt()
        factors = root.where(rows(a) == k, column(a, k) / root)
        return [(a - factors * factors.mT).where(columns(a) > k, factors).where(columns(a) >= k, a)]

    lower = repeat(a.shape[-1], step, [a.mT if upper else a])[0].tril()
    info = _checked(
        _first(~(diagonal(lower) > 0)), check_errors, "a matrix is not positive-definite"
    )
    return lower.mT if upper else lower, info


def _cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = factor.mT if upper else factor
    return _substitute(lower.mT, _substitute(lower, b, False), True)


def _cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    _checked(_first(diagonal(factor) == 0), True, "a matrix is singular")
    return _cholesky_solve(identity(factor, *factor.shape[-2:]), factor, upper)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "linalg_solve_triangular": _solve_triangular,
    "triangular_solve": _triangular_solve,
    "linalg_lu_factor_ex": _factor,
    "linalg_lu": _lu,
    "lu_unpack": _unpack,
    "linalg_lu_solve": _solve_factored,
    "_linalg_solve_ex": _solve,
    "linalg_inv_ex": _invert,
    "_linalg_det": _determinant,
    "_linalg_slogdet": _log_determinant,
    "linalg_cholesky_ex": _cholesky,
    "cholesky_solve": _cholesky_solve,
    "cholesky_inverse": _cholesky_inverse,
}

DECOMPOSITIONS = {f"aten.{name}": in_float64(function) for name, function in _FUNCTIONS.items()}
