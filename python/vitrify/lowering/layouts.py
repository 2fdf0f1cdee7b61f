"""Where a tensor's elements lie: as it was traced, and as it really is."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vitrify import _torch
from vitrify.errors import Misdescribed
from vitrify.lowering.sizes import typical


def _steps(tensor: Tensor) -> list[tuple[int, int]]:
    """The stride and size of each axis that has several elements, by ascending stride."""
    steps = sorted(zip(map(typical, tensor.stride()), map(typical, tensor.shape), strict=True))
    return [] if any(size == 0 for _, size in steps) else [step for step in steps if step[1] > 1]


def may_overlap(tensor: Tensor) -> bool:
    """Whether two elements of a traced tensor may share an address."""
    span = 1
    for stride, size in _steps(tensor):
        if stride < span:
            return True
        span += stride * (size - 1)
    return False


def fills_its_memory(tensor: Tensor) -> bool:
    """Whether a traced tensor starts where its memory does, and leaves no gaps."""
    span = 1
    for stride, size in _steps(tensor):
        if stride != span:
            return False
        span *= size
    return typical(tensor.storage_offset()) == 0


def memory_order(tensor: Tensor) -> list[int]:
    """The axes of a traced tensor, outermost first. Those that span nothing keep their places."""
    sizes, strides = (list(map(typical, each)) for each in (tensor.shape, tensor.stride()))
    long = [axis for axis, size in enumerate(sizes) if size > 1 and strides[axis]]
    order = iter(sorted(long, key=lambda axis: -strides[axis]))
    return [next(order) if axis in long else axis for axis in range(len(sizes))]


def reach(tensor: Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if tensor.numel() == 0:
        return 0
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.element_size()


def memory(tensor: Tensor) -> int:
    """The same for the traced tensors that share memory."""
    return id(tensor.untyped_storage() if tensor.layout == torch.strided else tensor)


def _are_equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return list(map(_torch.expression, first)) == list(map(_torch.expression, second))


def is_writable_as(old: Tensor, new: Tensor) -> bool:
    """Whether each element of one traced tensor has a place of its own for that of another."""
    is_alike = old.dtype == new.dtype and old.device == new.device
    return is_alike and _are_equal(old.shape, new.shape) and not may_overlap(old)


def lies_as(one: Tensor, other: Tensor) -> bool:
    """Whether traced tensors of one shape have the same strides, wherever those matter."""
    axes = [axis for axis, size in enumerate(one.shape) if _torch.expression(size) != 1]
    return _are_equal(*([tensor.stride(axis) for axis in axes] for tensor in (one, other)))


def is_all_of(view: Tensor, base: Tensor) -> bool:
    """Whether a traced view without overlap holds every element of its base."""
    return _are_equal(*([t.numel(), t.storage_offset()] for t in (view, base)))


def conform(
    tensor: Tensor, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, gpu: int = -1
) -> Tensor:
    """The same elements with exactly these strides, copied only if they must move.

    What follows a traced operation relies on its traced strides, and real kernels may differ.
    """
    is_there = tensor.is_cpu if gpu < 0 else tensor.is_cuda and tensor.get_device() == gpu
    if tensor.shape != shape or tensor.dtype != dtype or not is_there:
        place = "the CPU" if gpu < 0 else f"cuda:{gpu}"
        raise Misdescribed(
            f"Vitrify traced a tensor as {dtype}{list(shape)} on {place}, but it is "
            f"{tensor.dtype}{list(tensor.shape)} on {tensor.device}. If a custom operation made "
            "it, check that operation's fake implementation."
        )
    tensor = tensor.resolve_neg()
    actual = tensor.stride()
    if actual == strides:
        return tensor
    if all(size == 1 or a == b for size, a, b in zip(shape, actual, strides, strict=True)):
        return tensor.as_strided(shape, strides)
    return copy_as(tensor, strides)


def copy_as(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    copy = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    copy[distinct] = tensor.detach()[distinct]
    return copy
