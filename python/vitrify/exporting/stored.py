"""The tensors that a program keeps: weights, state and constants."""

from collections.abc import Hashable, Iterable

import torch
from torch import Tensor

from vitrify import internals


class Stored:
    """Gives each tensor one name. That of the `state_dict` prevails, for the sake of `refit`."""

    def __init__(self, named: Iterable[tuple[str, Tensor]]) -> None:
        self.tensors: dict[str, Tensor] = {}
        """Some may be subclasses, such as torchao's."""
        self.aliases: dict[str, str] = {}
        self._names: dict[Hashable, str] = {}
        self._constants: dict[str, list[str]] = {}
        for name, tensor in named:
            first = self._names.setdefault(_identity(tensor), name)
            if first == name:
                self.tensors[name] = tensor
            else:
                self.aliases[name] = first

    def name_of(self, tensor: Tensor, suggestion: str) -> str:
        """Adds a tensor that is new. Each trace makes its own copy of a constant in the code."""
        if (known := self._names.get(_identity(tensor))) is not None:
            return known
        earlier = self._constants.setdefault(suggestion, [])
        if (
            equal := next((n for n in earlier if _are_same(self.tensors[n], tensor)), None)
        ) is None:
            equal = self.unused_name(suggestion)
            self.tensors[equal], self._names[_identity(tensor)] = tensor, equal
            earlier.append(equal)
        return equal

    def unused_name(self, name: str) -> str:
        while name in self.tensors or name in self.aliases:
            name += "_"
        return name

    def parts(self, names: Iterable[str]) -> dict[str, Tensor]:
        """The plain tensors of which these are made."""
        return {
            path: part
            for name in names
            for path, part in internals.named_parts(name, self.tensors[name]).items()
        }


def _identity(tensor: Tensor) -> Hashable:
    """Tied weights that come from a file are distinct objects on one memory."""
    if not internals.is_plain(tensor) or not tensor.data_ptr():
        return id(tensor)
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _are_same(one: Tensor, other: Tensor) -> bool:
    return (one.dtype, one.shape) == (other.dtype, other.shape) and has_same_bits(one, other)


def has_same_bits(one: Tensor, other: Tensor) -> bool:
    return torch.equal(*(x.contiguous().reshape(-1).view(torch.uint8) for x in (one, other)))
