"""`offload_weights`: once something is prepared from a weight, its pages move to a mapped file.

The weight keeps its address and its contents, so nothing else needs to know. A read brings pages
back as the system's cache, and a write takes a private copy of them.
"""

import ctypes
import mmap
import os
import tempfile
import warnings
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from vitrify import _core, _torch
from vitrify._torch import locks
from vitrify._torch.storage import address, start_of_storage
from vitrify.execution import mappings, writes
from vitrify.lowering import layouts

_LEAST_BYTES = 32 * mmap.PAGESIZE
"""A smaller weight is not worth a file and a mapping."""

_LEAST_SHARE = 1 / 4
"""With less of a weight than this in memory, it is in a file already."""

_adopted: set[int] = set()
"""The addresses of the allocations that `_release` will free."""


def watcher(setting: bool | Path) -> Callable[[Tensor], None]:
    """What to do with each weight from which something was prepared."""

    def watch_and_offload(tensor: Tensor) -> None:
        writes.confirm(tensor)
        try:
            with locks.offloading:
                _offload(tensor, setting if isinstance(setting, Path) else None)
        except OSError as error:
            message = f"offload_weights leaves weights in memory: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    return watch_and_offload if setting else writes.confirm


def resident_bytes(tensor: Tensor) -> int:
    """The size of those pages of a tensor that are in memory, or of all if the system won't say."""
    begin, size = address(tensor), layouts.reach(tensor)
    first, end = begin // mmap.PAGESIZE, -(-(begin + size) // mmap.PAGESIZE)
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as table:
            entries = os.pread(table.fileno(), 8 * (end - first), 8 * first)
    except OSError:
        return size
    # The highest bit of a page's entry says that it is present.
    return min(size, int((np.frombuffer(entries, np.int64) < 0).sum()) * mmap.PAGESIZE)


def _offload(tensor: Tensor, folder: Path | None) -> None:
    begin, size = address(tensor), layouts.reach(tensor)
    if size < _LEAST_BYTES or resident_bytes(tensor) < max(_LEAST_BYTES, size * _LEAST_SHARE):
        return
    storage = tensor.untyped_storage()
    # Only memory from PyTorch's own allocator is resizable, and only until NumPy has seen it.
    is_pytorchs = storage.resizable() and not tensor.is_pinned()
    if not (
        is_pytorchs or start_of_storage(tensor) in _adopted or mappings.private_file(begin, size)
    ):
        raise OSError("they are pinned, or shared with NumPy or with other processes")
    with _new_file(folder) if folder else _new_file_on_a_disk() as file, locks.weights:
        if is_pytorchs:
            _adopt(storage)
        if error := _core.offload(begin, size, file.fileno()):
            raise OSError(error, os.strerror(error))
        writes.note_offloaded(tensor)


def _adopt(storage: UntypedStorage) -> None:
    """Has `_release` called before the allocator gets this memory back, however that happens."""
    begin, size = storage.data_ptr(), storage.nbytes()
    memory = (ctypes.c_byte * size).from_address(begin)
    allocation = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    _torch.swap_memory(storage, allocation)
    _adopted.add(begin)
    weakref.finalize(memory, _release, allocation).atexit = False


def _release(allocation: UntypedStorage) -> None:
    _adopted.remove(allocation.data_ptr())
    _core.unmap_files(allocation.data_ptr(), allocation.nbytes())


def _new_file(folder: Path) -> IO[bytes]:
    """It has no name, so it goes with its last mapping, even if the process is killed."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return tempfile.TemporaryFile(dir=folder)


def _new_file_on_a_disk() -> IO[bytes]:
    caches = Path(os.environ.get("XDG_CACHE_HOME", ""))
    if not caches.is_absolute():  # Its specification has a relative one ignored.
        caches = Path(os.path.expanduser("~/.cache"))
    folders = Path(os.environ.get("VITRIFY_CACHE_DIR") or caches / "vitrify"), Path("/var/tmp")
    reasons = []
    for folder in folders:
        try:
            file = _new_file(folder)
        except OSError as error:
            reasons.append(f"{folder}: {error.strerror}")
            continue
        if not _core.is_held_in_memory(file.fileno()):
            return file
        file.close()
        reasons.append(f"{folder} is itself held in memory")
    raise OSError(f"{'; '.join(reasons)}. Give the option a folder on a disk")
