"""Records what runs in PyTorch, and tells the user of it once for each model."""

import difflib
import inspect
import traceback
import warnings
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from torch import nn

from vitrify import schemes
from vitrify._torch import dynamo
from vitrify.debug import Log
from vitrify.errors import AccuracyWarning, CompilationError, FallbackWarning
from vitrify.lowering.support import FASTER_IN_TORCH
from vitrify.options import Options
from vitrify.records import Fallback, GraphRecord

_MACHINERY = ("vitrify", "torch", "contextlib")
"""The packages whose frames lie between the user's call and a warning."""

_told: weakref.WeakKeyDictionary[object, set[str]] = weakref.WeakKeyDictionary()


def topics_told() -> set[str]:
    """What the model that is being compiled has been warned of, which a later graph keeps quiet."""
    model = dynamo.current_model()
    return set() if model is None else _told.setdefault(model, set())


class Reporter:
    """Follows one graph. Under `require_full_compilation` it raises where it would warn."""

    def __init__(self, location: str, options: Options) -> None:
        self.options = options
        self.record = GraphRecord(location)
        self.log = Log(options.debug)
        self._told = topics_told()
        self.log.note(f"compiling the graph at {location}")

    def fall_back(
        self,
        reason: str,
        backend: str = "PyTorch",
        cause: Exception | None = None,
        location: str | None = None,
    ) -> None:
        """Notes that the whole graph is left to `backend`."""
        message = f"a graph to {backend}, because {reason}\n  at {location or self.record.location}"
        if self.options.require_full_compilation:
            raise CompilationError(
                f"require_full_compilation is set, but Vitrify would leave {message}"
            ) from cause
        if self.record.declined is None:
            self.record.declined = reason
            self.log.note(f"left to {backend}, because {reason}")
            self._warn([reason], f"Vitrify leaves {message}")

    def note_fault(self, fault: Exception) -> None:
        self.fall_back(f"a call failed with {type(fault).__name__}: {fault}", cause=fault)

    def add_fallbacks(self, fallbacks: Sequence[Fallback]) -> None:
        self.record.fallbacks += fallbacks
        for fallback in fallbacks:
            self.log.note(f"{fallback.operation} runs in PyTorch: {fallback.reason}")
        if fallbacks and self.options.require_full_compilation:
            lines = "".join(_describe(*counted) for counted in Counter(fallbacks).items())
            raise CompilationError(
                f"require_full_compilation is set, but {_count(fallbacks)} would run in "
                f"PyTorch:{lines}"
            )

    def warn_of_fallbacks(self) -> None:
        fallbacks = [each for each in self.record.fallbacks if each.reason != FASTER_IN_TORCH]
        counts = Counter(fallback.operation for fallback in fallbacks)
        examples = {fallback.operation: fallback for fallback in reversed(fallbacks)}
        lines = "".join(_describe(examples[name], count) for name, count in counts.items())
        self._warn(counts, f"Vitrify leaves {_count(fallbacks)} to PyTorch:{lines}")

    def _warn(self, topics: Iterable[str], message: str) -> None:
        if news := set(topics) - self._told:
            self._told |= news
            warnings.warn(message, FallbackWarning, stacklevel=callers_level())


def warn_of_idle_patterns(rules: schemes.Rules | None, modules: Mapping[str, nn.Module]) -> None:
    """Warns of each pattern that matches none of these modules, nor any within them."""
    if not rules:
        return
    paths = {
        path
        for prefix, module in modules.items()
        for path, _ in module.named_modules(prefix=prefix, remove_duplicate=False)
    }
    for pattern in schemes.unmatched(rules, paths):
        nearest = difflib.get_close_matches(pattern, paths, n=1)
        advice = f"; did you mean {nearest[0]!r}?" if nearest else ""
        message = f"the pattern {pattern!r} in quantization matches no module{advice}"
        warnings.warn(message, AccuracyWarning, stacklevel=callers_level())


def callers_level() -> int:
    """The `stacklevel` of the line that called the model."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    packages = (str(frame.f_globals.get("__name__")).partition(".")[0] for frame in frames)
    return next((level for level, name in enumerate(packages) if name not in _MACHINERY), 1)


def _count(fallbacks: Sequence[Fallback]) -> str:
    return f"{len(fallbacks)} operation{'s' if len(fallbacks) > 1 else ''}"


def _describe(fallback: Fallback, count: int) -> str:
    times = f" ({count} times)" if count > 1 else ""
    return f"\n  {fallback.operation}{times}: {fallback.reason}\n    at {fallback.location}"
