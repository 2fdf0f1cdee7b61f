"""What keeps a model from being exported, and the error that lists it."""

import contextlib
import re
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.fx import Node

import vitrify
from vitrify import _torch, advice
from vitrify.errors import CompilationError, summarise
from vitrify.lowering import nodes

_MACHINERY = tuple(f"{Path(str(each.__file__)).parent}/" for each in (torch, vitrify))

TAKES_A_NUMBER = "it takes a Python number that was read from a tensor"

KEEP_IN_A_TENSOR = (
    "Keep sizes and Python numbers independent of the data: mask with torch.where, "
    "index with index_select or index_copy, and loop with torch.while_loop."
)

SHIP_WHOLE = "To ship a model that generates, call vitrify.export_application(model, tokenizer)."

_FOR_FAILURES = (
    (r"data-dependent (expression|symbolic)|specialized integer", KEEP_IN_A_TENSOR),
    (
        r"numpy|data pointer|tolist",
        "Write it with PyTorch's operations, or move it out of the model.",
    ),
    (
        r"Cache, which a program cannot",
        f"{SHIP_WHOLE} For one pass, give use_cache=False.",
    ),
    (r"which a program cannot", "Wrap the model in a module that returns only what you need."),
    (r"", "Check that the model runs on these inputs, and that torch.export.export can trace it."),
)

_FOR_PLACES = (
    (
        r"/doctr/models/.*postprocess",
        "Build docTR's model with exportable=True, or call vitrify.export_application(model).",
    ),
    (
        r"/diffusers/schedulers/",
        "A scheduler counts its steps in Python. vitrify.export_application(pipe) has the loop.",
    ),
)


@dataclass(frozen=True)
class Obstacle:
    problem: str
    advice: str
    location: str = ""

    def __str__(self) -> str:
        lines = [self.problem, self.location and f"at {self.location}", self.advice]
        return "\n    ".join(filter(None, lines))


def refusal(*obstacles: Obstacle) -> CompilationError:
    """An error that lists each obstacle once."""
    distinct = list(dict.fromkeys(obstacles))
    count = "One obstacle keeps" if len(distinct) == 1 else f"{len(distinct)} obstacles keep"
    items = "".join(f"\n  {obstacle}" for obstacle in distinct)
    return CompilationError(f"{count} the model from being exported:{items}")


def is_users(file: str) -> bool:
    return not file.startswith((*_MACHINERY, contextlib.__file__, "<eval_with_key>"))


def location(node: Node) -> str:
    """The user's line that led to a node, if any did."""
    found = nodes.location(node) if node.meta.get("stack_trace") else ""
    return found if is_users(found) else ""


def current_location() -> str:
    """The innermost line of the model that is running."""
    return _innermost(traceback.extract_stack())


def _innermost(frames: Sequence[traceback.FrameSummary]) -> str:
    users = [frame for frame in frames if is_users(frame.filename)]
    return nodes.location_in("".join(traceback.format_list(users[-1:]))) if users else ""


def for_refused_call(call: Node, reason: str) -> Obstacle:
    name = _torch.operation_name(call.target)
    is_from_data = reason == TAKES_A_NUMBER or reason.endswith(" on data")
    hint = KEEP_IN_A_TENSOR if is_from_data else advice.for_fallback(name, reason)
    return Obstacle(f"{name}: {reason}", hint, location(call))


def for_failure(error: Exception, where: str = "") -> Obstacle:
    """For an exception that ended a trace."""
    summary = summarise(error)
    where = where or _innermost(traceback.extract_tb(error.__traceback__))
    hint = next(hint for pattern, hint in _FOR_FAILURES if re.search(pattern, summary))
    hint = next((known for pattern, known in _FOR_PLACES if re.search(pattern, where)), hint)
    return Obstacle(f"tracing failed with {summary}", hint, where)
