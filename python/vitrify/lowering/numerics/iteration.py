"""What the methods share: counted loops, and work in float64."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from vitrify._torch.aot import loop


def repeat(
    count: Any,
    body: Callable[..., Sequence[Tensor]],
    carried: Sequence[Tensor],
    fixed: Sequence[Tensor] = (),
) -> Sequence[Tensor]:
    """Replaces `carried` with `body(turn, *carried, *fixed)`, for each turn below `count`."""
    if isinstance(count, int) and count <= 0:
        return carried
    first = carried[0].new_zeros((), dtype=torch.int64)

    def step(turn: Tensor, *rest: Tensor) -> Sequence[Tensor]:
        return turn + 1, *body(turn, *rest[:-1])

    start, end = (first, *carried), first + count
    return loop(lambda turn, *rest: turn < rest[-1], step, start, (*fixed, end))[1:]


def largest(x: Tensor) -> Tensor:
    """Of the elements and zero."""
    return torch.cat([x.flatten(), x.new_zeros(1)]).amax()


def as_tensors(*values: Any) -> tuple[torch.dtype, list[Tensor]]:
    """The dtype of a function of real numbers, and its operands with one shape, in float64."""
    like = next(x for x in values if isinstance(x, Tensor))
    dtype = torch.result_type(*values) if values[1:] else like.dtype
    dtype = dtype if dtype.is_floating_point else torch.get_default_dtype()
    tensors = (x if isinstance(x, Tensor) else like.new_full((), x, dtype=dtype) for x in values)
    widened = (x.to(dtype).double() for x in tensors)
    return dtype, list(torch.broadcast_tensors(*widened))


def elementwise(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The operation for a function of float64."""

    def operation(*values: Any) -> Tensor:
        dtype, tensors = as_tensors(*values)
        return function(*tensors).to(dtype)

    return operation


def in_float64(function: Callable[..., Any]) -> Callable[..., Any]:
    """Its results of floats get the dtype of the first operand."""

    def convert(dtype: torch.dtype, x: Any) -> Any:
        if isinstance(x, list | tuple):
            return [convert(dtype, item) for item in x]
        return x.to(dtype) if isinstance(x, Tensor) and x.is_floating_point() else x

    @functools.wraps(function)
    def operation(*args: Any, **kwargs: Any) -> Any:
        return convert(args[0].dtype, function(*convert(torch.float64, args), **kwargs))

    return operation
