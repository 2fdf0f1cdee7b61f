"""What a call on a GPU takes from PyTorch: its allocator and its streams."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from vitrify import _core
from vitrify._torch import cuda
from vitrify.execution.gpu import offload
from vitrify.execution.gpu.library import Library
from vitrify.lowering import layouts


class Host:
    """What `_core.CudaRunner` calls."""

    OutOfMemoryError = torch.OutOfMemoryError
    conform = staticmethod(layouts.conform)
    precision = staticmethod(cuda.tf32)

    def __init__(self, device: torch.device, offloads: bool = False) -> None:
        self._device = device
        self.library = Library(device)
        self.place = offload.place if offloads else None
        self.stream = functools.partial(cuda.current_stream, device.index)

    def allocate(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=self._device)

    def allocate_bytes(self, count: int) -> Tensor:
        return torch.empty(count, dtype=torch.uint8, device=self._device)

    def aligned_copy(self, tensor: Tensor) -> Tensor:
        return layouts.copy_as(tensor, tensor.stride())

    def use_on_current_stream(self, tensor: Tensor) -> None:
        tensor.record_stream(torch.cuda.current_stream(self._device))


def target(device: torch.device, tf32: int) -> _core.CudaTarget:
    """Raises `DeviceError` if Vitrify cannot use the card."""
    card, allowed = _core.open_card(device.index), cuda.Tf32(tf32)
    target = _core.CudaTarget(
        card.multiprocessors,
        card.shared_bytes,
        tf32_matmul=cuda.Tf32.MATMUL in allowed,
        tf32_convolution=cuda.Tf32.CONVOLUTION in allowed,
        ordinal=device.index,
        capability=card.capability,
        driver=card.driver,
    )
    target.pinned_tile, target.pinned_parts = card.pinned_tile, card.pinned_parts
    return target
