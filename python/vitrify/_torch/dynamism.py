"""Has Dynamo leave more symbolic than what it has seen change, to trace less often."""

import collections
import contextlib
import functools
import math
import re
import types
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor
from torch._dynamo import pgo, utils
from torch._dynamo.exc import UnspecializeRestartAnalysis
from torch._dynamo.source import TensorProperty, TensorPropertySource
from torch._dynamo.variables import builder
from torch._guards import TracingContext
from torch.fx.experimental.symbolic_shapes import DimDynamic

from vitrify import _torch, releases
from vitrify._torch import around, replaced, short_circuits, unit_sizes

BATCH, LENGTH = "batch", "length"
"""The roles of the sizes that may be 1 in the graph for any."""

_LATER = {BATCH: 4, LENGTH: 64}
"""What to tune for after a size of 1: several rows, but not enough to fill a large tile."""

_MOST_TERMS = 32
"""In the expression of one size. Those of ResNets and UNets reach about 20. Padding to fit doubles
them in each stage, and PyTorch then takes minutes where it traces fixed sizes in seconds."""

_NONE: Mapping[Any, Any] = types.MappingProxyType({})

Sighting = tuple[str, Any]
"""The name of a variable, and its sizes or its value, as Dynamo notes them."""


@dataclass
class Memory:
    """What one model's calls of a function have held. Dynamo would mix up those of all models."""

    dynamos: Any = field(default_factory=lambda: collections.defaultdict(pgo.CodeState))
    sightings: list[Sighting] = field(default_factory=list)
    """Those of the frames that were loaded, which Dynamo has missed."""


class Varying(NamedTuple):
    """The axes of a tensor that are left symbolic."""

    axes: Collection[int] = ()
    are_shared: bool = False
    """Whether equal sizes share a symbol."""
    roles: Mapping[int, str] = _NONE
    """What some of them count."""


class Guess(NamedTuple):
    """Of what will vary in a frame."""

    policy: Callable[[Tensor, Collection[int]], Varying]
    """It is given the axes that have changed."""
    steady: Mapping[str, object]
    """The roles that have had one value so far, for which they get kernels of their own."""
    floats: str | None = None
    """A pattern for the names of those that are inputs of the graph from their first value on."""
    integers: Mapping[str, str] = _NONE
    """Patterns for such integers, with their roles."""
    may_fix_sizes: bool = False
    """Whether all but the batch stay fixed after all, if their arithmetic gets intricate."""


class Expectations(NamedTuple):
    """What a backend should know of a guess."""

    steady: Sequence[Mapping[sympy.Expr, int]] = ()
    """The symbols of each role that has not changed, with their values."""
    hints: Mapping[sympy.Expr, int] = _NONE
    """Values to tune for, where the traced ones would mislead."""

    def describe(self) -> str:
        return str([sorted(map(str, each.items())) for each in (*self.steady, self.hints)])


def is_automatic() -> bool:
    """Whether the user has left `dynamic` alone."""
    config = torch._dynamo.config
    return bool(config.automatic_dynamic_shapes and config.assume_static_by_default)


class _Trace:
    def __init__(self, guess: Guess | None, earlier: Sequence[Sighting]) -> None:
        self.guess = guess
        self.seen: list[Sighting] = []
        self.units: dict[str, dict[int, str]] = {}
        self.roles: dict[str, str] = {}
        """By the name of a size or an integer."""
        self._is_intricate = False
        self._count_terms: Callable[[sympy.Basic], int] = functools.cache(
            lambda expression: 1 + sum(map(self._count_terms, expression.args))
        )
        self._pending: dict[str, list[Any]] = {}
        for name, entry in earlier:
            self._pending.setdefault(name, []).append(entry)

    def note(self, usual: Callable[..., Any], tx: Any, name: str, entry: Any, **kw: Any) -> Any:
        for old in self._pending.pop(name, ()):
            usual(tx, name, old, **kw)
        if not kw.get("is_unspecialized_nn_module"):
            self.seen.append((name, entry))
        if (guess := self.guess) is not None:
            if type(entry.scalar) is float and guess.floats and re.fullmatch(guess.floats, name):
                usual(tx, name, type(entry).make_scalar(math.nan), **kw)
            for pattern, role in guess.integers.items():
                if type(entry.scalar) is int and re.fullmatch(pattern, name):
                    usual(tx, name, type(entry).make_scalar(entry.scalar + 1), **kw)
                    self.roles[name] = role
        return usual(tx, name, entry, **kw)

    def widen(self, context: Any, tensor: Tensor, source: Any) -> None:
        assert self.guess is not None
        kinds = context.dynamic_sizes
        changed = [axis for axis, kind in enumerate(kinds) if kind is DimDynamic.DYNAMIC]
        axes, are_shared, roles = self.guess.policy(tensor, changed)
        if not marks_of(tensor, "_dynamo_dynamic"):
            self.units[source.name] = {axis: x for axis, x in roles.items() if x in _LATER}
            for axis, role in roles.items():
                self.roles[TensorPropertySource(source, TensorProperty.SIZE, axis).name] = role
            if self._is_intricate:
                axes = [axis for axis in axes if axis == 0]
                for axis in range(1, tensor.dim()):
                    kinds[axis], context.constraint_sizes[axis] = DimDynamic.STATIC, None
        for axis in set(axes) - getattr(tensor, "_dynamo_static_indices", set()):
            if kinds[axis] is DimDynamic.STATIC or (are_shared and axis in changed):
                kinds[axis] = DimDynamic.DUCK if are_shared else DimDynamic.DYNAMIC
                # Dynamo's note that a size has changed would keep it from sharing a symbol.
                if are_shared and getattr(context.constraint_sizes[axis], "warn_only", False):
                    context.constraint_sizes[axis] = None

    def measure(self, usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Stands around the finding of each node's example."""
        example = usual(*args, **kwargs)
        if isinstance(example, Tensor) and not (self._is_intricate or example.is_nested):
            sizes = (_torch.expression(n) for n in example.shape if type(n) is not int)
            if max(map(self._count_terms, sizes), default=0) > _MOST_TERMS:
                self._is_intricate = True
                raise UnspecializeRestartAnalysis(restart_reason="its sizes are too intricate")
        return example


_traces: list[_Trace] = []


@contextlib.contextmanager
def following(guess: Guess | None, memory: Memory) -> Iterator[list[Sighting]]:
    """Around a trace, under Dynamo's lock. Gives what the trace sees."""
    trace, parts = _Trace(guess, memory.sightings), vars(builder)
    describe, process = parts["_automatic_dynamic"], parts["process_automatic_dynamic"]

    def note(*args: Any, **kwargs: Any) -> Any:
        return trace.note(process, *args, **kwargs)

    def widen(
        tensor: Tensor, tx: Any, source: Any, is_static: bool, *args: Any, **kwargs: Any
    ) -> Any:
        context = describe(tensor, tx, source, is_static, *args, **kwargs)
        if guess and not is_static and type(tensor) is Tensor:
            trace.widen(context, tensor, source)
        return context

    with contextlib.ExitStack() as stack:
        stack.enter_context(replaced(pgo, "get_code_state", lambda: memory.dynamos))
        stack.enter_context(replaced(builder, "_automatic_dynamic", widen))
        stack.enter_context(replaced(builder, "process_automatic_dynamic", note))
        if guess and releases.is_newest(torch.__version__):
            stack.enter_context(unit_sizes.admitting_one(trace.units))
            stack.enter_context(short_circuits.sparing_guards())
            if guess.may_fix_sizes:
                stack.enter_context(around(utils, "_get_fake_value_impl", trace.measure))
            _traces.append(trace)
            stack.callback(_traces.pop)
        yield trace.seen


def expectations() -> Expectations:
    """For the graph that the backend has been given."""
    context = TracingContext.try_get()
    if not (_traces and (guess := _traces[-1].guess) and context and context.fake_mode):
        return Expectations()
    sizes: Any = context.fake_mode.shape_env
    by_role = collections.defaultdict[str, set[sympy.Expr]](set)
    for name, role in _traces[-1].roles.items():
        if name in sizes.source_to_var:
            by_role[role] |= sizes.replace(sizes.source_to_var[name]).free_symbols
    hints = {
        symbol: _LATER[role]
        for role in by_role.keys() & _LATER.keys()
        for symbol in by_role[role]
        if sizes.backed_var_to_val[symbol] == 1
    }
    steady = [{x: int(sizes.backed_var_to_val[x]) for x in by_role[role]} for role in guess.steady]
    return Expectations(steady, hints)


def marks_of(tensor: Tensor, kind: str = "_dynamo_") -> list[tuple[str, str]]:
    """What `mark_dynamic` and its like have said of it."""
    return sorted((name, str(x)) for name, x in vars(tensor).items() if name.startswith(kind))
