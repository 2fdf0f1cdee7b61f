"""Has Dynamo leave more sizes symbolic than those that it has seen change, to trace less often."""

import contextlib
import math
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dynamo.variables import builder
from torch.fx.experimental.symbolic_shapes import DimDynamic

from vitrify import releases
from vitrify._torch import lone_batches, replaced

_ARGUMENT = re.compile(r"L(\[[^]]+\])+")
"""The name of one, or of an item within it."""

Sighting = tuple[str, Any]
"""The name of a variable, and its sizes or its value, as Dynamo notes them."""


class Varying(NamedTuple):
    """The axes of a tensor that are left symbolic."""

    axes: Collection[int] = ()
    are_shared: bool = False
    """Whether equal sizes share a symbol."""
    has_batch: bool = False
    """Whether the first is the call's batch, which may then be 1 in the same graph."""


Policy = Callable[[Tensor, Collection[int]], Varying]
"""It is given the axes that have changed."""


def is_automatic() -> bool:
    """Whether the user has left `dynamic` alone."""
    config = torch._dynamo.config
    return bool(config.automatic_dynamic_shapes and config.assume_static_by_default)


@contextlib.contextmanager
def following(
    policy: Policy | None, earlier: Sequence[Sighting], floats_vary: bool, is_lone: bool
) -> Iterator[list[Sighting]]:
    """Around a trace, under Dynamo's lock. Gives what the trace sees, and has it know `earlier`.

    If `floats_vary`, a float among the arguments is an input of the graph from its first value on.
    `is_lone` says that every batch so far was one.
    """
    parts = vars(builder)
    describe, process = parts["_automatic_dynamic"], parts["process_automatic_dynamic"]
    seen: list[Sighting] = []
    pending: dict[str, list[Any]] = {}
    batched: set[str] = set()
    for name, entry in earlier:
        pending.setdefault(name, []).append(entry)

    def note(tx: Any, name: str, entry: Any, **keywords: Any) -> Any:
        for old in pending.pop(name, ()):
            process(tx, name, old, **keywords)
        if not keywords.get("is_unspecialized_nn_module"):
            seen.append((name, entry))
            if floats_vary and type(entry.scalar) is float and _ARGUMENT.fullmatch(name):
                process(tx, name, type(entry).make_scalar(math.nan), **keywords)
        return process(tx, name, entry, **keywords)

    def widen(
        tensor: Tensor, tx: Any, source: Any, is_static: bool, *args: Any, **kwargs: Any
    ) -> Any:
        context = describe(tensor, tx, source, is_static, *args, **kwargs)
        if policy is None or is_static or type(tensor) is not Tensor:
            return context
        kinds = context.dynamic_sizes
        changed = [axis for axis, kind in enumerate(kinds) if kind is DimDynamic.DYNAMIC]
        axes, are_shared, has_batch = policy(tensor, changed)
        if has_batch and not marks_of(tensor, "_dynamo_dynamic"):
            batched.add(source.name)
        for axis in set(axes) - getattr(tensor, "_dynamo_static_indices", set()):
            if kinds[axis] is DimDynamic.STATIC or (are_shared and axis in changed):
                kinds[axis] = DimDynamic.DUCK if are_shared else DimDynamic.DYNAMIC
                # Dynamo's note that a size has changed would keep it from sharing a symbol.
                if are_shared and getattr(context.constraint_sizes[axis], "warn_only", False):
                    context.constraint_sizes[axis] = None
        return context

    with (
        replaced(builder, "_automatic_dynamic", widen),
        replaced(builder, "process_automatic_dynamic", note),
        lone_batches.admitting_one(batched, is_lone)
        if policy and releases.is_newest(torch.__version__)
        else contextlib.nullcontext(),
    ):
        yield seen


def marks_of(tensor: Tensor, kind: str = "_dynamo_") -> list[tuple[str, str]]:
    """What `mark_dynamic` and its like have said of it."""
    return sorted((name, str(x)) for name, x in vars(tensor).items() if name.startswith(kind))
