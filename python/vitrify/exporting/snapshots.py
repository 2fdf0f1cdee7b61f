"""Leaves a model as it was, after it has been traced or called."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from vitrify import internals
from vitrify.exporting.stored import has_same_bits


class Snapshot:
    """Keeps the attributes of modules, what the lists and dicts among them hold, and `tensors`."""

    def __init__(self, model: nn.Module | None, tensors: Iterable[Tensor] = ()) -> None:
        attributes = [vars(module) for module in model.modules()] if model is not None else []
        containers = [
            value
            for each in attributes
            for value in each.values()
            if isinstance(value, list | dict)
        ]
        self._containers = [(each, _contents(each)) for each in (*attributes, *containers)]
        self._tensors = [(x, x.clone()) for x in tensors if internals.is_plain(x)]

    def has_changed(self) -> bool:
        return not (
            all(_hold_the_same(*pair) for pair in self._containers)
            and all(has_same_bits(*pair) for pair in self._tensors)
        )

    def restore(self) -> None:
        for container, held in self._containers:
            if not _hold_the_same(container, held):
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(held)
        for tensor, saved in self._tensors:
            # A needless write would have a compiled model prepare its weights again.
            if not has_same_bits(tensor, saved):
                with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                    tensor.copy_(saved)


def _contents(container: list[Any] | dict[Any, Any]) -> Any:
    return list(container) if isinstance(container, list) else dict(container)


def _hold_the_same(one: Any, other: Any) -> bool:
    if len(one) != len(other):
        return False
    if isinstance(one, dict):
        return all(key in other and other[key] is item for key, item in one.items())
    return all(item is saved for item, saved in zip(one, other, strict=True))
