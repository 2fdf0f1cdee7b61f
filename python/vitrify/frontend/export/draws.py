"""Random numbers in a program: each draw is computed from 32-bit words, which the runtime supplies.

Those are the words of PyTorch's generator on the CPU, and the formulas are its own wherever it does
not call a library. So a seed then gives eager's numbers.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch.fx import Node
from torch.nn import functional

from vitrify import _torch
from vitrify._torch.modes import DispatchMode
from vitrify.lowering import nodes, splicing

Take = Callable[[Any], Tensor]
"""Gives so many more words, as int64."""

_BLOCK = 16
"""PyTorch turns uniform numbers into normal ones in blocks of this many."""

_WIDEST_NARROW_RANGE = 2**28
"""An integer from a wider range takes two words."""


def _wide_words(take: Take, count: Any) -> tuple[Tensor, Tensor]:
    high, low = take(2 * count).view(count, 2).unbind(1)
    return high, low


def _uniform(take: Take, count: Any, dtype: torch.dtype) -> Tensor:
    """From 0 up to 1, with as many bits as `dtype` has."""
    bits = 1 - round(math.log2(torch.finfo(dtype).eps))
    values = 1 << bits
    if dtype != torch.float64:
        return (take(count) & (values - 1)).float() / values
    high, low = _wide_words(take, count)
    return ((high & ((values >> 32) - 1)) * 2**32 + low).double() / values


def _box_muller(lengths: Tensor, turns: Tensor, axis: int) -> Tensor:
    radii, angles = (-2 * (-lengths).log1p()).sqrt(), turns * (2 * math.pi)
    return torch.stack([radii * angles.cos(), radii * angles.sin()], axis).flatten()


def _normal(take: Take, count: Any, dtype: torch.dtype) -> Tensor:
    if isinstance(count, int) and count < _BLOCK:
        turns, lengths = _uniform(take, (count + 1) // 2 * 2, torch.float64).view(-1, 2).unbind(1)
        return _box_muller(lengths, turns, 1)[:count]

    def transform(uniform: Tensor, blocks: Any) -> Tensor:
        lengths, turns = uniform.view(blocks, 2, _BLOCK // 2).unbind(1)
        return _box_muller(lengths, turns, 1)

    # If the last block is not whole, the last numbers come from one more block of their own.
    dtype = torch.promote_types(dtype, torch.float32)
    extra = torch.sym_min(count % _BLOCK, 1) * _BLOCK
    uniform = functional.pad(_uniform(take, count + extra, dtype), (0, 2 * _BLOCK))
    places, blocks = torch.arange(count), count // _BLOCK + 2
    sources = torch.arange(blocks * _BLOCK)
    sources = sources.where(sources < (blocks - 1) * _BLOCK, sources % _BLOCK + count)
    places = places.where(places < count - extra, places + (blocks * _BLOCK - count))
    return transform(uniform[sources], blocks)[places]


def _integers(take: Take, count: Any, low: Any, high: Any) -> Any:
    if not isinstance(span := high - low, int) or span < _WIDEST_NARROW_RANGE:
        return take(count) % span + low
    if span > 2**31:
        return NotImplemented
    upper, lower = _wide_words(take, count)
    return (upper % span * (2**32 % span) + lower) % span + low


def _draw(
    take: Take, name: str, given: dict[str, Any], shape: Sequence[Any], dtype: torch.dtype
) -> Any:
    """`given` has the arguments by their names in the schema."""
    count = math.prod(shape)

    def uniform(dtype: torch.dtype = dtype, shape: Sequence[Any] = shape) -> Tensor:
        return _uniform(take, math.prod(shape), dtype).view(shape)

    def normal() -> Any:
        return _normal(take, count, dtype).view(shape) * given.get("std", 1) + given.get("mean", 0)

    match name.removesuffix("_like").removesuffix("_functional"):
        case "rand" | "uniform":
            low = given.get("from", 0)
            return uniform() * (given.get("to", 1) - low) + low
        case "randn" | "normal":
            return normal()
        case "log_normal":
            return normal().exp()
        case "randint":
            numbers = _integers(take, count, given.get("low", 0), given["high"])
            return numbers if numbers is NotImplemented else numbers.view(shape)
        case "bernoulli":
            chance = given.get("p", given["self"])
            is_double = isinstance(chance, Tensor) and chance.dtype == torch.float64
            return uniform(torch.float64 if is_double else torch.float32) < chance
        case "exponential":
            return (-uniform(torch.float64)).log1p() / -given["lambd"]
        case "multinomial" if given["num_samples"] == 1 or not given["replacement"]:
            waits = -(-uniform(torch.float64, given["self"].shape)).log1p()
            return (given["self"] / waits).topk(given["num_samples"]).indices
    return NotImplemented


def _name_of(operation: Any) -> str:
    return _torch.operation_name(operation).split(".")[1].removesuffix("_")


def _replace(call: Node, words: Node, start: Any) -> Any:
    """Has a draw read `words` from `start` on. Gives where the next starts."""
    operation: Any = call.target
    result, ends = nodes.traced(call), [start]

    def compute(extra: Sequence[Any], *args: Any, **kwargs: Any) -> list[Tensor]:
        def take(count: Any) -> Tensor:
            ends.append(ends[-1] + count)
            return _torch_words(extra[0], ends[-2], count)

        given = _torch.named_arguments(operation, args, kwargs)
        if (
            found := _draw(take, _name_of(operation), given, result.shape, result.dtype)
        ) is NotImplemented:
            raise splicing.Declined
        return [found.to(result.dtype)]

    splicing.replace_with_copies(call, splicing.insert(call, compute, [words]))
    return ends[-1]


def _torch_words(words: Tensor, start: Any, count: Any) -> Tensor:
    return words.index_select(0, torch.arange(count) + start).long() & 0xFFFFFFFF


def supply(graph: fx.Graph) -> Node | None:
    """Has the draws read a new last input, and gives that."""
    calls = [
        x
        for x in graph.nodes
        if nodes.is_tensor(x) and _torch.is_random(x.target, x.args, x.kwargs)
    ]
    if not calls:
        return None
    with graph.inserting_before(next(x for x in graph.nodes if x.op != "placeholder")):
        words = graph.placeholder("random_words")
    # Its length is known only at the end, and no lookup's type depends on it.
    words.meta["val"] = nodes.traced(calls[0]).new_empty(1, dtype=torch.int32)
    count = 0
    for call in calls:
        with contextlib.suppress(splicing.Declined):
            count = _replace(call, words, count)
    words.meta["val"] = nodes.traced(words).new_empty(count)
    return words


class AsInAProgram(DispatchMode):
    """Has PyTorch draw as a program does after this seed, and leaves its own generator alone."""

    def __init__(self, seed: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._generator = np.random.RandomState(seed)

    def _take(self, count: int) -> Tensor:
        return torch.from_numpy(
            self._generator.randint(2**32, size=count, dtype=np.uint32).astype(np.int64)
        )

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _torch.is_random(func, args, kwargs):
            return func(*args, **kwargs)
        with torch.random.fork_rng([]):
            result = func(*args, **kwargs)
        given = _torch.named_arguments(func, args, kwargs)
        found = _draw(self._take, _name_of(func), given, result.shape, result.dtype)
        return result if found is NotImplemented else result.copy_(found)
