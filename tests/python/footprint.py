"""What the process holds, apart from whatever garbage the earlier tests have left."""

import gc
import mmap
from pathlib import Path

import vitrify


def collect():
    """One collection may only let go of what the next can free."""
    while gc.collect():
        pass


def prepared_bytes():
    collect()
    return vitrify.statistics().prepared_bytes


def resident_bytes(with_files=True):
    collect()
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident if with_files else resident - shared) * mmap.PAGESIZE
