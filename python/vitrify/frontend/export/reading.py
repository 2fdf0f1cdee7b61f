"""Has a traced model's reads of tensors go through `item`, which gives a symbolic number."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from vitrify.frontend.export.slices import Slicer

_INDICES = (torch.int32, torch.int64)


def _truth(tensor: Tensor) -> bool:
    """`item` gives one symbol for a tensor until it is written, so an `if` may be repeated."""
    return bool(tensor.item())


def _equal(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and _truth((one == other).all())


def _allclose(*args: Any, **kwargs: Any) -> bool:
    return _truth(torch.isclose(*args, **kwargs).all())


def _as_numbers(index: Any) -> tuple[Any, ...] | None:
    """An index that gives a view, with each tensor of rank 0 read. Older releases fail on those."""
    items = index if isinstance(index, tuple) else (index,)
    tensors = [x for x in items if not (x is None or x is ... or type(x) in (int, slice))]
    if tensors and all(
        isinstance(x, Tensor) and not x.dim() and x.dtype in _INDICES for x in tensors
    ):
        return tuple(x.item() if isinstance(x, Tensor) else x for x in items)
    return None


def _read(tensor: Tensor, index: Any) -> Tensor:
    return tensor[_as_numbers(index) or index]


def _assign(tensor: Tensor, index: Any, value: Any) -> None:
    if numbers := _as_numbers(index):
        tensor, index = tensor[numbers], ...
    tensor[index] = value


_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    Tensor.__bool__: _truth,
    Tensor.is_nonzero: _truth,
    torch.is_nonzero: _truth,
    Tensor.equal: _equal,
    torch.equal: _equal,
    Tensor.allclose: _allclose,
    torch.allclose: _allclose,
    Tensor.__getitem__: _read,
    Tensor.__setitem__: _assign,
    # PyTorch would take `.data` for a constant.
    Tensor.data.__get__: Tensor.detach,  # type: ignore[attr-defined]
}


class Reading(TorchFunctionMode):
    def __init__(self, slicer: Slicer | None) -> None:
        super().__init__()
        self._slicer = slicer

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            func = _REPLACEMENTS.get(func, func)
            if self._slicer and func in (_read, _assign):
                args = (*self._slicer.apply(*args[:2]), *args[2:])
        return func(*args, **(kwargs or {}))
