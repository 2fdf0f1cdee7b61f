"""Keeps `interpolate` one operation while it is traced."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch._dynamo
from torch import Tensor
from torch._decomp.decompositions import upsample_compute_output_size

from vitrify._torch import COMPOSITE_KEYS, Operation

_INTERPOLATIONS = (
    *(f"{kind}{n}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for n in (1, 2, 3)),
    "upsample_linear1d",
    "upsample_bilinear2d",
    "upsample_trilinear3d",
    "upsample_bicubic2d",
)


def _interpolate(operation: Operation, x: Tensor, size: Any, *rest: Any) -> Any:
    *align_corners, factors = rest
    size = upsample_compute_output_size(x.shape, size, factors)
    if type(x.size(0)) is int and x.size(0) == 0:  # PyTorch cannot trace this whole.
        return x.new_empty(*x.shape[:2], *size)
    return operation(x, size, *align_corners, *(factors or ()))


@contextlib.contextmanager
def kept_whole() -> Iterator[None]:
    """Sets aside the Python kernels that would shred `interpolate` into index arithmetic.

    Only tracing consults them, and Dynamo traces on one thread at a time.
    """

    def install(operation: Operation, kernels: Mapping[Any, Any]) -> None:
        operation.py_kernels.clear()
        operation.py_kernels.update(kernels)
        operation._dispatch_cache.clear()

    with contextlib.ExitStack() as restore:
        for name in _INTERPOLATIONS:
            overloads = getattr(torch.ops.aten, name)
            whole, by_factors = overloads.default, overloads.vec
            for operation in (whole, by_factors):
                restore.callback(install, operation, dict(operation.py_kernels))
            install(whole, {k: f for k, f in whole.py_kernels.items() if k not in COMPOSITE_KEYS})
            forward = dict.fromkeys(COMPOSITE_KEYS, functools.partial(_interpolate, whole))
            install(by_factors, by_factors.py_kernels | forward)
        yield
