"""Rewrites work on complex tensors as work on *pairs*: the view that `torch.view_as_real` gives.

Each call becomes real work between that view and its converse, which then cancel.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from vitrify import _torch
from vitrify.lowering import nodes, splicing
from vitrify.lowering.numerics import fourier
from vitrify.lowering.numerics.fourier import Parts, product

_aten = torch.ops.aten
TO_PAIRS, FROM_PAIRS, _CONJUGATE = (
    _aten.view_as_real.default,
    _aten.view_as_complex.default,
    _aten._conj.default,
)
VIEWS = (TO_PAIRS, FROM_PAIRS, _CONJUGATE)
"""What is left of these lies around the compiled code, and computes nothing."""


def involves(call: Node) -> bool:
    values = [*map(nodes.traced, call.all_input_nodes), *(x for x, _ in nodes.results(call))]
    return any(isinstance(x, Tensor) and x.is_complex() for x in values)


def _stored_pairs(z: Tensor) -> Tensor:
    """Without a conjugation that PyTorch has put off."""
    return torch.view_as_real(z.conj() if z.is_conj() else z)


def _parts(z: Any, dtype: torch.dtype) -> Parts:
    if not isinstance(z, Tensor):
        return (z.real, z.imag) if isinstance(z, complex) else (z, 0)
    if not z.is_complex():
        return z.to(dtype), torch.zeros_like(z, dtype=dtype)
    real, imaginary = _stored_pairs(z).to(dtype).unbind(-1)
    return real, -imaginary if z.is_conj() else imaginary


def _quotient(a: Parts, b: Parts) -> Parts:
    """Scaled, so that the divisor's square neither overflows nor vanishes."""
    c, d = (x if isinstance(x, Tensor) else torch.full_like(a[0], x) for x in b)
    scale = torch.maximum(c.abs(), d.abs())
    c, d = c / scale, d / scale
    real, imaginary = (x / (c * c + d * d) / scale for x in product(a, (c, -d)))
    return real.where(scale != 0, a[0] / scale), imaginary.where(scale != 0, a[1] / scale)


def _add(a: Parts, b: Parts, alpha: Any = 1) -> Parts:
    b = b if alpha == 1 else product(b, (alpha.real, alpha.imag))
    return a[0] + b[0], a[1] + b[1]


def _polar(length: Tensor, angle: Tensor) -> Parts:
    return length * angle.cos(), length * angle.sin()


def _square(z: Parts, exponent: Parts) -> Any:
    return product(z, z) if exponent == (2, 0) else NotImplemented


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": _add,
    "sub": lambda a, b, alpha=1: _add(a, (-b[0], -b[1]), alpha),
    "mul": product,
    "div": _quotient,
    "reciprocal": lambda z: _quotient((torch.ones_like(z[0]), 0), z),
    "mm": functools.partial(product, times=torch.mm),
    "bmm": functools.partial(product, times=torch.bmm),
    "conj_physical": lambda z: (z[0], -z[1]),
    "_conj_physical": lambda z: (z[0], -z[1]),
    "exp": lambda z: _polar(z[0].exp(), z[1]),
    "log": lambda z: (torch.hypot(*z).log(), torch.atan2(z[1], z[0])),
    "abs": lambda z: torch.hypot(*z),
    "angle": lambda z: torch.atan2(z[1], z[0]),
    "eq": lambda a, b: (a[0] == b[0]) & (a[1] == b[1]),
    "ne": lambda a, b: (a[0] != b[0]) | (a[1] != b[1]),
    "complex": lambda real, imaginary: (real[0], imaginary[0]),
    "polar": lambda length, angle: _polar(length[0], angle[0]),
}
"""Each takes the parts of all its positional arguments."""

_ON_EACH_PART = {
    **dict.fromkeys(("clone", "neg", "sum", "mean", "cumsum", "flip", "roll", "repeat"), (0,)),
    **dict.fromkeys(("index", "index_select", "gather", "embedding", "cat", "stack"), (0,)),
    **dict.fromkeys(("zeros_like", "empty_like", "new_zeros", "new_empty", "_unsafe_index"), (0,)),
    **dict.fromkeys(("slice_scatter", "select_scatter", "copy"), (0, 1)),
    **dict.fromkeys(("zeros", "empty", "empty_strided"), ()),
    "constant_pad_nd": (0, 2),
    "where": (1, 2),
    "full": (1,),
    "scalar_tensor": (0,),
}
"""With the positions of the arguments that are complex."""


def _on_axis(name: str, grows: bool = False) -> Callable[..., Tensor]:
    def view(pairs: Tensor, dim: int = 0, *rest: Any) -> Any:
        return getattr(_aten, name)(pairs, dim % max(pairs.dim() - 1 + grows, 1), *rest)

    return view


def _permute(pairs: Tensor, order: Sequence[int]) -> Tensor:
    return pairs.permute(*(axis % len(order) for axis in order), -1)


_RESHAPES = ("view", "_unsafe_view", "squeeze")

_VIEWS: dict[str, Callable[..., Tensor]] = {
    "alias": _aten.alias,
    "detach": _aten.alias,
    "expand": lambda pairs, shape, **_: pairs.expand(*shape, 2),
    "permute": _permute,
    "t": lambda pairs: pairs.transpose(0, max(pairs.dim() - 2, 0)),
    "transpose": lambda pairs, *axes: pairs.transpose(*(a % max(pairs.dim() - 1, 1) for a in axes)),
    "slice": _on_axis("slice"),
    "select": _on_axis("select"),
    "unsqueeze": _on_axis("unsqueeze", grows=True),
}


def _compute(call: Node, *args: Any, **kwargs: Any) -> Any:
    """The parts of a complex result, or a real one."""
    operation: Any = call.target
    name, result = _torch.operation_name(operation).split(".")[1], nodes.traced(call)
    given = (x for x in (result, *map(nodes.traced, call.all_input_nodes)) if isinstance(x, Tensor))
    dtype = next(x.dtype for x in given if x.is_complex()).to_real()
    if name in fourier.TRANSFORMS:
        return fourier.TRANSFORMS[name](_parts(args[0], dtype), *args[1:])
    if name == "_to_copy":
        stays = result.is_complex() and result.device == args[0].device
        return _parts(args[0], dtype) if stays else NotImplemented
    if name in ("complex", "polar") and args[0].dtype != args[1].dtype:
        return NotImplemented  # Eager raises.
    if name == "pow":
        return (
            _square(*(_parts(x, dtype) for x in args))
            if type(args[1]) in (int, float)
            else NotImplemented
        )
    if name in _ARITHMETIC and len(args) <= 2:
        is_scaling = name in ("mul", "div") and not _is_complex(args[1])
        if is_scaling:
            return tuple(getattr(torch, name)(part, args[1]) for part in _parts(args[0], dtype))
        return _ARITHMETIC[name](*(_parts(x, dtype) for x in args), **kwargs)
    if name not in _ON_EACH_PART or not result.is_complex():
        return NotImplemented
    kwargs = {k: dtype if isinstance(x, torch.dtype) else x for k, x in kwargs.items()}

    def part(value: Any, which: int) -> Any:
        if isinstance(value, list):
            return [part(item, which) for item in value]
        return _parts(value, dtype)[which]

    return tuple(
        operation(
            *(part(x, which) if i in _ON_EACH_PART[name] else x for i, x in enumerate(args)),
            **kwargs,
        )
        for which in (0, 1)
    )


def _is_complex(value: Any) -> bool:
    return value.is_complex() if isinstance(value, Tensor) else isinstance(value, complex)


def rewrite(call: Node) -> None:
    name, result = _torch.operation_name(call.target).split(".")[:2], nodes.traced(call)
    values = [result, *map(nodes.traced, call.all_input_nodes)]
    if call.target in VIEWS or name[0] != "aten" or not isinstance(result, Tensor):
        return
    if any(isinstance(x, Tensor) and x.dtype == torch.complex32 for x in values):
        return
    if name[1] in (*_VIEWS, *_RESHAPES):
        return _rewrite_view(call, name[1])

    def compute(_: Any, *args: Any, **kwargs: Any) -> list[Tensor]:
        if (found := _compute(call, *args, **kwargs)) is NotImplemented:
            raise splicing.Declined
        if not result.is_complex():
            return [found.to(result.dtype)]
        return [torch.stack([x.to(result.dtype.to_real()).expand(result.shape) for x in found], -1)]

    try:
        (found,) = splicing.insert(call, compute) if not result.is_conj() else (None,)
    except splicing.Declined:
        return
    if found is not None and result.is_complex():
        pairs = splicing.laid_out_as(call, found, torch.view_as_real(result))
        splicing.replace(call, [splicing.add(call, FROM_PAIRS, (pairs,), result)])
    elif found is not None:
        splicing.replace_with_copies(call, [found])


def _rewrite_view(call: Node, name: str) -> None:
    shape = nodes.traced(call).shape

    def view(_: Any, z: Tensor, *args: Any, **kwargs: Any) -> list[Tensor]:
        pairs = _stored_pairs(z)
        pairs = pairs.view(*shape, 2) if name in _RESHAPES else _VIEWS[name](pairs, *args, **kwargs)
        result = torch.view_as_complex(pairs)
        return [result.conj() if z.is_conj() else result]

    if (
        isinstance(nodes.traced(nodes.first_operand(call)), Tensor)
        and nodes.traced(call).dtype == nodes.traced(nodes.first_operand(call)).dtype
    ):
        splicing.replace(call, splicing.insert(call, view))


def cancel_views(graph: fx.Graph) -> None:
    converse = {TO_PAIRS: FROM_PAIRS, FROM_PAIRS: TO_PAIRS, _CONJUGATE: _CONJUGATE}
    for node in graph.nodes:
        if node.target in (TO_PAIRS, _CONJUGATE):
            operand = nodes.first_operand(node)
            if operand.target is converse[node.target]:
                node.replace_all_uses_with(nodes.first_operand(operand))
    for node in reversed(graph.nodes):
        if node.target in VIEWS and not node.users:
            graph.erase_node(node)
