"""Finds out what Python does between the runs of compiled code, by looking at its stack."""

import contextlib
import inspect
import sys
import threading
import time
import types
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import vitrify
from vitrify._torch import tracing
from vitrify.frontend.dynamo.watching import Run, Site
from vitrify.tools.reports.study import CALLER

_INTERVAL_SECONDS = 5e-4
_SWITCH_SECONDS = 5e-5
"""Python's default would let a sample be taken only where the lock is freed willingly."""

FALLBACKS = "operations left to PyTorch"
WRAPPERS = "entering compiled code (guards and wrappers)"

_TORCH, _VITRIFY = (f"{Path(inspect.getfile(package)).parent}/" for package in (torch, vitrify))
_PLUMBING = (
    _VITRIFY,
    *(f"{_TORCH}{name}" for name in ("_dynamo/", "_functorch/", "nn/modules/module.py")),
    *(f"{_TORCH}utils/{name}.py" for name in ("_contextlib", "_config_module")),
)
"""Frames that only pass a call on."""

_Stack = tuple[tuple[types.CodeType, int], ...]


def _stack(frame: types.FrameType | None) -> _Stack:
    """The user's call, outermost first, with line numbers; empty outside that call."""
    found = []
    while frame is not None and frame.f_code is not CALLER:
        found.append((frame.f_code, frame.f_lineno or frame.f_code.co_firstlineno))
        frame = frame.f_back
    return tuple(reversed(found)) if frame else ()


def _identity(code: types.CodeType) -> tuple[str, int]:
    """The same for a function and for Dynamo's rewritings of it."""
    return code.co_filename, code.co_firstlineno


class Sampler:
    """A value for `watching.watcher`, by which it learns which functions drive compiled code."""

    def __init__(self) -> None:
        self._samples = Counter[_Stack]()
        """In nanoseconds."""
        self._drivers: set[tuple[str, int]] = set()

    def __call__(self, site: Site, run: Run, arguments: Sequence[Any]) -> list[Tensor]:
        self._drivers.update(_identity(code) for code, _ in _stack(inspect.currentframe()))
        return run(*arguments)

    @contextlib.contextmanager
    def sampling(self) -> Iterator[None]:
        thread, done = threading.get_ident(), threading.Event()

        def sample() -> None:
            last = time.monotonic_ns()
            while not done.wait(_INTERVAL_SECONDS):
                # A call that keeps Python's lock makes a sample late, and so weigh more.
                before, last = last, time.monotonic_ns()
                self._samples[_stack(sys._current_frames().get(thread))] += last - before

        usual = sys.getswitchinterval()
        sampler = threading.Thread(target=sample, name="vitrify-sampler", daemon=True)
        sys.setswitchinterval(_SWITCH_SECONDS)
        sampler.start()
        try:
            yield
        finally:
            done.set()
            sampler.join()
            sys.setswitchinterval(usual)

    def shares(self) -> dict[tuple[str, str], float]:
        """Each activity outside compiled code, by its name and its busiest place. They sum to 1."""
        times: dict[str, Counter[str]] = defaultdict(Counter)
        for stack, weight in self._samples.items():
            if stack and all(code is not Sampler.__call__.__code__ for code, _ in stack):
                name, place = self._activity(stack)
                times[name][place] += weight
        total = sum(places.total() for places in times.values())
        return {
            (name, places.most_common(1)[0][0]): places.total() / total
            for name, places in times.items()
        }

    def _activity(self, stack: _Stack) -> tuple[str, str]:
        """The outermost function that leads to no compiled code, or else the line that is busy."""
        caller = ""
        for depth, (code, line) in enumerate(stack):
            if code.co_filename == "<vitrify>":
                below = stack[depth + 1 :]
                is_torchs = any(not inner.co_filename.startswith(_VITRIFY) for inner, _ in below)
                return FALLBACKS if is_torchs else WRAPPERS, ""
            if code.co_filename.startswith(_PLUMBING) or code.co_filename.startswith("<"):
                continue
            if caller and _identity(code) not in self._drivers:
                return _name(code), caller
            caller = f"{code.co_filename}:{line}"
        code = stack[-1][0]
        return (
            (WRAPPERS, "")
            if code.co_filename.startswith((*_PLUMBING, "<"))
            else (_name(code), caller)
        )


def _name(code: types.CodeType) -> str:
    name = getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]
    return tracing.RESUMED.sub(r"\1", name)
