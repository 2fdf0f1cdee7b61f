"""`offload_weights` on a GPU: a weight that only preparing reads moves to pinned host memory.

The card reaches that memory by the same kind of address, so the tensor stays on its device for
PyTorch. Anything that reads it still gets the right values, at the speed of the bus.
"""

import warnings
import weakref

import torch
from torch import Tensor, UntypedStorage

from vitrify import _core, _torch
from vitrify._torch import cuda, locks, storage
from vitrify.execution import writes
from vitrify.lowering import layouts

_LEAST_BYTES = 128 << 10
"""Pinning a smaller weight takes longer than its memory is worth."""

_homes: weakref.WeakKeyDictionary[UntypedStorage, _core.PinnedMemory | None] = (
    weakref.WeakKeyDictionary()
)
"""Where each storage has gone, or None if some program reads it in every call."""


def place(tensor: Tensor, is_read: bool) -> bool:
    """Moves a weight off the card or, if it `is_read` in every call, back. Says whether it did."""
    owner, device = tensor.untyped_storage(), tensor.device
    size = owner.nbytes()
    if size < _LEAST_BYTES or torch.cuda.is_current_stream_capturing():
        return False
    with locks.offloading, cuda.plainly():
        if is_read:
            if moves := _homes.get(owner) is not None:
                _move(tensor, UntypedStorage(size, device=device))
            _homes[owner] = None
            return moves
        # The rest of a larger storage may be another tensor's.
        if owner in _homes or not storage.is_own(tensor) or layouts.reach(tensor) < size:
            return False
        try:
            home = _core.PinnedMemory(device.index, size)
            _move(tensor, cuda.storage_at(home.address, size, device))
        except (MemoryError, OSError) as error:
            _homes[owner] = None
            warnings.warn(
                f"offload_weights leaves weights on the card: {error!r}",
                RuntimeWarning,
                stacklevel=1,
            )
            return False
        _homes[owner] = home
        return True


def is_offloaded(tensor: Tensor) -> bool:
    return _homes.get(tensor.untyped_storage()) is not None


def _move(tensor: Tensor, new: UntypedStorage) -> None:
    """Any stream may have work for the old memory, and any may be the next to use the new."""
    old, device = tensor.untyped_storage(), tensor.device
    source, target = (
        cuda.tensor_at(address, torch.uint8, [old.nbytes()], [1], device)
        for address in (storage.start_of_storage(tensor), new.data_ptr())
    )
    torch.cuda.synchronize(device)
    target.copy_(source)
    torch.cuda.synchronize(device)
    with writes.moving(tensor):
        _torch.swap_memory(old, new)
