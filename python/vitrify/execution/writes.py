"""Sees every write to a weight, by giving each state of its contents a number: its *generation*.

A storage is marked, and PyTorch takes the mark off before it lets anything write. While the mark is
there, a call needs only look the generation up. Without it, a hash says whether the contents have
really changed. A GPU's count as changed, since reading them means waiting, unless a calibration
depends on them. Memory that can be written without PyTorch, as by NumPy or by another process, gets
no mark.
"""

import contextlib
import itertools
import sys
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from vitrify import _core
from vitrify._torch import cuda, is_plain, list_writes, locks, storage
from vitrify.execution import mappings
from vitrify.lowering import layouts

Span = tuple[int, int]
"""An address, and a number of bytes."""

SETTLING_SECONDS = 1.0
"""Another thread may be amid a write, having taken the mark off before it was put back. So the mark
is trusted only once the contents have been still for this long."""


_HASHED_AT_ONCE = 1 << 22
"""On a GPU, each of these bytes takes 24 more for a moment."""
_MIXER = 0x1E3779B97F4A7C15


class _Contents(NamedTuple):
    hash: int
    generation: int


@dataclass
class _Memory:
    """What is known of a storage."""

    span: Span
    is_own: bool
    """Whether PyTorch allocated it, for this process alone."""
    file: mappings.PrivateFile | None
    mark: int = 0
    """A number for the mark that it was last given, or 0 if it could not have one."""
    settles_at: float = 0
    is_compared: bool = False
    """Whether its generation must outlast a write that changes nothing."""
    contents: dict[Span, _Contents] = field(default_factory=dict)

    def distrust(self) -> None:
        for span in list(self.contents):
            if trusted.pop(span, None):
                _core.unbind_weights()

    def hash(self, span: Span) -> int:
        return _core.hash_contents(*span, self.file is not None)


trusted: dict[Span, int] = {}
"""Generations that hold for as long as the storage has its mark. C++ binds weights to these."""

_memories: dict[int, _Memory] = {}
"""By the `id` of the storage."""
_numbers = itertools.count(1)
_marks_given = 0


def generation(tensor: Tensor) -> int:
    span = storage.address(tensor), layouts.reach(tensor)
    if not tensor.is_cpu:
        with locks.weights:
            if not (memory := _follow(tensor)).is_compared:
                memory.is_compared = True
                memory.distrust()
    return (storage.is_unwritten(tensor) and trusted.get(span)) or examine(tensor, span)


def examine(tensor: Tensor, span: Span) -> int:
    """The generation of a span of a tensor's storage that is not in `trusted`, or has no mark."""
    with locks.weights:
        memory = _follow(tensor)
        if not (memory.mark and storage.is_unwritten(tensor)):
            _mark(memory, tensor)
        is_settled = bool(memory.mark) and time.monotonic() >= memory.settles_at
        if tensor.is_cpu:
            found = memory.hash(span)
        elif memory.is_compared:
            found = _hash_on_gpu(span, tensor.device)
        else:
            found = memory.mark if is_settled else next(_numbers)
        known = memory.contents.get(span)
        if known is None or known.hash != found:
            if known and tensor.is_cpu and memory.settles_at:
                memory.settles_at, is_settled = time.monotonic() + SETTLING_SECONDS, False
            known = memory.contents[span] = _Contents(found, next(_numbers))
        if is_settled:
            trusted[span] = known.generation
        return known.generation


def _hash_on_gpu(span: Span, device: torch.device) -> int:
    """A sum of the bytes, each times an odd number of its own."""
    with cuda.plainly():
        contents = cuda.tensor_at(span[0], torch.uint8, [span[1]], [1], device)
        places = torch.arange(1, min(span[1], _HASHED_AT_ONCE) + 1, device=device) * _MIXER
        factors = (places ^ places >> 29) * _MIXER | 1
        sums = [(part * factors[: len(part)]).sum() for part in contents.split(_HASHED_AT_ONCE)]
        return hash(tuple(torch.stack(sums).tolist()))


@contextlib.contextmanager
def moving(tensor: Tensor) -> Iterator[None]:
    """A tensor whose contents get new memory meanwhile keeps its generation."""
    with locks.weights:
        old = _follow(tensor)
        known = old.contents.get((storage.address(tensor), layouts.reach(tensor)))
        yield
        new = _follow(tensor)
        new.is_own, new.is_compared = old.is_own, old.is_compared
        if known and old.is_compared:
            new.contents[storage.address(tensor), layouts.reach(tensor)] = known


def confirm(tensor: Tensor) -> None:
    """Drops what has just been prepared from a tensor, if another thread wrote to it meanwhile."""
    with locks.weights:
        memory = _follow(tensor)
        start = storage.address(tensor)
        if (memory.mark and not storage.is_unwritten(tensor)) or any(
            span[0] == start and span not in trusted and memory.hash(span) != known.hash
            for span, known in memory.contents.items()
        ):
            forget(tensor)


def note_offloaded(tensor: Tensor) -> None:
    """The same contents now lie in a file. The caller has held `locks.weights` since they moved."""
    memory = _follow(tensor)
    memory.file = mappings.PrivateFile(*memory.span)
    start = storage.address(tensor)
    current = {
        span: x for span, x in memory.contents.items() if span[0] == start or span in trusted
    }
    _mark(memory, tensor)
    memory.contents = {span: x._replace(hash=memory.hash(span)) for span, x in current.items()}


class Witness:
    """Tells whether some tensors hold what these did. It keeps none alive."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._generations = list(map(generation, tensors))
        self._last: object = None

    def agrees(self, tensors: Sequence[Tensor]) -> bool:
        state = _marks_given, list(map(storage.address, tensors))
        if state == self._last and all(map(storage.is_unwritten, tensors)):
            return True
        self._last = state if list(map(generation, tensors)) == self._generations else None
        return self._last is not None


def forget(tensor: Tensor) -> None:
    """Drops whatever was prepared from a tensor's storage, and has the next call examine it."""
    with locks.weights:
        if memory := _memories.get(id(tensor.untyped_storage())):
            _drop(memory)


def bytes_without_a_mark(tensors: Iterable[Tensor]) -> int:
    """How much of them every call must read."""
    found = map(
        _memories.get, {id(tensor.untyped_storage()) for tensor in tensors if is_plain(tensor)}
    )
    return sum(size for x in found if x and not (x.mark or x.file) for _, size in x.contents)


def _follow(tensor: Tensor) -> _Memory:
    """What was prepared from a storage goes when its memory does."""
    owner = tensor.untyped_storage()
    key, span = id(owner), (storage.start_of_storage(tensor), owner.nbytes())
    if (memory := _memories.get(key)) is None:
        weakref.finalize(owner, _release, key).atexit = False
    elif memory.span == span:
        return memory
    else:
        _drop(memory)
    is_own = storage.is_own(tensor)
    file = None if is_own or not tensor.is_cpu else mappings.private_file(*span)
    memory = _memories[key] = _Memory(span, is_own, file)
    return memory


def _mark(memory: _Memory, tensor: Tensor) -> None:
    global _marks_given
    _marks_given += 1
    memory.distrust()
    had_mark, memory.mark = memory.mark, 0
    if not tensor.is_cpu:
        list_writes.install()
    if (memory.is_own or memory.file) and not storage.may_have_arrays(tensor):
        storage.mark_unwritten(tensor)
        memory.mark = next(_numbers) if storage.is_unwritten(tensor) else 0
    # A GPU's new weight is spared the wait, during which each call would prepare it.
    may_race = (tensor.is_cpu or had_mark) and not is_alone()
    memory.settles_at = time.monotonic() + SETTLING_SECONDS if may_race else 0


def is_alone() -> bool:
    """Whether every other thread of Python's is waiting in the standard library."""
    me = threading.get_ident()
    return all(
        frame.f_globals.get("__name__", "").partition(".")[0] in sys.stdlib_module_names
        and frame.f_code.co_name != "run"  # A thread's own target may be a method of a tensor.
        for thread, frame in sys._current_frames().items()
        if thread != me
    )


def _drop(memory: _Memory) -> None:
    memory.distrust()
    _core.forget_weights(*memory.span)


def _release(key: int) -> None:
    _drop(_memories.pop(key))
