"""CPU kernels for the operators that only CUDA has, or whose CPU kernel differs from CUDA's."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
Kernel = Callable[..., Any]

# In the order of cuDNN's modes.
RECURRENT_KINDS = ("rnn_relu", "rnn_tanh", "lstm", "gru")
_HALVES = (torch.float16, torch.bfloat16)
# CUDA computes these in float32, and the CPU's 16-bit kernels are slow or less exact.
_WIDENED = {"addmm", "addmv", "baddbmm", "bmm", "mm", "_addmm_activation", "native_group_norm"}
# So are these, whose further results stay in float32.
_NORMS = {"native_layer_norm"}


def kernel_for(name: str, operation: Any) -> Kernel:
    """The function that computes an overload on CPU tensors as CUDA's kernel would."""
    if name in _KERNELS:
        return functools.partial(_KERNELS[name], operation)
    if name in _WIDENED or name in _NORMS or name.partition(".")[0] in RECURRENT_KINDS:
        return _in_float32(operation, first_only=name in _NORMS)
    if operation._schema.is_mutable:
        return operation

    def kernel(*positional: Any, **named: Any) -> Any:
        try:
            return operation(*positional, **named)
        except RuntimeError as error:
            if "not implemented for 'Half'" not in str(error) and "'BFloat16'" not in str(error):
                raise
        return _in_float32(operation)(*positional, **named)

    return kernel


def _in_float32(function: Kernel, first_only: bool = False) -> Kernel:
    def kernel(*positional: Any, **named: Any) -> Any:
        leaves = tree_leaves(positional)
        dtypes = {leaf.dtype for leaf in leaves if isinstance(leaf, Tensor)}
        floats = [dtype for dtype in dtypes if dtype.is_floating_point]
        if len(floats) != 1 or floats[0] not in _HALVES:
            return function(*positional, **named)
        widened = tree_map_only(Tensor, lambda t: t.float() if t.dtype in floats else t, positional)
        result = function(*widened, **named)
        if first_only:
            return result[0].to(floats[0]), *result[1:]
        return tree_map_only(
            Tensor, lambda t: t.to(floats[0]) if t.is_floating_point() else t, result
        )

    return kernel


def _convolution(_: Any, image: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    result = _in_float32(aten.convolution.default)(image, weight, *rest[:7])
    formats = {torch._prims_common.suggest_memory_format(t) for t in (image, weight)}
    formats.discard(torch.contiguous_format)
    return result.contiguous(memory_format=formats.pop() if formats else torch.contiguous_format)


def _cudnn_convolution(_: Any, image: Tensor, weight: Tensor, *rest: Any, out: Tensor) -> Tensor:
    padding, strides, dilations, groups = rest[:4]
    settings = strides, padding, dilations, False, [0] * len(padding), groups
    return out.copy_(_convolution(None, image, weight, None, *settings))


def _softmax(operation: Any, values: Tensor, axis: int, half_to_float: bool) -> Tensor:
    return operation(values.float() if half_to_float else values, axis, False)


def _batch_norm(_: Any, *arguments: Any) -> tuple[Tensor, ...]:
    return *aten.native_batch_norm(*arguments), torch.empty(0, dtype=torch.uint8)


def _native_batch_norm(operation: Any, *arguments: Any) -> tuple[Tensor, ...]:
    """CUDA gives the statistics in inference too, and always in float32 or wider."""
    output, mean, scale, *rest = operation(*arguments)
    wide = torch.promote_types(output.dtype, torch.float32)
    if not mean.numel():
        mean, scale = arguments[3].clone(), (arguments[4].to(wide) + arguments[-1]).rsqrt()
    return output, mean.to(wide), scale.to(wide), *rest


def _topk(
    _: Any, values: Tensor, count: int, axis: int = -1, largest: bool = True, *__: Any
) -> tuple[Tensor, ...]:
    """Of equal elements, the CPU's kernel takes whichever its partition leaves first."""
    parts = values.sort(dim=axis, descending=largest, stable=True)
    return tuple(x.narrow(axis, 0, count).contiguous() if x.dim() else x for x in parts)


def _rms_norm(
    _: Any, values: Tensor, shape: list[int], weight: Tensor | None, epsilon: float | None
) -> tuple[Tensor, Tensor]:
    wide = values.to(torch.promote_types(values.dtype, torch.float32))
    epsilon = torch.finfo(wide.dtype).eps if epsilon is None else epsilon
    scale = (wide.square().mean(tuple(range(-len(shape), 0)), keepdim=True) + epsilon).rsqrt()
    result = wide * scale if weight is None else wide * scale * weight
    return result.to(values.dtype).contiguous(), scale


def _attention(operation: Any, *positional: Any, **named: Any) -> tuple[Any, ...]:
    """Any of the fused attentions, with the layouts that its meta kernel gives."""
    names = [argument.name for argument in operation._schema.arguments]
    given = dict(zip(names, positional, strict=False)) | named
    if given.get("dropout_p"):
        raise NotImplementedError("attention with dropout is not modelled")
    query, key, value = (given[name].float() for name in ("query", "key", "value"))
    mask = given.get("attn_bias")
    mask = None if mask is None else mask.float()
    rows, columns = query.shape[-2], key.shape[-2]
    if given.get("is_causal"):
        # Flash attention alone aligns the diagonal with the last key.
        shift = columns - rows if "flash" in operation.name() else 0
        causal = torch.full((rows, columns), -torch.inf).triu(shift + 1)
        mask = causal if mask is None else mask + causal
    output, _ = aten._scaled_dot_product_attention_math(
        query, key, value, mask, scale=given.get("scale"), enable_gqa=True
    )
    on_meta = tree_map_only(
        Tensor,
        lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta"),
        positional,
    )
    results = tree_map_only(
        Tensor,
        lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="cpu").zero_(),
        operation(*on_meta, **named),
    )
    results[0].copy_(output)
    return tuple(results)


def _recurrent(_: Any, *arguments: Any) -> tuple[Tensor, ...]:
    values, weights, per_layer, _, hidden, cell, mode, _, projection, layers = arguments[:10]
    batch_first, dropout, training, bidirectional, batch_sizes = arguments[10:15]
    state = [hidden, cell] if RECURRENT_KINDS[mode] == "lstm" else hidden
    has_biases = per_layer - bool(projection) == 4
    common = (state, weights, has_biases, layers, dropout, training, bidirectional)
    packet = getattr(aten, RECURRENT_KINDS[mode])
    if batch_sizes:
        results = _in_float32(packet.data)(values, torch.tensor(batch_sizes), *common)
    else:
        results = _in_float32(packet.input)(values, *common, batch_first)
    last_cell = results[2] if len(results) == 3 else values.new_empty(0)
    flat = torch.cat([weight.flatten() for weight in weights])
    return results[0], results[1], last_cell, torch.empty(0, dtype=torch.uint8), flat


def flatten_weights(weights: list[Tensor], *_: Any) -> Tensor:
    """Moves CUDA weights into one buffer, matrices before biases, as cuDNN lays them out."""
    ordered = sorted(weights, key=lambda weight: -weight.dim())
    flat = torch.cat([weight.flatten() for weight in ordered])
    for weight, part in zip(ordered, flat.split([w.numel() for w in ordered]), strict=True):
        weight.set_(part.view_as(weight))
    return flat


def _gates(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates.float() if bias is None else gates.float() + bias


def _lstm_cell(
    _: Any, inputs: Tensor, hiddens: Tensor, cell: Tensor, *biases: Tensor | None
) -> tuple[Tensor, ...]:
    input_bias, hidden_bias = (*biases, None, None)[:2]
    gates = _gates(inputs, input_bias) + _gates(hiddens, hidden_bias)
    enter, forget, candidate, leave = gates.chunk(4, 1)
    state = forget.sigmoid() * cell + enter.sigmoid() * candidate.tanh()
    return tuple(t.to(cell.dtype) for t in (leave.sigmoid() * state.tanh(), state, gates))


def _gru_cell(
    _: Any, inputs: Tensor, hiddens: Tensor, hidden: Tensor, *biases: Tensor | None
) -> tuple[Tensor, ...]:
    input_bias, hidden_bias = (*biases, None, None)[:2]
    new, old = _gates(inputs, input_bias).chunk(3, 1), _gates(hiddens, hidden_bias).chunk(3, 1)
    reset, keep = (new[0] + old[0]).sigmoid(), (new[1] + old[1]).sigmoid()
    candidate = (new[2] + reset * old[2]).tanh()
    workspace = hidden.new_zeros(len(hidden), 5 * hidden.shape[1])
    return (candidate + keep * (hidden - candidate)).to(hidden.dtype), workspace


def _grid_sampler(_: Any, image: Tensor, grid: Tensor) -> Tensor:
    return _in_float32(aten.grid_sampler_2d.default)(image, grid, 0, 0, True)


_KERNELS: dict[str, Kernel] = {
    "_batch_norm_with_update": _native_batch_norm,
    "_convolution": _convolution,
    "_cudnn_rnn": _recurrent,
    "_fused_rms_norm": _rms_norm,
    "_log_softmax": _softmax,
    "_native_batch_norm_legit": _native_batch_norm,
    "_native_batch_norm_legit_no_training": _native_batch_norm,
    "_scaled_dot_product_cudnn_attention": _attention,
    "_scaled_dot_product_efficient_attention": _attention,
    "_scaled_dot_product_flash_attention": _attention,
    "_softmax": _softmax,
    "_thnn_fused_gru_cell": _gru_cell,
    "_thnn_fused_lstm_cell": _lstm_cell,
    "convolution": _convolution,
    "cudnn_batch_norm": _batch_norm,
    "cudnn_convolution.out": _cudnn_convolution,
    "cudnn_grid_sampler": _grid_sampler,
    "native_batch_norm": _native_batch_norm,
    "topk": _topk,
}
