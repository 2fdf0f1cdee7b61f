"""Lets stored data find the modules that it names, where those have moved since."""

import importlib
import sys
import types
from typing import Any

MOVED = {
    "vitrify.mounting.hooks": "vitrify.frontend.inplace.users_hooks",
    "vitrify.mounting.mounts": "vitrify.frontend.inplace.call_hooks",
    "vitrify.mounting.parts": "vitrify.frontend.inplace.entry_points",
    "vitrify.quantizing.calibration": "vitrify.calibration",
    "vitrify.reports.comparison": "vitrify.execution.comparison",
    "vitrify.serving.program": "vitrify.runtime.program",
    "vitrify.serving.stand_ins": "vitrify.runtime.stand_ins",
}
"""Pickles name these, and so do the scripts that `find_divergence` wrote."""


class _Forwarding(types.ModuleType):
    """Imports nothing until it is asked, as a program's pickle must load without PyTorch."""

    def __getattr__(self, name: str) -> Any:
        if self.__name__ not in MOVED or name.startswith("__"):
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(MOVED[self.__name__]), name)


def install() -> None:
    for name in MOVED:
        for each in (name.rpartition(".")[0], name):
            sys.modules.setdefault(each, _Forwarding(each))
