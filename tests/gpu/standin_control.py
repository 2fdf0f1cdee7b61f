"""Control of the stand-in for CUDA's libraries, which must be in LD_PRELOAD.

The context managers first run all queued work, and do so again as they end, so that each applies
to exactly the work that was launched within it.
"""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
from collections.abc import Callable, Iterator
from ctypes import byref, c_bool, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

import torch

DEVICES = 4
WIDTHS = (1, 2, 4, 8, 16)
ERRORS = {
    "CUDA_ERROR_INVALID_VALUE": 1,
    "CUDA_ERROR_OUT_OF_MEMORY": 2,
    "CUDA_ERROR_NOT_INITIALIZED": 3,
    "CUDA_ERROR_NO_DEVICE": 100,
    "CUDA_ERROR_INVALID_PTX": 218,
    "CUDA_ERROR_UNSUPPORTED_PTX_VERSION": 222,
    "CUDA_ERROR_ILLEGAL_ADDRESS": 700,
    "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES": 701,
    "CUDA_ERROR_LAUNCH_FAILED": 719,
    "CUDA_ERROR_UNKNOWN": 999,
}
_REMEMBERED_LAUNCHES = 4096
_STORED_BY_KERNEL = 2

_process = ctypes.CDLL(None)
_Replay = ctypes.CFUNCTYPE(c_bool)
# A graph can be replayed at any time, so its callbacks are never freed.
_replays: list[Any] = []


@dataclasses.dataclass(frozen=True)
class Counters:
    """What has happened since `reset_counters`. Work is in `blocks` and after once it has run."""

    launches: int
    # Synchronisations, frees, copies to pageable memory and `item()`, but no eager operation.
    waits: int
    # Of the driver's graphs, whose kernels are not among the launches.
    graph_launches: int
    node_updates: int
    graphs: int
    early_starts: int
    # Calls that used each device's context: all of them, and those through the driver interface.
    calls: tuple[int, ...]
    driver_calls: tuple[int, ...]
    blocks: int
    instructions: int
    matrix_instructions: int
    # Bytes by the width of the access.
    global_bytes: dict[int, int]
    shared_bytes: dict[int, int]
    # None unless a kernel that touched memory ran under `counting_traffic`.
    global_requests: int | None
    global_sectors: int | None
    shared_requests: int | None
    bank_conflicts: int | None


class Launch(NamedTuple):
    stream: int
    function: int
    device: int
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    kernel: str
    slots: tuple[int, ...]
    """The first of its arguments."""
    maps: tuple[bytes, ...]


class _Counters(ctypes.Structure):
    _fields_ = (
        ("launches", c_uint64),
        ("waits", c_uint64),
        ("graph_work", c_uint64 * 4),
        ("calls", c_uint64 * DEVICES),
        ("driver_calls", c_uint64 * DEVICES),
        ("work", c_uint64 * 3),
        ("global_bytes", c_uint64 * len(WIDTHS)),
        ("shared_bytes", c_uint64 * len(WIDTHS)),
        ("traffic", c_uint64 * 4),
    )


class _Launch(ctypes.Structure):
    _fields_ = (
        ("stream", c_uint64),
        ("function", c_uint64),
        ("device", c_int),
        ("shared_bytes", c_uint32),
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        ("kernel", ctypes.c_char * 128),
        ("slots", c_uint64 * 64),
        ("maps", ctypes.c_uint8 * 128 * 2),
        ("map_count", c_uint64),
    )


_settings = {
    "memory_limit": 2**64 - 1,
    "sampled_blocks": 0,
    "skips_kernels": False,
    "checks_unwritten": True,
    "counts_traffic": False,
    "surveys": False,
}


def _call(name: str, *arguments: object) -> None:
    if getattr(_process, name)(*arguments):
        raise RuntimeError(f"CUDA error: {last_fault()}")


def is_active() -> bool:
    return hasattr(_process, "standin_counters")


def counters(of: Launch | None = None) -> Counters:
    """Of everything, or the work of one kernel that ran under `surveying`."""
    raw = _Counters()
    if of is None:
        _call("standin_counters", byref(raw))
    else:
        _call("standin_surveyed", c_void_p(of.function), byref(raw))
    return Counters(
        raw.launches,
        raw.waits,
        *raw.graph_work,
        tuple(raw.calls),
        tuple(raw.driver_calls),
        *raw.work,
        dict(zip(WIDTHS, raw.global_bytes, strict=True)),
        dict(zip(WIDTHS, raw.shared_bytes, strict=True)),
        *(raw.traffic if any(raw.traffic) else [None] * len(raw.traffic)),
    )


def reset_counters() -> None:
    """Also forgets the launches."""
    _call("standin_reset_counters")


def launches() -> list[Launch]:
    """The most recent launches, oldest first. A graph's are listed as it is captured."""
    records, count = (_Launch * _REMEMBERED_LAUNCHES)(), c_size_t(_REMEMBERED_LAUNCHES)
    _call("standin_launches", records, byref(count))
    return [
        Launch(
            r.stream,
            r.function,
            r.device,
            tuple(r.grid),
            tuple(r.block),
            r.shared_bytes,
            r.kernel.decode(),
            tuple(r.slots),
            tuple(map(bytes, r.maps[: r.map_count])),
        )
        for r in records[: count.value]
    ]


def live_graphs() -> int:
    """How many of the driver's executable graphs have not been destroyed."""
    return _process.standin_live_graphs()


def pending(stream: torch.cuda.Stream | None = None) -> int:
    """How many pieces of work are queued on a stream, by default the current one."""
    stream = torch.cuda.current_stream() if stream is None else stream
    count = c_size_t()
    _call("standin_pending", stream.device_index, c_void_p(stream.cuda_stream), byref(count))
    return count.value


def last_fault() -> str:
    """Why a kernel or a call last failed; empty if none has."""
    text = ctypes.create_string_buffer(4096)
    _process.standin_last_fault(text, c_size_t(len(text)))
    return text.value.decode()


def clear_fault() -> None:
    """Revives the devices after a kernel's fault, which no real driver can do."""
    _call("standin_clear_fault")


@contextlib.contextmanager
def failing(symbol: str, error: int | str, after: int = 0) -> Iterator[None]:
    """Lets `after` calls of a driver or runtime function through, and fails all that follow."""
    if not hasattr(_process, symbol):
        raise ValueError(f"the stand-in has no function {symbol}")
    status = ERRORS[error] if isinstance(error, str) else error
    _call("standin_inject", symbol.encode(), status, c_uint64(after))
    try:
        yield
    finally:
        _call("standin_inject", symbol.encode(), 0, c_uint64(0))


@contextlib.contextmanager
def _setting(name: str, value: int) -> Iterator[None]:
    def change(new: int) -> None:
        _call("standin_settle")
        _settings[name] = new
        _call("standin_configure", *map(c_uint64, _settings.values()))

    previous = _settings[name]
    change(value)
    try:
        yield
    finally:
        change(previous)


def memory_limit(size: int) -> contextlib.AbstractContextManager[None]:
    """Gives each device this many bytes in all, counting those that are already allocated."""
    return _setting("memory_limit", size)


def sampled_blocks(count: int) -> contextlib.AbstractContextManager[None]:
    """Runs only some blocks of each launch, and so allows reads of unwritten global memory."""
    return _setting("sampled_blocks", count)


def skipping_kernels() -> contextlib.AbstractContextManager[None]:
    return _setting("skips_kernels", True)


def allowing_unwritten_reads() -> contextlib.AbstractContextManager[None]:
    return _setting("checks_unwritten", False)


def counting_traffic() -> contextlib.AbstractContextManager[None]:
    """Counts requests, sectors and bank conflicts, which slows the interpreter."""
    return _setting("counts_traffic", True)


def surveying() -> contextlib.AbstractContextManager[None]:
    """Runs each kernel only once after `reset_counters`, and counts its work apart."""
    return _setting("surveys", True)


def _view(tensor: torch.Tensor, start: int, dtype: torch.dtype) -> torch.Tensor:
    """A CPU tensor laid out like `tensor`, whose storage is at `start`."""
    storage = torch._C._construct_storage_from_data_pointer(
        start, torch.device("cpu"), tensor.untyped_storage().nbytes()
    )
    view = torch.empty(0, dtype=dtype, device="cpu")
    return view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _locate(tensor: torch.Tensor, writes: bool, is_silent: bool = False) -> tuple[int, int]:
    """The host addresses of a tensor's storage and of its flags."""
    offset = tensor.storage_offset() * tensor.element_size()
    # Only a mutable pointer ends copy-on-write sharing.
    is_told = writes and not is_silent
    address = tensor.data_ptr() if is_told else torch._C._data_address(tensor) + offset
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    defined = (last + 1) * tensor.element_size() if writes else 0
    data, flags = c_uint64(), c_uint64()
    _call("standin_locate", c_uint64(address), c_uint64(defined), byref(data), byref(flags))
    return data.value - offset, flags.value - offset


def borrowed_view(tensor: torch.Tensor, writes: bool, is_silent: bool = False) -> torch.Tensor:
    """Like `host_view`, but it keeps no memory alive. PyTorch never hears of a silent write."""
    if tensor.numel() == 0:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    view = _view(tensor, _locate(tensor, writes, is_silent)[0], tensor.dtype)
    view = view.conj() if tensor.is_conj() else view
    return view._neg_view() if tensor.is_neg() else view


def host_view(tensor: torch.Tensor, writes: bool = False) -> torch.Tensor:
    """A CPU tensor on a CUDA tensor's memory. It waits for nothing.

    With `writes`, kernels may then read the tensor without it counting as unwritten.
    """
    view = borrowed_view(tensor, writes)
    view.untyped_storage().owner = tensor.untyped_storage()
    return view


def mark() -> None:
    """Runs all queued work, and forgets what kernels have written."""
    _call("standin_settle")
    _call("standin_mark")


def written_mask(tensor: torch.Tensor) -> torch.Tensor:
    """Runs all queued work, and tells which elements kernels have written whole since `mark`."""
    _call("standin_settle")
    if tensor.numel() == 0:
        return torch.zeros(tensor.shape, dtype=torch.bool)
    width = min(tensor.element_size(), 8)
    dtype = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[width]
    real = torch.view_as_real(tensor)[..., 0] if tensor.element_size() > width else tensor
    stored = int.from_bytes(bytes([_STORED_BY_KERNEL] * width), "little")
    return _view(real, _locate(real, writes=False)[1], dtype) & stored == stored


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """Leaves this thread's calls and waits out of the counters."""
    _process.standin_uncounted(1)
    try:
        yield
    finally:
        _process.standin_uncounted(-1)


def catch_up(device: int) -> bool:
    """Runs the work of a device's current stream, or returns False if that is capturing."""
    capturing = c_bool()
    stream = c_void_p(torch._C._cuda_getCurrentRawStream(device))
    _call("standin_catch_up", device, stream, byref(capturing))
    return not capturing.value


def enqueue(device: int, function: Callable[[], bool]) -> None:
    """Queues a function, which returns whether it succeeded, on a device's current stream."""
    _replays.append(_Replay(function))
    stream = c_void_p(torch._C._cuda_getCurrentRawStream(device))
    _call("standin_enqueue", device, stream, _replays[-1])
