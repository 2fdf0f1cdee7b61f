"""Makes up the inputs on which a program is checked."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from vitrify.frontend.export.interface import Interface


def candidates(interface: Interface, shapes: Sequence[Sequence[int]]) -> Iterator[list[Tensor]]:
    """Each is tried if the model refuses those before. The user's random state is not touched."""
    generator = torch.Generator().manual_seed(0)
    leaves = list(zip(interface.leaves.values(), shapes, interface.dtypes, strict=True))

    def make(leaf: object, shape: Sequence[int], dtype: torch.dtype, attempt: int) -> Tensor:
        if isinstance(leaf, Tensor) and leaf.numel() and (attempt or _is_informative(leaf)):
            return _resized(leaf.detach(), shape, generator, is_exact=attempt > 0)
        if dtype.is_floating_point:
            draw = torch.rand if attempt else torch.randn
            return draw(shape, generator=generator).to(dtype)
        # These are valid as an index into nearly anything and as a mask, and 1 also as a divisor.
        return torch.randint(attempt, 2, tuple(shape), generator=generator).to(dtype)

    for attempt in (0, 1):
        yield [make(*leaf, attempt) for leaf in leaves]


def _is_informative(example: Tensor) -> bool:
    """Many a wrong program agrees on zeros."""
    return not example.is_floating_point() or bool(example.any() and not example.isnan().any())


def _resized(
    example: Tensor, shape: Sequence[int], generator: torch.Generator, is_exact: bool
) -> Tensor:
    """Cuts or repeats the user's own values, which keeps indices and masks valid."""
    resized = example.clone(memory_format=torch.contiguous_format)
    for axis, size in enumerate(shape):
        if size != example.size(axis):
            resized = resized.index_select(axis, torch.arange(size) % example.size(axis))
    if resized.is_floating_point() and resized.numel() > example.numel() and not is_exact:
        # Equal rows would hide a program that mixes them up.
        resized *= 1 - torch.rand(shape, generator=generator) / 4
    return resized


def later_calls(inputs: Sequence[Tensor]) -> Iterator[Sequence[Tensor]]:
    """For a model that changes as it is called: the same inputs, then others, then the same.

    One that remembers an input gives itself away only once that differs.
    """
    # PyTorch's draws would be taken for the model's own.
    generator = np.random.default_rng(1)

    def other(x: Tensor) -> Tensor:
        if x.is_floating_point():
            return (x * (1 - torch.from_numpy(generator.random(x.shape)) / 2)).to(x.dtype)
        rolled = x.roll(1) if x.dim() else x
        return (x == 0).to(x.dtype) if rolled.equal(x) else rolled

    yield inputs
    yield list(map(other, inputs))
    yield inputs


def nudged(inputs: Sequence[Tensor]) -> list[Tensor]:
    """With each float moved by about as much as a few roundings move it."""
    generator = torch.Generator().manual_seed(0)

    def nudge(x: Tensor) -> Tensor:
        noise = torch.randn(x.shape, generator=generator, dtype=torch.float64)
        step = 4 * max(torch.finfo(x.dtype).eps, torch.finfo(torch.float32).eps)
        return (x * (1 + step * noise)).to(x.dtype)

    return [nudge(x) if x.is_floating_point() else x for x in inputs]
