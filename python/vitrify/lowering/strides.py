"""Operations that PyTorch traces with other strides than its kernels give.

Outputs get the traced strides, so a caller's `view` could fail where it works in eager. Each
function here takes its operation's place during capture, unless it returns `NotImplemented`.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vitrify import _torch

_aten = torch.ops.aten


def _batch_norm(operation: Any, x: Tensor, *rest: Any) -> Any:
    layout = _torch.nearest_memory_format(x)
    if x.is_contiguous() or x.is_contiguous(memory_format=layout):
        return NotImplemented
    return operation(x.contiguous(memory_format=layout), *rest)


def _log_sigmoid(x: Tensor) -> Any:
    return NotImplemented if x.is_contiguous() else _aten.log_sigmoid_forward(x.contiguous())


def _roll(x: Tensor, shifts: Any, dims: Any = ()) -> Any:
    layout = _torch.nearest_memory_format(x)
    if not dims or layout == torch.contiguous_format or x.is_contiguous():
        return NotImplemented
    return x.contiguous().roll(shifts, dims).contiguous(memory_format=layout)


CORRECTIONS: dict[Any, Callable[..., Any]] = {
    _aten.log_sigmoid_forward.default: _log_sigmoid,
    _aten.roll.default: _roll,
    **{
        operation: functools.partial(_batch_norm, operation)
        for operation in (
            _aten._native_batch_norm_legit.no_stats,
            _aten._native_batch_norm_legit_functional.default,
            _aten._native_batch_norm_legit_no_training.default,
        )
    },
}
