"""Interleaves the runs of what is compared, so that a busy spell slows all of them alike."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

_Name = TypeVar("_Name")
_Sample = TypeVar("_Sample")


def interleave(names: Collection[_Name], rounds: int) -> Iterator[list[_Name]]:
    """The order of each round. Each name leads in turn, and one that leaves `names` drops out."""
    order = list(names)
    for first in itertools.islice(itertools.cycle(range(len(order))), rounds):
        yield [name for name in order[first:] + order[:first] if name in names]


def sample(
    names: Collection[_Name], rounds: int, take: Callable[[_Name], _Sample]
) -> dict[_Name, list[_Sample]]:
    """What `take` gives for each name, in each round."""
    samples = defaultdict(list)
    for name in itertools.chain.from_iterable(interleave(names, rounds)):
        samples[name].append(take(name))
    return dict(samples)
