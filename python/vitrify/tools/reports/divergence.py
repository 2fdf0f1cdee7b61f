"""Finds the first operation at which compiled code leaves eager PyTorch, and the pass to blame."""

import bisect
import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from vitrify import _core, _torch
from vitrify._torch import aot, tracing
from vitrify.errors import OptionError
from vitrify.execution import comparison
from vitrify.frontend.dynamo import watching
from vitrify.lowering import decompositions, nodes
from vitrify.options import Options
from vitrify.tools.reports import reproducer
from vitrify.tools.reports.display import Block, Report, counted
from vitrify.tools.reports.excerpts import Excerpt, ancestors
from vitrify.tools.reports.names import Names
from vitrify.tools.reports.study import setting, study

_TOLERANCES = {torch.float64: 1e-4, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
"""Beyond what rounding adds up to in a deep model. Float64 may hold what float32 computed."""


@dataclass(frozen=True, repr=False)
class Divergence(Report):
    operation: str | None
    """None if the results differ, though no graph does by itself."""
    module: str | None
    location: str | None
    error: float
    tolerance: float
    decomposition: str | None = None
    """The registered function that computes the operation, if there is one."""
    pass_name: str | None = None
    """The first pass without which it agrees, if there is one."""
    script: Path | None = None
    operations: int = 0
    """How many the script needs."""

    def blocks(self) -> Iterator[Block]:
        size = f"relative error {self.error:.1e}, against a tolerance of {self.tolerance:g}"
        if self.operation is None:
            yield f"The result leaves eager's ({size}), though each graph agrees on its own inputs."
            yield "Either the code between the graphs amplifies rounding, or tracing changed it."
            return
        within = f", in {self.module}" if self.module else ""
        yield f"The compiled result first leaves eager's at {self.operation}{within}: {size}."
        yield f"  at {self.location}"
        if self.decomposition:
            yield f"It is computed by the registered decomposition {self.decomposition}."
        if self.pass_name:
            yield f"The pass {self.pass_name} causes it: it agrees if disabled_passes lists that."
        script = self.script or "With script=PATH, a script is written that"
        yield f"{script} reproduces it with {counted(self.operations, 'operation')}."


@dataclass(frozen=True)
class _Judge:
    tolerance: float | None

    def excess(self, actual: object, expected: object) -> tuple[float, float] | None:
        """The greatest error that passes its tolerance, and that tolerance."""
        ours, theirs = list(comparison.leaves(actual)), list(comparison.leaves(expected))
        if len(ours) != len(theirs):
            return float("inf"), 0.0
        errors = map(comparison.relative_error, ours, theirs)
        pairs = zip(errors, map(self._allowed, theirs), strict=True)
        return max((pair for pair in pairs if pair[0] > pair[1]), default=None)

    def _allowed(self, leaf: comparison.Leaf) -> float:
        if not isinstance(leaf, Tensor) or not (leaf.is_floating_point() or leaf.is_complex()):
            return 0.0
        usual = _TOLERANCES.get(leaf.real.dtype, 0.0)
        return usual if self.tolerance is None else self.tolerance

    def try_out(self, excerpt: Excerpt, options: Options) -> tuple[float, float] | None:
        return self.excess(excerpt.run_compiled(options), excerpt.run_eagerly())


@dataclass(frozen=True)
class _Suspect:
    excerpt: Excerpt
    options: Options
    module: str
    excess: tuple[float, float]


@dataclass
class _Search:
    judge: _Judge
    names: Names
    suspect: _Suspect | None = None


_search: ContextVar[_Search | None] = ContextVar("search", default=None)
"""Dynamo keeps the graphs, so they must not refer to the search, and through it to the model."""


def _checked(
    function: watching.Function, capture: aot.Capture, options: Options
) -> watching.Function:
    """Compares each call of a graph with eager's on the same inputs, until one differs."""

    def call(*inputs: Any) -> Sequence[Any]:
        if (search := _search.get()) and search.suspect is None:
            excerpt = Excerpt(capture, inputs, torch.get_rng_state())
            if excess := search.judge.excess(excerpt.run(function), excerpt.run_eagerly()):
                module = search.names.running_module()
                search.suspect = _Suspect(_kept(excerpt), options, module, excess)
        return function(*inputs)

    return call


def find_divergence(
    model: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    tolerance: float | None,
    script: str | os.PathLike[str] | None,
    options: Mapping[str, Any],
) -> Divergence | None:
    if tolerance is not None and not (isinstance(tolerance, int | float) and tolerance >= 0):
        raise OptionError(f"tolerance must be a number of at least 0, or None, not {tolerance!r}")
    if script is not None and Path(script).is_dir():
        raise OptionError(f"script must name a file, and {script} is a folder")
    judge = _Judge(tolerance)
    with study(model, args, kwargs, options) as subject:
        names = Names(subject.name, subject.modules)
        expected = list(comparison.leaves(subject.call_eagerly().result))
        search = _Search(judge, names)
        try:
            with setting(watching.interceptor, _checked):
                subject.compile()
                with setting(_search, search):
                    actual = subject.call_compiled().result
        except Exception:
            if search.suspect is None:  # Otherwise the wrong values may have caused it.
                raise
        if search.suspect is not None:
            return _investigate(search.suspect, judge, names, script)
    excess = judge.excess(actual, expected)
    return excess and Divergence(None, None, None, *excess)


def _kept(excerpt: Excerpt) -> Excerpt:
    """With inputs that the rest of the call cannot overwrite."""
    static = excerpt.capture.static_inputs.difference(excerpt.written)
    inputs = [
        value.clone() if isinstance(value, Tensor) and position not in static else value
        for position, value in enumerate(excerpt.inputs)
    ]
    return dataclasses.replace(excerpt, inputs=inputs)


def _fewest(count: int, diverges: Callable[[int], object]) -> int:
    """A number of calls that diverges while one fewer does not, given that `count` of them do."""
    return 1 + bisect.bisect_left(range(1, count), True, key=lambda n: bool(diverges(n)))


def _investigate(
    suspect: _Suspect, judge: _Judge, names: Names, script: str | os.PathLike[str] | None
) -> Divergence:
    whole, options = suspect.excerpt, suspect.options

    def diverges(calls: Sequence[Node]) -> tuple[float, float] | None:
        return judge.try_out(whole.cut(calls), options)

    calls = whole.calls
    calls = calls[: _fewest(len(calls), lambda count: diverges(calls[:count]))]
    culprit, needed = calls[-1], ancestors(calls[-1:])
    for fewer in ([culprit], [call for call in calls if call in needed]):
        if len(fewer) < len(calls) and diverges(fewer):
            calls = fewer
            break
    calls = calls[-_fewest(len(calls), lambda count: diverges(calls[-count:])) :]
    excerpt = whole.cut(calls)
    error, tolerance = judge.try_out(excerpt, options) or suspect.excess

    def cures(name: str) -> bool:
        fewer = dataclasses.replace(options, disabled_passes=(*options.disabled_passes, name))
        return not judge.try_out(excerpt, fewer)

    path = None if script is None else Path(script)
    if path is not None:
        reproducer.write(path, excerpt, options, tolerance)
    operation: Any = culprit.target
    registered = decompositions.registered(operation)
    return Divergence(
        _torch.operation_name(operation),
        names.innermost(tracing.module_ids(culprit), suspect.module),
        nodes.location(culprit),
        error,
        tolerance,
        registered and getattr(registered, "__qualname__", repr(registered)),
        next(filter(cures, _core.optional_passes()), None),
        path,
        len(calls),
    )
