"""Decompositions that PyTorch lacks. Each takes the arguments of its operation's schema."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true as _is_true
from torch.nn import functional

from vitrify._torch import unit_sizes
from vitrify.lowering import data_sizes
from vitrify.lowering.sizes import typical

_KEY_PADDING_MASK = 1
"""The `mask_type` of a mask of shape [batch, keys]. The others broadcast as they are."""


def _memory_order(x: Tensor) -> list[int] | None:
    """The axes from the outermost to the innermost, if the elements leave no gaps."""
    order = sorted(range(x.dim()), key=lambda axis: -typical(x.stride()[axis]))
    span = 1
    for axis in reversed(order):
        if not (_is_true(x.size(axis) == 1) or _is_true(x.stride(axis) == span)):
            return None
        span *= x.size(axis)
    return order


def _places(x: Tensor, size: Any, stride: Any, storage_offset: Any) -> Tensor | None:
    """Where a strided view's elements lie among those of a dense `x`, unless some are outside."""
    first = 0 if storage_offset is None else storage_offset - x.storage_offset()
    last = first + sum((length - 1) * step for length, step in zip(size, stride, strict=True))
    if not (_is_true(first >= 0) and _is_true(last < x.numel())):
        return None
    places = x.new_full((), first, dtype=torch.int64)
    for length, step in zip(size, stride, strict=True):
        places = places[..., None] + torch.arange(length, device=x.device) * step
    return places


def _as_strided(x: Tensor, size: Any, stride: Any, storage_offset: Any = None) -> Any:
    # PyTorch uses `as_strided` to mark a pooled result as channels-last, which moves nothing.
    if (
        len(size) == x.dim()
        and (storage_offset is None or _is_true(storage_offset == x.storage_offset()))
        and all(
            _is_true(size[axis] == x.size(axis))
            and (_is_true(size[axis] == 1) or _is_true(stride[axis] == x.stride(axis)))
            for axis in range(x.dim())
        )
    ):
        return torch.ops.aten.alias(x)
    order, places = _memory_order(x), _places(x, size, stride, storage_offset)
    if order is None or places is None:
        return NotImplemented
    return x.permute(order).take(places)


def _as_strided_scatter(
    x: Tensor, source: Tensor, size: Any, stride: Any, storage_offset: Any = None
) -> Any:
    order, places = _memory_order(x), _places(x, size, stride, storage_offset)
    if order is None or places is None or any(typical(step) == 0 for step in stride):
        return NotImplemented
    updated = x.permute(order).put(places, source.to(x.dtype))
    return updated.permute([order.index(axis) for axis in range(x.dim())])


def _pairwise_distances(x: Tensor, order: float = 2.0) -> Tensor:
    """Pair (i, j) with i < j has the number j - i - 1 within row i, which holds n - i - 1."""
    count = x.size(0)
    rows = torch.arange(count, device=x.device)
    starts = rows * (2 * count - rows - 1) // 2
    pairs = torch.arange(count * (count - 1) // 2, device=x.device)
    marks = pairs.new_zeros(pairs.size(0) + 1).index_fill(0, starts[1:], 1)
    first = marks[:-1].cumsum(0)
    second = pairs - starts[first] + first + 1
    distances: Tensor = torch.linalg.vector_norm(x[first] - x[second], order, 1)
    return distances


def _convolution_backward(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor,
    _bias_sizes: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    _output_padding: Any,
    groups: int,
    wanted: list[bool],
) -> tuple[Tensor | None, ...]:
    spatial = weight.dim() - 2
    stride, padding, dilation = (list(v) * (spatial // len(v)) for v in (stride, padding, dilation))
    zeros = [0] * spatial
    # A transposed convolution is the gradient of a plain one, so the two only swap their sides.
    large, small = (gradient, x) if transposed else (x, gradient)
    spare = [
        large.size(2 + i)
        + 2 * padding[i]
        - (small.size(2 + i) - 1) * stride[i]
        - (weight.size(2 + i) - 1) * dilation[i]
        - 1
        for i in range(spatial)
    ]
    by_x = torch.convolution(
        gradient,
        weight,
        None,
        stride,
        padding,
        dilation,
        not transposed,
        zeros if transposed else spare,
        groups,
    )
    # For the weights, the batch is summed over as channels are, and the small side is the kernel.
    by_channel = large.unflatten(1, (groups, -1)).transpose(0, 2).flatten(1, 2)
    by_weight = torch.convolution(
        by_channel, small.transpose(0, 1), None, dilation, padding, stride, False, zeros, groups
    ).transpose(0, 1)
    by_x, by_weight = (
        result[tuple(map(slice, like.shape))] for result, like in ((by_x, x), (by_weight, weight))
    )
    by_bias = gradient.sum([0, *range(2, gradient.dim())])
    return tuple(r if w else None for r, w in zip((by_x, by_weight, by_bias), wanted, strict=True))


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

    blocks = (attend, norm_weight_1, norm_bias_1), (feed_forward, norm_weight_2, norm_bias_2)
    with unit_sizes.answering_generally():
        for block, weight, bias in blocks:
            if norm_first:
                x = x + block(functional.layer_norm(x, [width], weight, bias, eps))
            else:
                x = functional.layer_norm(x + block(x), [width], weight, bias, eps)
    return x


def _renormalize_rows(table: Tensor, indices: Tensor, most: float, order: float) -> Tensor:
    norms = torch.linalg.vector_norm(table, order, 1, keepdim=True)
    is_used = torch.zeros_like(norms, dtype=torch.bool).index_fill(
        0, indices.flatten().long(), True
    )
    return torch.where(is_used & (norms > most), table * (most / (norms + 1e-7)), table)


def _binary_cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = 1
) -> Tensor:
    is_chance = (x.minimum(target) >= 0) & (x.maximum(target) <= 1)
    torch.ops.aten._assert_async.msg(is_chance.all(), "all elements should be between 0 and 1")
    wide, target = (each.to(torch.promote_types(x.dtype, torch.float32)) for each in (x, target))
    loss = (target - 1) * (-wide).log1p().clamp(min=-100) - target * wide.log().clamp(min=-100)
    loss = loss if weight is None else loss * weight
    return (loss, loss.mean(), loss.sum())[reduction].to(x.dtype)


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "aten.as_strided": _as_strided,
    "aten.as_strided_copy": _as_strided,
    "aten.as_strided_scatter": _as_strided_scatter,
    "aten.binary_cross_entropy": _binary_cross_entropy,
    "aten.embedding_renorm": _renormalize_rows,
    "aten.nonzero_static": data_sizes.nonzero_static,
    "aten.convolution_backward": _convolution_backward,
    "aten._pdist_forward": _pairwise_distances,
    "aten._transformer_encoder_layer_fwd": _encoder_layer,
}
