"""Finds out whether memory is a private mapping of a file, as a checkpoint's weights often are."""

import weakref
from dataclasses import dataclass
from pathlib import Path


@dataclass(eq=False)
class PrivateFile:
    begin: int
    size: int


_known: weakref.WeakSet[PrivateFile] = weakref.WeakSet()
"""Each lasts as long as a storage within it, which keeps it mapped."""


def private_file(begin: int, size: int) -> PrivateFile | None:
    """No other process writes to such memory, and no allocator will ever be given it."""
    for known in _known:
        if known.begin <= begin and begin + size <= known.begin + known.size:
            return known
    found = []
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, rest = line.split(b" ", 1)
        low, high = (int(address, 16) for address in addresses.split(b"-"))
        if low < begin + size and begin < high:
            permissions, _, _, inode = rest.split()[:4]
            if inode == b"0" or b"p" not in permissions:
                return None
            found += [low, high]
    if not found:
        return None
    _known.add(file := PrivateFile(found[0], found[-1] - found[0]))
    return file
