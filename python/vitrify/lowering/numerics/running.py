"""Reductions over the beginnings of an axis, and over its segments."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from vitrify._torch.aot import loop
from vitrify.lowering.numerics.iteration import in_float64

_SEGMENT_REDUCTIONS = {
    "sum": ("sum", 0),
    "mean": ("sum", 0),
    "prod": ("prod", 1),
    "max": ("amax", -math.inf),
    "min": ("amin", math.inf),
}


def _logcumsumexp(x: Tensor, dim: int) -> Tensor:
    """Each step doubles the length that an element covers."""

    def step(reach: Tensor, x: Tensor) -> Sequence[Tensor]:
        earlier = torch.arange(x.shape[-1], device=x.device) - reach
        sums = x.logaddexp(x.index_select(-1, earlier.clamp(min=0)))
        return 2 * reach, sums.where(earlier >= 0, x)

    if not x.dim():
        return x.clone()
    start = x.new_ones((), dtype=torch.int64), x.movedim(dim, -1)
    return loop(lambda reach, x: reach < x.shape[-1], step, start)[1].movedim(-1, dim)


def _segment_reduce(
    x: Tensor,
    reduce: str,
    *,
    lengths: Any = None,
    offsets: Any = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: float | None = None,
    **_: Any,
) -> Tensor:
    axis %= x.dim()
    if offsets is None:
        if not unsafe:
            fits = (lengths >= 0).all() & (lengths.sum(-1) == x.shape[axis]).all()
            torch.ops.aten._assert_async.msg(fits, "the lengths do not add up to the axis")
        offsets = torch.nn.functional.pad(lengths, (1, 0)).cumsum(-1)
    count, trailing = offsets.shape[-1] - 1, (..., *[None] * (x.dim() - 1 - axis))
    # What lies before the first segment, or after the last, goes to one of its own.
    owners = (offsets[..., None, :] <= torch.arange(x.shape[axis], device=x.device)[:, None]).sum(
        -1
    )
    name, neutral = _SEGMENT_REDUCTIONS[reduce]
    shape = (*x.shape[:axis], count + 2, *x.shape[axis + 1 :])
    start = x.new_full(shape, neutral if initial is None else initial)
    result = start.scatter_reduce(axis, owners[trailing].expand(x.shape), x, name)
    result, sizes = result.narrow(axis, 1, count), offsets.diff()[trailing]
    if reduce != "mean":
        return result
    return torch.where(sizes > 0, result / sizes, math.nan if initial is None else initial)


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "aten.logcumsumexp": in_float64(_logcumsumexp),
    "aten.segment_reduce": in_float64(_segment_reduce),
}
