"""The tensors that a program keeps: weights, state and constants."""

from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from vitrify import _torch
from vitrify.lowering import layouts


@dataclass(frozen=True)
class View:
    """Some of the elements of the stored tensor `base`, which is dense."""

    base: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def of(self, base: Tensor) -> Tensor:
        return base.as_strided(self.shape, self.strides, base.storage_offset() + self.offset)


class Stored:
    """Gives each tensor one name. That of the `state_dict` prevails, for the sake of `refit`."""

    def __init__(self, named: Iterable[tuple[str, Tensor]], keys: Collection[str]) -> None:
        """`keys` are those of the `state_dict`."""
        self.tensors: dict[str, Tensor] = {}
        """Some may be subclasses, such as torchao's."""
        self.aliases: dict[str, str] = {}
        self.views: dict[str, View] = {}
        """The tensors that lie within another, and so follow its writes and its `refit`."""
        self._names: dict[Hashable, str] = {}
        self._constants: dict[str, list[str]] = {}
        for name, tensor in named:
            first = self._names.setdefault(_identity(tensor), name)
            if first == name:
                self.tensors[name] = tensor
            else:
                self.aliases[name] = first
        for name in [name for name in self.tensors if name not in keys]:
            self._note_if_view(name)

    def _note_if_view(self, name: str) -> None:
        tensor = self.tensors[name]
        for other, base in self.tensors.items():
            if other == name:
                return
            if other not in self.views and (offset := _offset_within(tensor, base)) is not None:
                self.views[name] = View(other, tuple(tensor.shape), tensor.stride(), offset)
                return

    def bases(self, names: Iterable[str]) -> list[str]:
        """With each view's base in its place."""
        return list(dict.fromkeys(self.views[x].base if x in self.views else x for x in names))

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
            self._note_if_view(equal)
        return equal

    def unused_name(self, name: str) -> str:
        while name in self.tensors or name in self.aliases:
            name += "_"
        return name

    def parts(self, names: Iterable[str]) -> dict[str, Tensor]:
        """The plain tensors of which these are made. Complex numbers are pairs."""
        return {
            path: torch.view_as_real(part.resolve_conj()) if part.is_complex() else part
            for name in self.bases(names)
            for path, part in _torch.named_parts(name, self.tensors[name]).items()
        }

    def from_parts(self, name: str, parts: Mapping[str, Tensor]) -> Tensor:
        tensor = _torch.with_parts(name, self.tensors[name], parts)
        return torch.view_as_complex(tensor) if self.tensors[name].is_complex() else tensor


def _identity(tensor: Tensor) -> Hashable:
    """Tied weights that come from a file are distinct objects on one memory."""
    if not _torch.is_plain(tensor) or not tensor.data_ptr():
        return id(tensor)
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _offset_within(tensor: Tensor, base: Tensor) -> int | None:
    if not all(map(_torch.is_plain, (tensor, base))) or tensor.dtype != base.dtype:
        return None
    start = tensor.data_ptr() - base.data_ptr()
    if not (tensor.numel() and 0 <= start <= base.nbytes - layouts.reach(tensor)):
        return None
    is_dense = base.permute(layouts.memory_order(base)).is_contiguous()
    is_same_storage = tensor.untyped_storage().data_ptr() == base.untyped_storage().data_ptr()
    return start // base.element_size() if is_dense and is_same_storage else None


def _are_same(one: Tensor, other: Tensor) -> bool:
    return (one.dtype, one.shape) == (other.dtype, other.shape) and has_same_bits(one, other)


def has_same_bits(one: Tensor, other: Tensor) -> bool:
    return torch.equal(*(x.contiguous().reshape(-1).view(torch.uint8) for x in (one, other)))
