"""Tells PyTorch at once what the commonest layers give, while it traces for Vitrify.

PyTorch finds the shape of an activation or a norm by running its decomposition on fake tensors,
which takes up to half of a first call if sizes are symbolic. Each rule here covers only the plain
case, and gives `None` for the rest, and for every error, which PyTorch then handles.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, get_proxy_mode
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true
from torch.utils._python_dispatch import _get_current_dispatch_mode

from vitrify import _torch
from vitrify._torch import dynamo

ACTIVATIONS = ("relu", "hardswish", "hardsigmoid", "silu", "gelu", "sigmoid", "tanh", "leaky_relu")
"""Each also has a form that works in place."""

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@functools.cache
def install() -> None:
    aten = torch.ops.aten
    rules: dict[Any, Callable[..., Any]] = {
        aten._native_batch_norm_legit_no_training.default: _batch_norm,
        aten.native_layer_norm.default: _layer_norm,
        aten.convolution.default: _convolution,
        aten.addmm.default: _addmm,
        aten.mm.default: functools.partial(_product, 2),
        aten.bmm.default: functools.partial(_product, 3),
        aten.linear.default: _linear,  # It arrives whole under `inference_mode`.
        aten.view.default: _view,
        aten._unsafe_view.default: _view,
    }
    for name in ACTIVATIONS:
        rules[getattr(aten, name).default] = _activation
        in_place = getattr(aten, f"{name}_").default
        rules[in_place] = _activation_in_place
        # Removing the mutation asks this kernel, and not the fake mode.
        if (meta := in_place.py_kernels.get(torch._C.DispatchKey.Meta)) is not None:
            in_place.py_kernels[torch._C.DispatchKey.Meta] = functools.partial(_on_meta, meta)
            in_place._dispatch_cache.clear()
    for operation, rule in rules.items():
        torch.library.register_torch_dispatch(
            operation, FakeTensorMode, functools.partial(_dispatch, rule)
        )
    dynamo.override_while_tracing(aten.matmul.default, _matmul)


def _dispatch(
    rule: Callable[..., Any],
    mode: FakeTensorMode,
    operation: Any,
    types: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> Any:
    tensors = [value for value in args if isinstance(value, Tensor)]
    if not kwargs and dynamo.is_tracing_for_vitrify() and _are_plain(tensors, mode):
        with disable_proxy_modes_tracing():
            if (result := rule(*args)) is not None:
                return result
    return mode.__torch_dispatch__(operation, types, args, kwargs)


def _on_meta(original: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The same operation out of place follows, and finds any error."""
    is_plain = dynamo.is_tracing_for_vitrify() and x.dtype in _FLOATS and not kwargs
    return x if is_plain else original(x, *args, **kwargs)


def _are_plain(tensors: Sequence[Tensor], mode: FakeTensorMode) -> bool:
    return all(
        type(x) is FakeTensor
        and x.fake_mode is mode
        and x.constant is None
        and x.real_tensor is None
        and x.fake_device.type == "cpu"
        and x.layout == torch.strided
        and x.dtype == tensors[0].dtype
        and x.dtype in _FLOATS
        and not has_free_unbacked_symbols(x)
        for x in tensors
    )


def _empty(like: Any, shape: Sequence[Any], order: Any = torch.contiguous_format) -> Tensor:
    with in_kernel_invocation_manager(like.fake_mode):
        blank = torch.empty(shape, dtype=like.dtype, device="meta", memory_format=order)
    return FakeTensor(like.fake_mode, blank, like.fake_device)


def _order(x: Tensor) -> torch.memory_format | None:
    """Where both fit, eager's kernels choose the first."""
    if x.is_contiguous():
        return torch.contiguous_format
    is_channels_last = x.dim() == 4 and x.is_contiguous(memory_format=torch.channels_last)
    return torch.channels_last if is_channels_last else None


def _has_shape(x: Tensor | None, shape: Sequence[Any]) -> bool:
    """An absent operand has any."""
    return x is None or _are_equal(x.shape, shape)


def _are_equal(one: Sequence[Any], other: Sequence[Any]) -> bool:
    return len(one) == len(other) and all(map(_is_equal, one, other))


def _is_equal(one: Any, other: Any) -> bool:
    """Comparing symbolic sizes is slow, and adds to the graph that is being traced."""
    if type(one) is int and type(other) is int:
        return one == other
    return bool(_torch.expression(one) == _torch.expression(other))


def _activation(x: Tensor, *_: object) -> Tensor | None:
    order = _order(x)
    return None if order is None else _empty(x, x.shape, order)


def _activation_in_place(x: Tensor, *_: object) -> Tensor | None:
    return None if _order(x) is None else x


def _batch_norm(x: Tensor, *rest: Any) -> tuple[Tensor, ...] | None:
    vectors = rest[:4]
    if x.dim() < 2 or not all(_has_shape(vector, x.shape[1:2]) for vector in vectors):
        return None
    result = _activation(x)
    return None if result is None else (result, _empty(x, [0]), _empty(x, [0]))


def _layer_norm(
    x: Tensor, shape: Sequence[Any], weight: Tensor | None, bias: Tensor | None, _: float
) -> tuple[Tensor, ...] | None:
    outer, inner = x.shape[: -len(shape)], x.shape[-len(shape) :]
    if not (shape and _are_equal(inner, shape)):
        return None
    if not (_has_shape(weight, shape) and _has_shape(bias, shape) and x.is_contiguous()):
        return None
    rows = [*outer, *(1 for _ in shape)]
    return _empty(x, x.shape), _empty(x, rows), _empty(x, rows)


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor | None:
    """PyTorch would guard on the sizes by which it picks a kernel, such as a batch below 16.

    While oneDNN may be picked, all that it picks from lay an image out alike.
    """
    *geometry, is_transposed, _, groups = settings
    if dynamo.is_exporting.get():  # It tells those guards from the ones that it must keep.
        return None
    if is_transposed or x.dim() != 4 or weight.dim() != 4 or x.dtype != torch.float32:
        return None
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    fixed = [*weight.shape, groups, *(n for pair in geometry for n in pair)]
    if not has_onednn or isinstance(x.numel(), int) or any(type(n) is not int for n in fixed):
        return None
    filters, channels, *kernel = weight.shape
    if 0 in weight.shape or groups < 1 or filters % groups or not _has_shape(bias, [filters]):
        return None
    if x.size(1) != channels * groups or any(len(pair) != 2 for pair in geometry):
        return None
    shape = [x.size(0), filters]
    for size, taps, step, padding, gap in zip(x.shape[2:], kernel, *geometry, strict=True):
        room = size + (2 * padding - gap * (taps - 1) - 1)
        if min(step, gap) < 1 or padding < 0 or not (size > 0 and room >= 0):
            return None
        shape.append(room // step + 1)
    orders = list(map(_torch.nearest_memory_format, (x, weight)))
    return _empty(x, shape, torch.channels_last if torch.channels_last in orders else orders[0])


def _can_multiply(left: Tensor, right: Tensor) -> bool:
    return _are_equal((*left.shape[:-2], left.size(-1)), right.shape[:-1])


def _product(rank: int, left: Tensor, right: Tensor) -> Tensor | None:
    if left.dim() != rank or not _can_multiply(left, right):
        return None
    return _empty(left, [*left.shape[:-1], right.size(-1)])


def _addmm(bias: Tensor, left: Tensor, right: Tensor) -> Tensor | None:
    return _product(2, left, right) if _has_shape(bias, right.shape[1:]) else None


def _matmul(left: Any, right: Tensor) -> Any:
    """Takes the place of the decomposition, if there are batch axes and they need no broadcast."""
    if left.dim() < 4 or not _can_multiply(left, right):
        return NotImplemented
    shape = [*left.shape[:-1], right.size(-1)]
    is_recorded = get_proxy_mode() or not isinstance(
        _get_current_dispatch_mode(), FakeTensorMode | None
    )
    is_only_shaped = type(left) is FakeTensor and not is_recorded
    if is_only_shaped and not torch.is_grad_enabled() and _are_plain([left, right], left.fake_mode):
        return _empty(left, shape)
    batch = math.prod(shape[:-2])
    matrices = (x.reshape(batch, *x.shape[-2:]) for x in (left, right))
    return torch.ops.aten._unsafe_view(torch.bmm(*matrices), shape)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if weight.dim() != 2 or not _are_equal(x.shape[-1:], weight.shape[1:]):
        return None
    columns = weight.shape[:1]
    return _empty(x, [*x.shape[:-1], *columns]) if _has_shape(bias, columns) else None


def _view(x: Any, wanted: Sequence[Any]) -> Tensor | None:
    """Of a contiguous tensor whose sizes are symbolic. PyTorch is quick with known ones."""
    count = x.numel()
    if isinstance(count, int) or has_free_unbacked_symbols(wanted):
        return None
    if not (x.is_contiguous() and _is_equal(x.stride(-1), 1)):
        return None
    known = [size for size in wanted if not (isinstance(size, int) and size == -1)]
    if len(known) < len(wanted) - 1 or not all(statically_known_true(n > 0) for n in known):
        return None
    shape = [n if any(n is size for size in known) else count // math.prod(known) for n in wanted]
    if not _is_equal(math.prod(shape), count):
        return None
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    with in_kernel_invocation_manager(x.fake_mode):
        alias = x.as_strided(shape, strides, x.storage_offset())
    return FakeTensor(x.fake_mode, alias, x.fake_device)
