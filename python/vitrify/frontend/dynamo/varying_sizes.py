"""Guesses which sizes and numbers will vary, as each that Dynamo finds out costs a trace."""

import contextlib
import functools
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from vitrify import releases
from vitrify._torch import padding_masks
from vitrify._torch.dynamism import BATCH, LENGTH, Guess, Varying

MAX_NESTING = 2
"""How deep among the arguments a tensor counts as one, as in the conditions of SDXL."""

MOST_FIXED_SHAPES = 32
"""Compiling so many one by one takes as long as the slowest symbolic traces do."""

SIDES, PADDING = "sides", "padding"

_ARGUMENT = r"L(\[[^]]+\])+"
"""The name of one, or of an item within it."""

_COUNT_OF_TOKENS = r".*\.cumulative_length"
"""A layer that keeps only a window of them has this."""


@dataclass
class History:
    """Of the calls that one function has been compiled for, with one model."""

    shapes: set[tuple[torch.Size, ...]] = field(default_factory=set)
    floats: set[tuple[float, ...]] = field(default_factory=set)
    """Those in its modules' dictionaries, such as a LoRA's scales."""

    def add(self, arguments: Sequence[Any]) -> None:
        self.shapes.add(tuple(x.shape for x in arguments if type(x) is Tensor and not x.is_nested))
        if floats := tuple(value for _, value in _floats_in(arguments)):
            self.floats.add(floats)

    @property
    def has_varied(self) -> bool:
        """More floats come with more layers, which is no sign that they will change."""
        return len(self.shapes) > 1 or len(self.floats) > len(set(map(len, self.floats)))

    def steady_sides(self) -> tuple[tuple[int, ...], ...]:
        """Those of the images, unless they have changed."""
        seen = {tuple(tuple(x[2:]) for x in call if len(x) == 4) for call in self.shapes}
        return seen.pop() if len(seen) == 1 else ()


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


def guess(variables: Mapping[str, Any], history: History, is_lone: bool) -> Guess | None:
    """`is_lone` says that every batch so far was one."""
    arguments = list(arguments_in(variables))
    steady: dict[str, object] = {BATCH: 1} if is_lone else {}
    if (cached := cached_tokens(arguments)) is not None:
        return _for_generating(variables, arguments, cached, steady, history)
    if not history.has_varied:
        return None
    given, batch = set(map(id, _tensors_in(arguments, MAX_NESTING))), batch_of(arguments)
    draws = releases.is_newest(torch.__version__) and any(map(_draws_images, arguments))
    if draws and (sides := history.steady_sides()):
        steady[SIDES] = sides

    def widen(tensor: Tensor, changed: Collection[int]) -> Varying:
        """The batch will change sooner or later, and an image's two sides change together."""
        if id(tensor) not in given:
            return Varying()
        roles = {0: BATCH} if len(tensor) == batch else {}
        if tensor.dim() == 4 and (draws or not {2, 3}.isdisjoint(changed)):
            return Varying((0, 2, 3), roles=roles | {2: SIDES, 3: SIDES})
        return Varying((0,), roles=roles)

    entries = {rf".*\.{re.escape(name)}\[[^]]+\]" for name, _ in _floats_in(arguments)}
    floats = "|".join([_ARGUMENT, *sorted(entries)])
    return Guess(widen, steady, floats, may_fix_sizes=len(history.shapes) <= MOST_FIXED_SHAPES)


def cached_tokens(arguments: Iterable[Any]) -> int | None:
    """If one of them is a cache of transformers' that grows, how many tokens it holds."""
    kind = getattr(sys.modules.get("transformers.cache_utils"), "Cache", ())
    for value in arguments:
        if isinstance(value, kind) and not value.is_compileable:
            with contextlib.suppress(ValueError):  # It has only recurrent layers.
                return int(value.get_seq_length())
    return None


def _for_generating(
    variables: Mapping[str, Any],
    arguments: Sequence[Any],
    cached: int,
    steady: dict[str, object],
    history: History,
) -> Guess:
    """The length that may be 1 is the cache's, or else the prompt's."""
    rows = [x for x in arguments if type(x) is Tensor and not x.is_nested and x.dim() > 1]
    length = cached or min((x.size(1) for x in rows), default=0)
    if length == 1 and not cached:
        steady[LENGTH] = 1
    flag = padding_masks.IS_UNPADDED
    if variables.get(flag) == 1:
        steady[PADDING] = 1
    policy = functools.partial(_generating, batch_of(arguments), length, bool(cached))
    floats = _ARGUMENT if history.has_varied else None
    integers = {rf"L\['{flag}'\]": PADDING} | ({_COUNT_OF_TOKENS: LENGTH} if cached else {})
    return Guess(policy, steady, floats, integers)


def _generating(
    batch: int, length: int, is_cached: bool, tensor: Tensor, _: Collection[int]
) -> Varying:
    """The batch and the lengths vary, and all the layers' keys and values are equally long."""
    is_layers = tensor.dim() == 4
    roles = {0: BATCH} if tensor.dim() > 1 and len(tensor) == batch else {}
    axis = 2 if is_layers else 1
    if is_layers == is_cached and tensor.dim() > 1 and tensor.size(axis) == length:
        roles[axis] = LENGTH
    return Varying((0, 2) if is_layers else range(min(tensor.dim(), 2)), is_layers, roles)


def _tensors_in(value: object, depth: int) -> Iterator[Tensor]:
    """Those that have a first axis."""
    if isinstance(value, Tensor) and value.dim() and not value.is_nested:
        yield value
    elif depth and isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item, depth - 1)


def _draws_images(value: object) -> bool:
    """Whether it may be a part of a diffusion pipeline, which will be asked for another size.

    A VAE calls a lone convolution as one. Other models may never be, and trace sooner without.
    """
    homes = (kind.__module__.partition(".")[0] for kind in type(value).__mro__)
    return isinstance(value, nn.Module) and (type(value) is nn.Conv2d or "diffusers" in homes)


def _modules_in(arguments: Sequence[Any]) -> Iterator[nn.Module]:
    return (module for x in arguments if isinstance(x, nn.Module) for module in x.modules())


def _floats_in(arguments: Sequence[Any]) -> Iterator[tuple[str, float]]:
    """Each with the name of the attribute that is its dictionary."""
    for module in _modules_in(arguments):
        for name, attribute in vars(module).items():
            if type(attribute) is dict:
                yield from ((name, x) for x in attribute.values() if type(x) is float)
