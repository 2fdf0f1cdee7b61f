"""The `debug` option: decisions go to the standard error, and each stage's text to a folder."""

import itertools
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path

_graph_numbers = itertools.count()

_MAX_NAME = 100
"""Well within any file system's limit."""


class Log:
    """Follows one graph through the compiler."""

    def __init__(self, debug: bool | Path) -> None:
        self.enabled = bool(debug)
        self._name = f"graph-{os.getpid()}-{next(_graph_numbers)}"
        self._folder = debug / self._name if isinstance(debug, Path) else None
        self._file_numbers = itertools.count()

    def note(self, message: str) -> None:
        if self.enabled:
            print(f"vitrify: {self._name}: {message}", file=sys.stderr)

    def save(self, stage: str, text: Callable[[], str]) -> None:
        if self._folder is not None:
            self._folder.mkdir(parents=True, exist_ok=True)
            name = re.sub(r"[^\w.]+", "-", stage)[:_MAX_NAME]
            (self._folder / f"{next(self._file_numbers):03}-{name}.txt").write_text(text())

    def observer(self) -> Callable[[str, str], None] | None:
        """What the core should call with each stage's text, if anything."""
        return (lambda stage, text: self.save(stage, lambda: text)) if self._folder else None
