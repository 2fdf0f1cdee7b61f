"""Decompositions that PyTorch lacks. Each takes the arguments of its operation's schema."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

_KEY_PADDING_MASK = 1
"""The `mask_type` of a mask of shape [batch, keys]. The others broadcast as they are."""


def _as_strided(x: Tensor, size: Any, stride: Any, storage_offset: Any = None) -> Any:
    """PyTorch uses `as_strided` to mark a pooled result as channels-last, which moves nothing."""
    same = statically_known_true
    unchanged = (
        len(size) == x.dim()
        and (storage_offset is None or same(storage_offset == x.storage_offset()))
        and all(
            same(size[axis] == x.size(axis))
            and (same(size[axis] == 1) or same(stride[axis] == x.stride(axis)))
            for axis in range(x.dim())
        )
    )
    return torch.ops.aten.alias(x) if unchanged else NotImplemented


def _self_attention(projected: Tensor, heads: int, mask: Tensor | None, mask_type: Any) -> Tensor:
    query, key, value = projected.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    if mask is None:
        attended = functional.scaled_dot_product_attention(query, key, value)
    else:
        # Eager's fused kernel takes any entry but zero to hide its key, and gives NaN to a query
        # that sees none.
        hidden = (mask[:, None, None] if mask_type == _KEY_PADDING_MASK else mask).bool()
        attended = functional.scaled_dot_product_attention(query, key, value, ~hidden)
        attended = attended.masked_fill(hidden.all(-1, keepdim=True), math.nan)
    return attended.transpose(1, 2).flatten(2)


def _encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    output_weight: Tensor,
    output_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm_weight_1: Tensor,
    norm_bias_1: Tensor,
    norm_weight_2: Tensor,
    norm_bias_2: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    """What `nn.TransformerEncoderLayer` calls when it needs no gradients."""

    def attend(x: Tensor) -> Tensor:
        projected = functional.linear(x, qkv_weight, qkv_bias)
        attended = _self_attention(projected, heads, mask, mask_type)
        return functional.linear(attended, output_weight, output_bias)

    def feed_forward(x: Tensor) -> Tensor:
        hidden = functional.linear(x, up_weight, up_bias)
        hidden = functional.gelu(hidden) if use_gelu else hidden.relu()
        return functional.linear(hidden, down_weight, down_bias)

    for block, weight, bias in (
        (attend, norm_weight_1, norm_bias_1),
        (feed_forward, norm_weight_2, norm_bias_2),
    ):
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], weight, bias, eps))
        else:
            x = functional.layer_norm(x + block(x), [width], weight, bias, eps)
    return x


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "aten.as_strided": _as_strided,
    "aten._transformer_encoder_layer_fwd": _encoder_layer,
}
