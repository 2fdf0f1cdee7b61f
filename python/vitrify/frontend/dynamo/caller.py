"""Who is calling compiled code, and what the user calls each layer of that: its module's path."""

import re
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Protocol

from torch import nn
from torch.fx import Node

from vitrify._torch import compiled_calls, shortcuts
from vitrify.errors import OptionError

_STEP = re.compile(r"\['?([^\]']+)'?\]|(\w+)")


class InPlace(Protocol):
    """A function or a method that `vitrify.compile` compiles."""

    name: str
    path: str

    @property
    def owner(self) -> nn.Module | None: ...

    @property
    def compiler(self) -> object:
        """It is the same for all the parts of one object."""


class _Thread(threading.local):
    entry_point: InPlace | None = None
    """The one that this thread is running or compiling."""


thread = _Thread()


def traced_name(call: Node) -> str:
    """The path from the first variable of the function that was traced, which may be a block's."""
    stack = call.meta.get("nn_module_stack") or {}
    if not stack:
        return ""
    path, _ = list(stack.values())[-1]
    steps = [index or attribute for index, attribute in _STEP.findall(path)]
    return ".".join(step for step in steps[2:] if step != "_modules")


def layer_names() -> dict[int, list[str]]:
    """One graph may serve many blocks, so only a call can tell which of them it runs."""
    if (entry_point := thread.entry_point) and entry_point.owner is not None:
        called, prefix = entry_point.owner, entry_point.path
    elif (call := compiled_calls.current()) and (wrapped := call.module()) is not None:
        called, prefix = wrapped, ""
    else:
        return {}
    names = defaultdict(list)
    for path, module in called.named_modules(prefix=prefix, remove_duplicate=False):
        if not isinstance(module, nn.Embedding):
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                names[id(tensor)].append(path)
    return names


def model() -> Callable[..., Any]:
    if (function := shortcuts.running_function()) is not None:
        return function
    if (call := compiled_calls.current()) is None:
        raise OptionError("calibration needs a model from torch.compile or vitrify.compile")
    return call.compiled()
