"""PyTorch's own kernels, on memory that a program owns."""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vitrify import _core
from vitrify._torch import cuda
from vitrify.execution import writes
from vitrify.lowering.builder import TORCH_DTYPES

Layout = tuple[int, _core.DType, Sequence[int], Sequence[int]]
"""An address, a dtype, a shape and strides."""


def _matmul(result: Tensor, left: Tensor, right: Tensor, bias: Tensor | None = None) -> None:
    if bias is not None and left.dim() == 2:
        torch.addmm(bias, left, right.T, out=result)
        return
    torch.matmul(left, right.mT, out=result)
    if bias is not None:
        result.add_(bias)


def _convolution(
    padding: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    groups: int,
    *tensors: Tensor,
) -> None:
    result, images, filters = (tensor.movedim(-1, 1) for tensor in tensors)
    if not torch.backends.cudnn.is_acceptable(images):
        none = [0] * len(padding)
        result.copy_(
            torch.convolution(
                images, filters, None, strides, padding, dilations, False, none, groups
            )
        )
        return
    # Only this form writes where it is told to.
    torch.ops.aten.cudnn_convolution.out(
        images,
        filters,
        padding,
        strides,
        dilations,
        groups,
        benchmark=torch.backends.cudnn.benchmark,
        deterministic=True,
        allow_tf32=cuda.Tf32.CONVOLUTION in cuda.Tf32(cuda.tf32()),
        out=result,
    )


def _attention(scale: float, is_causal: bool, result: Tensor, *operands: Tensor) -> None:
    query, key, value, *masks = operands
    mask = masks[0] if masks else None
    result.copy_(
        F.scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal, scale=scale)
    )


def _plausible(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """An axis of one element may have any stride, but cuBLASLt refuses some."""
    found, span = list(strides), 1
    for axis in reversed(range(len(shape))):
        if shape[axis] == 1:
            found[axis] = span
        span = max(span, shape[axis] * found[axis])
    return found


_FUNCTIONS: dict[str, Callable[..., None]] = {
    "matmul": _matmul,
    "convolution": _convolution,
    "attention": _attention,
}


_pools: weakref.WeakValueDictionary[int, torch.cuda.CUDAGraph] = weakref.WeakValueDictionary()
"""By stream, the capture whose pool of temporaries all of that stream's share, since they run in
turn. They must: PyTorch may keep one workspace of cuBLAS's for the stream, in that pool."""


class Library:
    """What `cuda::Library` calls, for one runner. The last of the tensors is the result."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._held: dict[int, torch.cuda.CUDAGraph] = {}
        self._thread = threading.local()

    def call(self, function: str, layouts: Sequence[Layout], settings: Sequence[Any]) -> None:
        with cuda.plainly():
            *operands, result = (
                cuda.tensor_at(
                    address, TORCH_DTYPES[dtype], shape, _plausible(shape, strides), self._device
                )
                for address, dtype, shape, strides in layouts
            )
            _FUNCTIONS[function](*settings, result, *operands)
        self._thread.has_called = True

    def can_capture(self) -> bool:
        """A thread's first call makes the libraries' handles, which no capture allows."""
        # The other allocator adds nodes of its own.
        has_pools = torch.cuda.get_allocator_backend() == "native"
        return hasattr(self._thread, "has_called") and has_pools and writes.is_alone()

    def capture(self, stream: int, *call: Any) -> torch.cuda.CUDAGraph | None:
        with torch.cuda.stream(torch.cuda.ExternalStream(stream, self._device)), cuda.plainly():
            first = _pools.get(stream)
            graph = torch.cuda.CUDAGraph(keep_graph=True)
            try:
                graph.capture_begin(first.pool() if first else None, capture_error_mode="relaxed")
                try:
                    self.call(*call)
                finally:
                    graph.capture_end()
            except RuntimeError:
                return None
        self._held[stream] = _pools.setdefault(stream, graph)
        return graph
