"""A guard program: steps that fetch values, each from an earlier one, and what those must be."""

import functools
import importlib
import keyword
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch._dynamo import guards
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

EXPRESSIONS = {
    "local": "L[{1}]",
    "globals": "G",
    "builtins": "B",
    "module": "import_module({1})",
    "attribute": "getattr({0}, {1})",
    "has_attribute": "hasattr({0}, {1})",
    "has_own_attribute": "{1} in {0}.__dict__",
    "type": "type({0})",
    "class_entry": "{0}.__dict__[{1}]",
    "has_class_entry": "{1} in {0}.__dict__",
    "item": "{0}[{1}]",
    "length": "len({0})",
    "entry": "dict.__getitem__({0}, {1})",
    "has_entry": "dict.__contains__({0}, {1})",
    "entries": "dict.__len__({0})",
    "keys": "tuple(dict.keys({0}))",
    "key_set": "frozenset(dict.keys({0}))",
    "key_at": "list(dict.keys({0}))[{1}]",
    "value_at": "list(dict.values({0}))[{1}]",
}
"""By the kind of a step, in terms of its parent's value and its argument. A step of the kind
"other" has its expression as its argument."""

ROOTS = ("local", "globals", "builtins", "module")

SCOPE = {**SYMPY_INTERP, **guards._get_closure_vars(), "import_module": importlib.import_module}
"""What expressions may name, besides the frame's locals `L`, globals `G` and builtins `B`."""

_ATOMS = frozenset(
    (
        type(None),
        type(...),
        bool,
        int,
        float,
        complex,
        str,
        bytes,
        range,
        torch.Size,
        torch.dtype,
        torch.device,
        torch.layout,
        torch.memory_format,
    )
)


class Step(NamedTuple):
    kind: str
    parent: int = -1
    argument: Hashable = None

    def source(self, parent: str) -> str:
        if self.kind == "other":
            return str(self.argument).format(parent)
        if (
            self.kind == "attribute"
            and str(self.argument).isidentifier()
            and not keyword.iskeyword(str(self.argument))
        ):
            return f"{parent}.{self.argument}"
        return EXPRESSIONS[self.kind].format(parent, repr(self.argument))


@functools.cache
def fetcher(kind: str, expression: Hashable = None) -> Callable[[Any, Any], Any]:
    """A function of the parent's value and the argument, for any kind but the roots."""
    source = str(expression or EXPRESSIONS[kind]).format("parent", "argument")
    function: Callable[[Any, Any], Any] = eval(f"lambda parent, argument: {source}", dict(SCOPE))
    return function


class TensorKind(NamedTuple):
    """Whatever may vary is None."""

    is_parameter: bool
    dtype: torch.dtype | None
    device: torch.device
    requires_grad: bool | None
    is_inference: bool | None
    dispatch_keys: int
    """But for the one that inference mode's own tensors lack."""
    sizes: tuple[int | None, ...]
    strides: tuple[int | None, ...]

    @staticmethod
    def of(tensor: Tensor, sizes: Any, strides: Any) -> "TensorKind":
        keys = torch._C._dispatch_keys(tensor) | torch._C._dispatch_tls_local_include_set()
        keys -= torch._C._dispatch_tls_local_exclude_set()
        keys = keys.remove(torch._C.DispatchKey.ADInplaceOrView)
        facts = type(tensor) is nn.Parameter, tensor.dtype, tensor.device, tensor.requires_grad
        layout = tuple(sizes), tuple(strides)
        return TensorKind(*facts, tensor.is_inference(), keys.raw_repr(), *layout)

    def admits(self, value: Any) -> bool:
        if not is_plain_tensor(value) or value.dim() != len(self.sizes):
            return False
        own = TensorKind.of(value, value.shape, value.stride())
        pairs = zip(self._facts(), own._facts(), strict=True)
        return all(expected is None or expected == actual for expected, actual in pairs)

    def _facts(self) -> tuple[object, ...]:
        return *self[:-2], *self.sizes, *self.strides

    def __str__(self) -> str:
        kind = "parameter" if self.is_parameter else "tensor"
        kind += " from inference mode" if self.is_inference else ""
        gradients = "" if self.requires_grad is None else f", requires_grad={self.requires_grad}"
        layout = f"sizes {self.sizes}, strides {self.strides}"
        return f"a {kind} of {self.dtype or 'any dtype'} on {self.device}, with {layout}{gradients}"


def is_plain_tensor(value: Any) -> bool:
    return (
        type(value) in (Tensor, nn.Parameter)
        and value.layout == torch.strided
        and not value.is_nested
    )


def is_constant(value: Any) -> bool:
    """Whether it can never change, and means the same in any process."""
    if type(value) in _ATOMS or isinstance(value, np.number):
        return True
    if type(value) is slice:
        value = value.start, value.stop, value.step
    return type(value) in (tuple, frozenset) and all(map(is_constant, value))


def is_equal(value: Any, constant: Any) -> bool:
    if type(value) is not type(constant):
        return False
    return bool(value == constant) or (
        type(value) is float and math.isnan(value) and math.isnan(constant)
    )


@dataclass
class Program:
    """Steps go by their positions."""

    steps: list[Step] = field(default_factory=list)
    of_arguments: set[int] = field(default_factory=set)
    """The steps that stay within the call's arguments: they enter no module, class or function."""
    owners: list[int] = field(default_factory=list)
    """Those of them that give modules."""
    functions: list[int] = field(default_factory=list)
    """The steps that give functions which were traced."""
    constants: dict[int, Any] = field(default_factory=dict)
    tensors: dict[int, TensorKind] = field(default_factory=dict)
    """No two of them may be one object."""
    aliases: list[tuple[int, int]] = field(default_factory=list)
    conditions: list[str] = field(default_factory=list)
    """On sizes. In these, `size3` and `stride3` are those of the tensor `value3`."""

    def source(self, number: int) -> str:
        step = self.steps[number]
        return step.source("" if step.kind in ROOTS else self.source(step.parent))

    def name(self, number: int) -> str:
        """As a user would write it."""
        step = self.steps[number]
        if step.kind in ROOTS:
            return step.source("")
        return step._replace(kind="item" if step.kind == "entry" else step.kind).source(
            self.name(step.parent)
        )
