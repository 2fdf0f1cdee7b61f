"""Notices when the inputs of a graph that writes to some of them come to overlap otherwise.

Capture works out how a write to one input shows in the others, for the inputs that it saw. Dynamo
does not check that later ones share memory in the same way.
"""

import functools
from collections.abc import Collection, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, fx

from vitrify import _torch
from vitrify._torch import aliases, storage
from vitrify.lowering import layouts, nodes


class Overlaps:
    def __init__(
        self, module: fx.GraphModule, examples: Sequence[Any], written: Collection[int]
    ) -> None:
        traced = [
            node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")
        ]
        self._written = frozenset(written)
        self._reaches = [
            (position, None if nodes.symbols(traced[position]) else layouts.reach(example))
            for position, example in enumerate(examples)
            if isinstance(example, Tensor) and _torch.is_plain(example)
        ]
        # Capture goes by storages, so it is blind to two of them on the same memory.
        self._traced = {
            pair
            for pair in self._find(examples)
            if examples[pair[0]].untyped_storage() is examples[pair[1]].untyped_storage()
        }
        self._taken_for_apart = [
            (one, other)
            for one, other, *_ in self._traced
            if not aliases.seem_to_overlap(examples[one], examples[other])
        ]

    def are_as_traced(self, inputs: Sequence[Any]) -> bool:
        return self._find(inputs) == self._traced and not any(
            _share_elements(inputs[one], inputs[other]) for one, other in self._taken_for_apart
        )

    def _find(self, inputs: Sequence[Any]) -> set[tuple[int, int, int, int]]:
        """Each pair whose spans meet, one of which is written, with their places."""
        spans = sorted(
            (storage.address(inputs[i]), layouts.reach(inputs[i]) if reach is None else reach, i)
            for i, reach in self._reaches
        )
        found = set()
        for rank, (start, reach, one) in enumerate(spans):
            while (rank := rank + 1) < len(spans) and spans[rank][0] < start + reach:
                other_start, other_reach, other = spans[rank]
                if other_reach and (one in self._written or other in self._written):
                    found.add((one, other, inputs[one].storage_offset(), other_start - start))
        return found


def _share_elements(one: Tensor, other: Tensor) -> bool:
    """Of two tensors in one storage."""
    return _meet(
        *((x.storage_offset(), x.shape, x.stride(), x.element_size()) for x in (one, other))
    )


@functools.lru_cache
def _meet(*places: tuple[int, Sequence[int], Sequence[int], int]) -> bool:
    """NumPy solves this from the addresses, and reads no element."""
    interfaces = (
        {
            "data": (1 + offset * size, True),
            "shape": tuple(shape),
            "strides": tuple(stride * size for stride in strides),
            "typestr": f"|V{size}",
        }
        for offset, shape, strides, size in places
    )
    one, other = (np.asarray(SimpleNamespace(__array_interface__=each)) for each in interfaces)
    return bool(np.shares_memory(one, other))
