"""What the stack tells of the call of `torch.compile` that is under way."""

import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

from torch import nn
from torch._dynamo import eval_frame, external_utils

_INLINING_WRAPPER = external_utils.wrap_inline(len).__code__
"""Dynamo puts this around what it would not trace by itself, such as PyTorch's own modules."""


def _locals_of(matches: Callable[[FrameType], bool]) -> Mapping[str, Any] | None:
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next((frame.f_locals for frame in frames if matches(frame)), None)


def _is_compiled_call(frame: FrameType) -> bool:
    return frame.f_globals is vars(eval_frame) and frame.f_code.co_name == "compile_wrapper"


def is_another_thread_calling() -> bool:
    """Whether one is within a call of anything that `torch.compile` gave."""
    tops = (top for thread, top in sys._current_frames().items() if thread != threading.get_ident())
    return any(_is_compiled_call(frame) for top in tops for frame, _ in traceback.walk_stack(top))


def running_function() -> Callable[..., Any] | None:
    """An equal of what `torch.compile` returned, within a call of that."""
    found = _locals_of(_is_compiled_call)
    return found["self"](found["fn"]) if found else None


def running_module() -> nn.Module | None:
    """The module that was given to `torch.compile`, or whose method was, within a call of it."""
    found = _locals_of(_is_compiled_call)
    function: Any = found["fn"] if found else None
    if getattr(function, "__code__", None) is _INLINING_WRAPPER:
        function = inspect.getclosurevars(function).nonlocals.get("fn")
    owner = getattr(function, "__self__", function)
    return owner if isinstance(owner, nn.Module) else None
