"""The ATen operations of one call in Dynamo's graph, traced once for all the calls that are alike.

A model's blocks repeat a few dozen calls on a few shapes. Two calls are alike if their targets,
their constants, the layouts of their tensors and the modes of gradients and autocast are.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode

from vitrify import _torch
from vitrify._torch import Operation, unit_sizes

_aten = torch.ops.aten
_RENAMED = {_aten.detach.default: _aten.alias.default}
_MEASURES = frozenset(
    getattr(_aten, name)
    for name in (
        "sym_size",
        "sym_stride",
        "sym_numel",
        "sym_storage_offset",
        "sym_is_contiguous",
        "is_contiguous",
    )
)
_NAMESPACES = ("aten", "prims", "vitrify")
_CONSTANTS = (
    int,
    bool,
    str,
    type(None),
    type(...),
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
)


class Unsuited(Exception):
    """The graph needs AOTAutograd."""


class Operand:
    """A tensor of Dynamo's graph. Those that are alike may share their `example`."""

    example: Tensor


@dataclass(frozen=True)
class Slot:
    """Counts a call's distinct tensors, and then those that its operations give."""

    number: int


@dataclass(frozen=True, eq=False)
class Step:
    """One pure operation, on slots."""

    operation: Operation
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    result: Any
    writes: bool = False
    """Whether the result is the new value of the first operand, and takes no slot."""


@dataclass(frozen=True)
class Trace:
    steps: Sequence[Step]
    result: Any


class CallTraces:
    def __init__(self, replacements: Mapping[Operation, Callable[..., Any]]) -> None:
        self._replacements = replacements
        self._traces: dict[Hashable, Trace] = {}
        self._layouts: dict[Hashable, int] = {}
        self._numbers: dict[int, tuple[int, Tensor]] = {}
        """The number of each example's layout, by its `id`."""

    def find(self, target: Any, args: Any, kwargs: Any) -> tuple[Trace, list[Any]]:
        """A target that is a string names a method. Also gives the operand for each first slot."""
        slots: dict[Operand, int] = {}
        modes = torch.is_grad_enabled(), *map(_autocast, ("cpu", "cuda"))
        key = target, modes, self._describe(args, slots), self._describe(kwargs, slots)
        if (trace := self._traces.get(key)) is None:
            trace = self._traces[key] = self._record(target, args, kwargs, list(slots))
        return trace, list(slots)

    def _describe(self, value: Any, slots: dict[Operand, int]) -> object:
        if isinstance(value, Operand):
            return slots.setdefault(value, len(slots)), self._number(value.example)
        if isinstance(value, _CONSTANTS):
            return type(value), value
        if isinstance(value, list | tuple):
            return isinstance(value, list), *(self._describe(item, slots) for item in value)
        if isinstance(value, dict):
            return dict, *((name, self._describe(item, slots)) for name, item in value.items())
        if isinstance(value, slice):
            return slice, self._describe((value.start, value.stop, value.step), slots)
        if isinstance(value, float | complex):
            return repr(value)
        if isinstance(value, _torch.Symbolic):
            return type(value), _torch.expression(value)
        raise Unsuited(f"an argument is a {type(value).__name__}")

    def _number(self, example: Tensor) -> int:
        if (known := self._numbers.get(id(example))) is None:
            sizes = self._describe((example.shape, example.stride(), example.storage_offset()), {})
            layout = example.dtype, example.device, example.requires_grad, sizes
            number = self._layouts.setdefault(layout, len(self._layouts))
            known = self._numbers[id(example)] = number, example
        return known[0]

    def _record(self, target: Any, args: Any, kwargs: Any, operands: Sequence[Operand]) -> Trace:
        examples: dict[Operand, Tensor] = {}
        for operand in operands:
            example = operand.example
            is_taken = any(example is other for other in examples.values())
            examples[operand] = example.detach() if is_taken else example
        args, kwargs = map_aggregate(
            (args, kwargs), lambda x: examples[x] if isinstance(x, Operand) else x
        )
        name = _torch.operation_name(target)
        with (
            _Recorder(list(examples.values()), self._replacements) as recorder,
            unit_sizes.answering_for(target),
        ):
            if isinstance(target, str):
                result = getattr(args[0], target)(*args[1:], **kwargs)
            else:
                result = target(*args, **kwargs)
        is_in_place = name.endswith("_") and not name.endswith("__") and operands
        if is_in_place and not recorder.steps:  # Such as `requires_grad_`.
            raise Unsuited(f"{name} changes a tensor, but not its elements")
        return Trace(recorder.steps, recorder.as_slots(result))


def _autocast(device: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


class _Recorder(TorchDispatchMode):
    """No fake tensor is written to, as other calls share them."""

    def __init__(
        self, operands: Sequence[Tensor], replacements: Mapping[Operation, Callable[..., Any]]
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[Step] = []
        self._replacements = replacements
        self._tensors: list[Tensor] = []
        self._slots: dict[int, Slot] = {}
        self._add_slots(operands)

    def as_slots(self, value: Any) -> Any:
        def slot(leaf: Any) -> Any:
            if isinstance(leaf, Tensor) and id(leaf) not in self._slots:
                raise Unsuited("a tensor comes from outside the graph")
            return self._slots[id(leaf)] if isinstance(leaf, Tensor) else leaf

        return map_aggregate(value, slot)

    def _add_slots(self, tensors: Sequence[Any]) -> None:
        for tensor in tensors:
            if type(tensor) is not FakeTensor or not _torch.is_plain(tensor):
                raise Unsuited("an operation gives something other than plain tensors")
            self._slots[id(tensor)] = Slot(len(self._tensors))
            self._tensors.append(tensor)

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if operation.namespace == "prim" or operation.overloadpacket in _MEASURES:
            return operation(*args, **kwargs)
        with self:
            if (result := self._take_apart(operation, args, kwargs)) is not NotImplemented:
                return result
        if operation is _aten.as_strided_.default and self._only_restrides(*args, **kwargs):
            with unit_sizes.answering_generally():
                return operation(*args, **kwargs)
        _require_pure(operation, args, kwargs)
        if operation is _aten.lift_fresh.default:  # Its operand is real: a constant of the model's.
            result = operation(*args)
            self.steps.append(Step(_aten.lift_fresh_copy.default, args, {}, result))
            self._add_slots([result])
            return result
        writes = _torch.mutates(operation)
        pure = _out_of_place(operation) if writes else _RENAMED.get(operation, operation)
        with unit_sizes.answering_generally():  # This only finds the result's layout.
            result = (pure if writes else operation)(*args, **kwargs)
        self.steps.append(Step(pure, self.as_slots(args), self.as_slots(kwargs), result, writes))
        if not writes:
            self._add_slots(result if isinstance(result, list | tuple) else [result])
            return result
        if result.dtype != args[0].dtype:
            raise Unsuited(f"{operation} rounds its result")
        return args[0]

    def _only_restrides(
        self, x: Tensor, size: Any, stride: Any, storage_offset: Any = None
    ) -> bool:
        """Whether it moves no element of a new result, as where pooling marks one channels-last."""
        last = self.steps[-1] if self.steps else None
        if last is None or last.result is not x or last.operation.is_view:
            return False

        def layout(sizes: Any, strides: Any) -> list[tuple[Any, Any]]:
            axes = zip(map(_torch.expression, sizes), map(_torch.expression, strides), strict=True)
            return [(n, 0 if n == 1 else step) for n, step in axes]

        return storage_offset is None and layout(size, stride) == layout(x.shape, x.stride())

    def _take_apart(self, operation: Any, args: Any, kwargs: Any) -> Any:
        """Under `inference_mode` composite operations arrive whole."""
        replacement = self._replacements.get(operation)
        if replacement and (result := replacement(*args, **kwargs)) is not NotImplemented:
            return result
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
        is_own = any(
            has_kernel(operation.name(), key) for key in ("CPU", "CompositeExplicitAutograd")
        )
        if is_own and torch.Tag.maybe_aliasing_or_mutating not in operation.tags:
            return NotImplemented
        return operation.decompose(*args, **kwargs)


def _require_pure(operation: Any, args: Any, kwargs: Any) -> None:
    tags = torch.Tag
    if operation.namespace not in _NAMESPACES or _torch.is_random(operation, args, kwargs):
        raise Unsuited(f"{operation} may have an effect")
    if {tags.inplace_view, tags.data_dependent_output, tags.maybe_aliasing_or_mutating} & set(
        operation.tags
    ):
        raise Unsuited(f"{operation} reads or moves its operand")


def _out_of_place(operation: Any) -> Operation:
    name, _, overload = operation.__name__.partition(".")
    packet = getattr(_aten, name[:-1], None) if name.endswith("_") else None
    pure: Operation | None = getattr(packet, overload, None)

    def parameters(each: Operation) -> list[tuple[str, str, object]]:
        return [(x.name, str(x.type), x.default_value) for x in each._schema.arguments]

    if (
        pure is None
        or pure.is_view
        or _torch.mutates(pure)
        or parameters(pure) != parameters(operation)
    ):
        raise Unsuited(f"{operation} has no form that is pure")
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    if has_kernel(pure.name(), "CompositeImplicitAutograd"):
        raise Unsuited(f"{pure} is composite")
    return pure
