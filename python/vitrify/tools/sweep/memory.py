"""The memory that this process holds, and that another could still have. All is in bytes."""

import contextlib
from pathlib import Path

_CONTROL_GROUPS = (
    ("sys/fs/cgroup", "memory.max", "anon"),
    ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
)
"""Where a container finds its limit, and its use apart from files, in Linux's two interfaces."""


def _field(file: Path, name: str) -> int:
    lines = (line.replace(":", " ").split() for line in file.read_text().splitlines())
    _, number, *unit = next(words for words in lines if words[:1] == [name])
    return int(number) * (1024 if unit else 1)


def peak() -> int:
    return _field(Path("/proc/self/status"), "VmHWM")


def forget_peak() -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def available(root: Path = Path("/")) -> int:
    amounts = [_field(root / "proc/meminfo", "MemAvailable")]
    for folder, limit, used in _CONTROL_GROUPS:
        # Without a limit, its file is missing or says "max".
        with contextlib.suppress(OSError, ValueError, StopIteration):
            most = int((root / folder / limit).read_text())
            amounts.append(most - _field(root / folder / "memory.stat", used))
    return min(amounts)
