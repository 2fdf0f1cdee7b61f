"""A KV cache for transformers' models that holds keys and values in int8.

Compiled attention decodes them as it reads them, so a new token reads a quarter of float32's bytes.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

GROUP = 32
"""The elements of a head that share a scale, if this divides it."""
HIGHEST_CODE = 127
STEPS = 4
"""A scale is one byte, which counts so many steps to a factor of two."""
NOT_FINITE = 127
"""The scale of a group that decodes to NaN. No other reaches past 3e11."""


class Int8Cache(DynamicCache):  # type: ignore[misc]
    """A KV cache of int8, which takes the place of transformers' `DynamicCache`.

    Each row holds its codes and then its scales, so all that moves or drops rows still works.
    """

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Stores a layer's new keys and values, and gives all that it holds. The model calls it."""
        keys, values = super().update(_encode(key_states), _encode(value_states), *args, **kwargs)
        return _decode(keys, key_states), _decode(values, value_states)


def _groups(width: int) -> int:
    return 1 if width % GROUP else width // GROUP


def _encode(states: Tensor) -> Tensor:
    groups = states.float().unflatten(-1, (_groups(states.shape[-1]), -1))
    steps = (groups.abs().amax(-1) / HIGHEST_CODE).log2().mul(STEPS).ceil()
    steps = steps.nan_to_num(NOT_FINITE).clamp(-128, NOT_FINITE)
    codes = (groups * (steps / -STEPS).exp2().unsqueeze(-1)).round()
    codes = codes.nan_to_num().clamp(-HIGHEST_CODE, HIGHEST_CODE)
    return torch.cat([codes.flatten(-2).to(torch.int8), steps.to(torch.int8)], -1)


def _decode(rows: Tensor, like: Tensor) -> Tensor:
    width = like.shape[-1]
    codes, steps = rows[..., :width].unflatten(-1, (_groups(width), -1)), rows[..., width:]
    scales = (steps / STEPS).exp2().masked_fill(steps == NOT_FINITE, torch.nan)
    return torch.mul(codes, scales.unsqueeze(-1)).flatten(-2).to(like.dtype)
