"""A storage's address, and an exact sign of whether it has been written to.

Copy-on-write makes PyTorch take note whenever anything asks for a pointer through which it could
write, whichever view it asks through. Newer releases do that with a hook, which Vitrify takes for
itself. There copy-on-write would not do: it binds a GPU's storage to a stream, and forbids any
graph to capture a read of it.
"""

import contextlib
import ctypes
from collections.abc import Callable

import torch
from torch import Tensor

from vitrify import _core

start_of_storage: Callable[[Tensor], int] = torch._C._data_address  # type: ignore[attr-defined]
_storage_of: Callable[[Tensor], int] = torch._C._storage_address  # type: ignore[attr-defined]

_COPY_ON_WRITE_HOOK = "_ZN3c104impl3cow15materialize_cowEPNS_11StorageImplE"
SEARCHED_BYTES = 96
"""Of a `c10::StorageImpl`, which is longer."""


def _address(tensor: Tensor) -> int:
    if not tensor.numel():
        return 0
    return start_of_storage(tensor) + int(tensor.storage_offset()) * tensor.element_size()


address: Callable[[Tensor], int] = getattr(Tensor, "const_data_ptr", _address)
"""As `data_ptr`, but for reading alone."""


def _clone_lazily(tensor: Tensor) -> None:
    """With the clone gone, the next write copies nothing."""
    with contextlib.suppress(RuntimeError):  # The memory is not PyTorch's own.
        torch._lazy_clone(tensor.detach())


def _find_hooks() -> _core.StorageHooks | None:
    """Sees where copy-on-write puts its own, and which flag it sets just before that place."""
    theirs = getattr(ctypes.CDLL(torch._C.__file__), _COPY_ON_WRITE_HOOK, None)
    if theirs is None:
        return None
    # The backend may be loaded while a model is being traced.
    with torch.utils._python_dispatch._disable_current_modes(), torch._C.DisableTorchFunction():
        probe = torch.empty(1, device="cpu")
        before = ctypes.string_at(_storage_of(probe), SEARCHED_BYTES)
        _clone_lazily(probe)
        after = ctypes.string_at(_storage_of(probe), SEARCHED_BYTES)
        hook = after.find(bytes(ctypes.cast(theirs, ctypes.c_void_p)))
        flags = [i for i in range(max(hook - 8, 0), hook) if (before[i], after[i]) == (0, 1)]
        if len(flags) == 1:
            hooks = _core.StorageHooks(_storage_of, hook, flags[0])
            probe.data_ptr()
            hooks.mark_unwritten(probe)
            was_marked = hooks.is_unwritten(probe)
            probe.data_ptr()
            if was_marked and not hooks.is_unwritten(probe):
                return hooks
    raise ImportError("a storage keeps its hook for writes in another way")


_hooks = _find_hooks()

is_unwritten: Callable[[Tensor], bool] = _hooks.is_unwritten if _hooks else torch._C._is_cow_tensor
mark_unwritten: Callable[[Tensor], None] = _hooks.mark_unwritten if _hooks else _clone_lazily
"""A storage that cannot be marked always seems to have been written to."""


def is_own(tensor: Tensor) -> bool:
    """Whether PyTorch allocated the memory, for this process alone."""
    owner = tensor.untyped_storage()
    if not tensor.is_cpu:
        return owner.resizable()
    if owner.resizable():
        return not owner.is_shared()
    # What `torch.load` has read cannot be resized. But copy-on-write takes only such memory.
    _clone_lazily(tensor)
    is_taken: bool = torch._C._is_cow_tensor(tensor)
    tensor.data_ptr()
    return is_taken


def may_have_arrays(tensor: Tensor) -> bool:
    """An array forbids resizing for good, and holds the storage through a tensor of its own."""
    owner = tensor.untyped_storage()
    return tensor.is_cpu and not owner.resizable() and torch._C._storage_Use_Count(owner._cdata) > 2
