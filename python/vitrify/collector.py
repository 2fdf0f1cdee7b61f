"""Keeps Python's garbage collector out of work that only builds objects which last."""

import contextlib
import gc
import os
from collections.abc import Iterator

_MOST_FROZEN_BY_PYTHON = 10_000
"""Some releases start with a few hundred. A program that has imported PyTorch would have more."""

_pauses: list[None] = []
_freezes: list[None] = []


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


@contextlib.contextmanager
def sparing_older_objects() -> Iterator[None]:
    """Dynamo ends each trace with a full pass, which then only visits what the trace has made."""
    if _freezes or gc.get_freeze_count() > _MOST_FROZEN_BY_PYTHON:
        yield
        return
    _freezes.append(None)
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
        _freezes.clear()


def _resume() -> None:
    """The thread that would have is not in a child."""
    if _pauses:
        gc.enable()
    if _freezes:
        gc.unfreeze()
        _freezes.clear()


os.register_at_fork(after_in_child=_resume)
