"""Guesses which sizes of a call will vary, as each that Dynamo finds out costs a trace."""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from vitrify._torch.dynamism import Policy, Varying

MAX_NESTING = 2
"""How deep among the arguments a tensor counts as one, as in the conditions of SDXL."""


def arguments_in(variables: Mapping[str, Any]) -> Iterator[Any]:
    """Those of a frame, also where a decorator has gathered them."""
    for value in variables.values():
        if type(value) in (tuple, dict):
            yield from value.values() if isinstance(value, dict) else value
        else:
            yield value


def batch_of(arguments: Sequence[Any]) -> int:
    """The first size of the first tensor, or 0."""
    return next(map(len, _tensors_in(arguments, MAX_NESTING)), 0)


def policy_for(arguments: Sequence[Any], has_changed: bool) -> Policy | None:
    """`has_changed` says whether an earlier trace had other sizes."""
    given, batch = set(map(id, _tensors_in(arguments, MAX_NESTING))), batch_of(arguments)
    if any(map(_is_growing_cache, arguments)):
        return functools.partial(_generating, batch)

    def widen(tensor: Tensor, changed: Collection[int]) -> Varying:
        """The batch will change sooner or later, and an image's two sides change together."""
        if id(tensor) not in given:
            return Varying()
        is_image = tensor.dim() == 4 and not {2, 3}.isdisjoint(changed)
        return Varying((0, 2, 3) if is_image else (0,), has_batch=len(tensor) == batch)

    return widen if has_changed else None


def _tensors_in(value: object, depth: int) -> Iterator[Tensor]:
    """Those that have a first axis."""
    if isinstance(value, Tensor) and value.dim() and not value.is_nested:
        yield value
    elif depth and isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item, depth - 1)


def _is_growing_cache(value: object) -> bool:
    """As transformers' are, but for those of a fixed size."""
    return hasattr(type(value), "get_seq_length") and not getattr(value, "is_compileable", False)


def _generating(batch: int, tensor: Tensor, _: Collection[int]) -> Varying:
    """The batch and the lengths vary, and all the layers' keys and values are equally long."""
    has_batch = tensor.dim() > 1 and len(tensor) == batch
    if tensor.dim() == 4:
        return Varying((0, 2), True, has_batch)
    return Varying(range(min(tensor.dim(), 2)), has_batch=has_batch)
