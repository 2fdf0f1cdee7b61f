"""Expresses an operation that the core does not know in others, which it may."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from torch import Tensor, fx
from torch.fx import Node

from vitrify import _torch
from vitrify._core import Unsupported, supported_operations
from vitrify._torch import aot
from vitrify.lowering import composites, detection, experts, nodes
from vitrify.lowering.numerics import (
    bessel,
    elimination,
    floats,
    fourier,
    gamma,
    gaussian,
    polynomials,
    reflections,
    running,
    spectra,
    windows,
)
from vitrify.lowering.sizes import typical
from vitrify.options import Options

Decomposition = Callable[..., Any]
_Function = TypeVar("_Function", bound=Decomposition)

_registered: dict[str, Decomposition] = {}

_LOWERED = frozenset(supported_operations())
"""The core refuses these where a formula would part from eager. A decomposition would as well."""

_COSTLY = {
    name: decomposition
    for part in (
        bessel,
        elimination,
        floats,
        gamma,
        gaussian,
        polynomials,
        reflections,
        running,
        spectra,
    )
    for name, decomposition in part.DECOMPOSITIONS.items()
}

_OURS = _COSTLY | {
    name: decomposition
    for part in (composites, detection, experts, windows)
    for name, decomposition in part.DECOMPOSITIONS.items()
}

_FASTER_IN_TORCH = frozenset({*_COSTLY, *(f"aten.{name}" for name in fourier.TRANSFORMS)})
"""These compile only where nothing may be left to PyTorch."""

_BETTER_IN_TORCH = frozenset({"aten.mkldnn_rnn_layer"})
"""PyTorch's decomposition unrolls a loop."""


def register(operation: object) -> Callable[[_Function], _Function]:
    name = _torch.operation_name(operation)
    if isinstance(operation, str) or not _torch.operation_exists(name):
        raise TypeError(f"expected an entry of torch.ops or a custom_op, not {operation!r}")

    def decorate(function: _Function) -> _Function:
        _registered[name] = function
        return function

    return decorate


def registered(operation: _torch.Operation) -> Decomposition | None:
    """The user's decomposition."""
    name = _torch.operation_name(operation)
    return _registered.get(name) or _registered.get(name.rpartition(".")[0])


def registered_names() -> list[str]:
    return sorted(_registered)


def builtin(operation: _torch.Operation) -> Decomposition | None:
    overload = _torch.operation_name(operation)
    name = overload.rpartition(".")[0]
    if overload in _LOWERED or name in _BETTER_IN_TORCH:
        return None
    return _OURS.get(name) or _torch.builtin_decomposition(operation)


def is_kept_for_speed(operation: object, options: Options) -> bool:
    """Whether it runs in PyTorch although it could compile."""
    name = _torch.operation_name(operation).rpartition(".")[0]
    return name in _FASTER_IN_TORCH and not options.require_full_compilation


def signature(call: Node) -> Hashable:
    """Equal for calls that have the same expansion. Symbolic sizes compare by their text."""
    operands = call.all_input_nodes

    def describe(operand: Node) -> Any:
        value = nodes.traced(operand)
        if isinstance(value, Tensor):
            value = value.dtype, value.shape, value.stride(), value.storage_offset()
        return operands.index(operand), value

    used = tuple(bool(holders) for _, holders in nodes.results(call))
    return call.target, repr(fx.map_arg((call.args, call.kwargs), describe)), used


def expand(call: Node, decomposition: Decomposition) -> fx.Graph:
    """A graph from a call's distinct operands to its results, with None for the unused ones."""
    operands = call.all_input_nodes
    expected = nodes.results(call)

    def run(*values: Any) -> list[Tensor | None]:
        given = dict(zip(operands, values, strict=True))
        args: Any
        args, kwargs = fx.map_arg((call.args, call.kwargs), given.__getitem__)
        # A graph's lists refuse writes, and some decompositions edit theirs.
        args = [list(argument) if isinstance(argument, list) else argument for argument in args]
        results = _flatten(decomposition(*args, **kwargs))
        if results[0] is NotImplemented:
            raise Unsupported("its decomposition does not cover these arguments")
        if len(results) != len(expected):
            raise Unsupported(f"its decomposition gives {len(results)} results")
        for result, (traced, holders) in zip(results, expected, strict=True):
            if holders and _describe(result) != _describe(traced):
                raise Unsupported(
                    f"its decomposition gives {_describe(result)}, not {_describe(traced)}"
                )
        return [
            result if used else None for result, (_, used) in zip(results, expected, strict=True)
        ]

    # Tracing tells tensors apart by identity, and two operands may share one traced tensor.
    examples = [nodes.traced(operand) for operand in operands]
    examples = [value.detach() if isinstance(value, Tensor) else value for value in examples]
    graph = aot.trace(run, examples, nodes.traced(call)).graph
    graph.eliminate_dead_code()
    return graph


def _flatten(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in _flatten(item)]
    return [value]


def _describe(value: object) -> str:
    if not isinstance(value, Tensor):
        return type(value).__name__
    return f"{value.dtype}{[typical(size) for size in value.shape]}"
