"""What Dynamo does with each frame: where it breaks the graph, and why it compiles again."""

import contextlib
import re
import sys
import threading
import time
import traceback
import types
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._dynamo import convert_frame, external_utils, pgo
from torch._dynamo.exc import BackendCompilerFailed, Unsupported, UserError
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch.fx import Node

from vitrify._torch import replaced, scope

RESUMED = re.compile(r"torch_dynamo_resume_in_(.*?)(?:_at_\d+)+$")
"""The name of the rest of a function after a graph break."""


@dataclass(frozen=True)
class GraphBreak:
    kind: str
    explanation: str
    hints: tuple[str, ...]
    stack_trace: str


@dataclass
class Frame:
    """One attempt to compile a function, or the rest of one."""

    code: types.CodeType
    breaks: list[GraphBreak] = field(default_factory=list)
    is_skipped: bool = False
    """Whether Dynamo gave up on it, and only traces the functions that it calls."""
    failed_guard: str = ""
    seconds: float = 0.0


def _has_graphs(code: types.CodeType) -> bool:
    frames = torch._dynamo.eval_frame
    # The list misses the graphs of `isolate_recompiles`, in the releases that have that.
    return bool(
        getattr(frames, "_get_total_cache_entry_count", frames._debug_get_cache_entry_list)(code)
    )


@contextlib.contextmanager
def afresh() -> Iterator[None]:
    """What is compiled within the block is traced as if for the first time, and teaches nothing.

    Unlike `torch.compiler.reset`, this leaves the graphs that exist to their owners.
    """
    for code in (reference() for reference in convert_frame.input_codes.seen):
        # Only the verdict that it cannot be traced is lost.
        if code is not None and not _has_graphs(code):
            torch._C._dynamo.eval_frame.reset_code(code)
    with (
        replaced(torch._TorchCompileWrapper, "__eq__", lambda one, other: one is other),
        replaced(pgo, "_CODE_STATE", defaultdict(pgo.CodeState)),
        replaced(sys.modules[__name__], "_is_afresh", True),
    ):
        yield


_is_afresh = False


def is_afresh() -> bool:
    return _is_afresh


@contextlib.contextmanager
def follow(finished: Callable[[Frame], None]) -> Iterator[None]:
    """Calls `finished` after each attempt that this thread makes."""
    scope.install()  # Within the block, it would be undone at the end.
    thread, frames = threading.get_ident(), list[Frame]()
    compile_frame = convert_frame._compile
    find_reasons = convert_frame.get_and_maybe_log_recompilation_reasons  # type: ignore[attr-defined]
    log_break = InstructionTranslatorBase.log_graph_break

    def is_followed() -> bool:
        return bool(frames) and threading.get_ident() == thread

    def on_compile(code: types.CodeType, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return compile_frame(code, *args, **kwargs)
        frame, start = Frame(code), time.perf_counter()
        frames.append(frame)
        try:
            return compile_frame(code, *args, **kwargs)
        except (Unsupported, UserError) as refusal:
            frame.is_skipped = True
            frame.breaks = frame.breaks or [_graph_break(refusal)]
            raise
        finally:
            frame.seconds = time.perf_counter() - start
            frames.pop()
            if not frames:  # Control flow compiles its bodies within the frame that holds it.
                finished(frame)

    def on_recompile(*args: Any, **kwargs: Any) -> list[str]:
        reasons = find_reasons(*args, **kwargs)
        if is_followed():
            own = next((reason for reason in reasons if "BACKEND_MATCH" not in reason), "")
            frames[-1].failed_guard = re.sub(r"^\S+: ", "", own)
        return reasons

    def on_break(translator: Any, *args: Any, **kwargs: Any) -> None:
        cause = next((x for x in (*args, *kwargs.values()) if isinstance(x, Exception)), None)
        if cause is not None and is_followed():
            frames[-1].breaks.append(_graph_break(cause))
        log_break(translator, *args, **kwargs)

    with (
        replaced(convert_frame, "_compile", on_compile),
        replaced(convert_frame, "get_and_maybe_log_recompilation_reasons", on_recompile),
        replaced(InstructionTranslatorBase, "log_graph_break", on_break),
    ):
        yield


def _graph_break(cause: Exception) -> GraphBreak:
    message = str(getattr(cause, "msg", cause))

    def fields(name: str) -> list[str]:
        """Each goes on for as long as its lines are indented further."""
        found = re.findall(rf"^  {name}: (.*(?:\n    .*)*)", message, re.MULTILINE)
        return [" ".join(text.split()) for text in found]

    stack = getattr(cause, "real_stack", None) or torch._guards.TracingContext.extract_stack()
    return GraphBreak(
        getattr(cause, "gb_type", "") or message.partition("\n")[0],
        next(iter(fields("Explanation")), ""),
        tuple(fields("Hint")),
        "".join(traceback.format_list(stack)),
    )


def is_dynamos_wrapper(code: types.CodeType) -> bool:
    """Dynamo puts one around what it would not trace by itself, such as PyTorch's own modules."""
    return code.co_filename == external_utils.__file__


def module_ids(node: Node) -> tuple[int, ...]:
    """The `id` of each module that was running when a node was traced, outermost first."""
    keys = (key.partition("@")[0] for key in node.meta.get("nn_module_stack") or ())
    return tuple(int(key) for key in keys if key.isdecimal())


def backends_error(error: Exception) -> BaseException | None:
    """What a backend raised, if Dynamo wrapped it in this."""
    return error.inner_exception if isinstance(error, BackendCompilerFailed) else None


def without_torch_compile(model: Any) -> Any:
    """What was given to `torch.compile`, if this is its result."""
    if isinstance(model, torch._dynamo.OptimizedModule):
        return model._orig_mod
    if isinstance(model, types.FunctionType):
        return torch._dynamo.eval_frame.innermost_fn(model)
    return model
