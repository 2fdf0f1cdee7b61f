"""Reads the arguments of `vitrify.export`: which tensors a program takes."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vitrify._core import Unsupported
from vitrify.lowering.builder import check_tensor
from vitrify.runtime import structure
from vitrify.runtime.inputs import Input


def is_argument(value: object) -> bool:
    return isinstance(value, Tensor | Input)


@dataclass(frozen=True)
class Interface:
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    """In the order of the parameters, which is also that of `leaves`."""
    leaves: Mapping[str, Tensor | Input]
    parameters: Mapping[str, structure.Node]
    positional: int

    @staticmethod
    def of(
        function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> "Interface":
        try:
            named, positional = structure.name_arguments(function, args, kwargs)
        except TypeError as error:
            raise TypeError(f"the model cannot be called with these arguments: {error}") from None
        leaves: dict[str, Tensor | Input] = {}
        parameters = {}
        for parameter, value in named.items():
            found, parameters[parameter] = structure.flatten(value, parameter, is_argument)
            for path, leaf in found.items():
                name = (leaf.name if isinstance(leaf, Input) else None) or path
                if name in leaves:
                    raise ValueError(f"two inputs have the name {name!r}")
                leaves[name] = _checked(name, leaf)
        order = [*structure.signature_of(function).parameters, *kwargs]
        ordered = {name: kwargs[name] for name in order if name in kwargs}
        return Interface(tuple(args), ordered, leaves, parameters, positional)

    @property
    def dtypes(self) -> list[torch.dtype]:
        return [
            leaf.dtype if isinstance(leaf, Tensor) else getattr(torch, leaf.dtype)
            for leaf in self.leaves.values()
        ]

    def call_with(self, tensors: Iterable[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments, with these tensors as their leaves."""
        args, kwargs = _substituted((self.args, self.kwargs), iter(tensors))
        return args, kwargs


def _checked(name: str, leaf: Tensor | Input) -> Tensor | Input:
    try:
        if isinstance(leaf, Tensor):
            check_tensor(leaf)
    except Unsupported as error:
        raise TypeError(f"a program cannot take the input {name!r}: {error}") from None
    return leaf


def children_of(value: Any) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(type(value)):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(enumerate(value)) if isinstance(value, tuple | list) else {}


def _substituted(value: Any, leaves: Iterator[Tensor]) -> Any:
    """Unlike `structure.rebuild`, this keeps the classes, which the model may rely on."""
    if is_argument(value):
        return next(leaves)
    children = {key: _substituted(item, leaves) for key, item in children_of(value).items()}
    if isinstance(value, tuple):
        return getattr(type(value), "_make", type(value))(children.values())
    changed = copy.copy(value) if children or isinstance(value, list | dict) else value
    for key, item in children.items():
        if isinstance(value, Mapping | list):
            changed[key] = item
        else:
            object.__setattr__(changed, key, item)
    return changed
