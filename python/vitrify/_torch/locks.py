"""Every lock that a call or a compile may hold.

A forked child has only the thread that forked, so `fork` first waits for the others to let go of
them all. The child then inherits no half-made graph, calibration or call hook.
"""

import os
import threading
import time
from typing import Any

from vitrify._torch import compiled_calls, dynamo, scope

settling = threading.RLock()
"""Held while the quantization of a set of weights is calibrated and chosen, and while a call
generates code."""
hooking = threading.RLock()
"""Held while `vitrify.compile` changes a module's attributes."""
offloading = threading.Lock()
"""Held while a weight moves to a file."""
weights = threading.RLock()
"""Held while a weight is examined for writes."""

_POLL_SECONDS = 0.01
"""Nothing beside a compile."""


class _Compiling(threading.local):
    """Dynamo's lock, unless another backend has it: a fork would not wait for that without us."""

    is_held = False

    def acquire(self) -> None:
        while not dynamo.COMPILE_LOCK.acquire(timeout=_POLL_SECONDS):
            if scope.is_another_backend_compiling():
                return
        self.is_held = True

    def release(self) -> None:
        if self.is_held:
            self.is_held = False
            dynamo.COMPILE_LOCK.release()


_OUTERMOST_FIRST: tuple[Any, ...] = (settling, _Compiling(), hooking, offloading, weights)


class _Guards:
    """Dynamo checks a graph's guards under a native lock, for which a fork cannot wait.

    So a child that may have inherited one held drops Vitrify's graphs, and traces them again.
    """

    may_be_locked = False

    def before_fork(self) -> None:
        time.sleep(0)  # A fresh turn with Python's lock, so that no other thread runs from here on.
        self.may_be_locked = compiled_calls.is_another_thread_calling()

    def in_child(self) -> None:
        if self.may_be_locked:
            scope.drop_our_graphs()


# Python runs the handlers before a fork in reverse order.
_guards = _Guards()
os.register_at_fork(before=_guards.before_fork, after_in_child=_guards.in_child)
for _lock in reversed(_OUTERMOST_FIRST):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )
