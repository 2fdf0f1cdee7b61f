"""Tells the user what runs in PyTorch, once for each model."""

import inspect
import traceback
import warnings
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence

from vitrify import internals
from vitrify.errors import CompilationError, FallbackWarning
from vitrify.records import Fallback

_MACHINERY = ("vitrify", "torch", "contextlib")

_told: weakref.WeakKeyDictionary[object, set[str]] = weakref.WeakKeyDictionary()


class Reporter:
    """A model has many graphs. A later one is reported only for what the earlier ones lacked."""

    def __init__(self) -> None:
        model = internals.current_model()
        self._told = set() if model is None else _told.setdefault(model, set())

    def warn(self, topics: Iterable[str], message: str) -> None:
        if news := set(topics) - self._told:
            self._told |= news
            warnings.warn(message, FallbackWarning, stacklevel=_callers_level())

    def warn_of_fallbacks(self, fallbacks: Sequence[Fallback]) -> None:
        counts = Counter(fallback.operation for fallback in fallbacks)
        examples = {fallback.operation: fallback for fallback in reversed(fallbacks)}
        lines = (_describe(examples[name], count) for name, count in counts.items())
        self.warn(counts, f"Vitrify leaves {_count(fallbacks)} to PyTorch:{''.join(lines)}")


def incomplete(fallbacks: Sequence[Fallback]) -> CompilationError:
    lines = "".join(_describe(*counted) for counted in Counter(fallbacks).items())
    return CompilationError(
        f"require_full_compilation is set, but {_count(fallbacks)} would run in PyTorch:{lines}"
    )


def _callers_level() -> int:
    """The `stacklevel` of the line that called the model."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    modules = (str(frame.f_globals.get("__name__")).partition(".")[0] for frame in frames)
    return next((level for level, name in enumerate(modules) if name not in _MACHINERY), 1)


def _count(fallbacks: Sequence[Fallback]) -> str:
    return f"{len(fallbacks)} operation{'s' if len(fallbacks) > 1 else ''}"


def _describe(fallback: Fallback, count: int) -> str:
    times = f" ({count} times)" if count > 1 else ""
    return f"\n  {fallback.operation}{times}: {fallback.reason}\n    at {fallback.location}"
