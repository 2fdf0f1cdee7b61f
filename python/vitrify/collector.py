"""Keeps Python's garbage collector out of work that only builds objects which last."""

import contextlib
import gc
import os
from collections.abc import Iterator

_pauses: list[None] = []


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Those would set off a pass over all of PyTorch's, a quarter of a cached first call."""
    if not gc.isenabled():
        yield
        return
    _pauses.append(None)
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        _pauses.pop()


# The thread that would have resumed it is not in the child.
os.register_at_fork(after_in_child=lambda: gc.enable() if _pauses else None)
