"""Guesses which sizes of a call will vary, as each that Dynamo finds out costs a trace."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from vitrify._torch.dynamism import Policy


def arguments_in(variables: Mapping[str, Any]) -> Iterator[Any]:
    """Those of a frame, also where a decorator has gathered them."""
    for value in variables.values():
        if type(value) in (tuple, dict):
            yield from value.values() if isinstance(value, dict) else value
        else:
            yield value


def policy_for(arguments: Sequence[Any], has_changed: bool) -> Policy | None:
    """`has_changed` says whether an earlier trace had other sizes."""
    if any(map(_is_growing_cache, arguments)):
        return _generating
    given = {id(x) for x in arguments if isinstance(x, Tensor)}

    def widen(tensor: Tensor, changed: Collection[int]) -> tuple[Collection[int], bool]:
        """The batch will change sooner or later, and an image's two sides change together."""
        if id(tensor) not in given or not tensor.dim():
            return (), False
        is_image = tensor.dim() == 4 and not {2, 3}.isdisjoint(changed)
        return ((0, 2, 3) if is_image else (0,)), False

    return widen if has_changed else None


def _is_growing_cache(value: object) -> bool:
    """As transformers' are, but for those of a fixed size."""
    return hasattr(type(value), "get_seq_length") and not getattr(value, "is_compileable", False)


def _generating(tensor: Tensor, _: Collection[int]) -> tuple[Collection[int], bool]:
    """The batch and the lengths vary, and all the layers' keys and values are equally long."""
    return ((0, 2), True) if tensor.dim() == 4 else (range(min(tensor.dim(), 2)), False)
