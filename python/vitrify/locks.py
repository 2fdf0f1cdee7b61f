"""Every lock that a call or a compile may hold.

A forked child has only the thread that forked, so `fork` first waits for the others to let go of
them all. The child then inherits no half-made graph, calibration or mount.
"""

import os
import threading

from vitrify import internals

settling = threading.RLock()
"""Held while the quantization of a set of weights is calibrated and chosen."""
mounting = threading.RLock()
"""Held while `vitrify.compile` changes a module's attributes."""
offloading = threading.Lock()
"""Held while a weight moves to a file."""

_OUTERMOST_FIRST = (settling, internals.COMPILE_LOCK, mounting, offloading)

# Python runs the handlers before a fork in reverse order.
for _lock in reversed(_OUTERMOST_FIRST):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )
