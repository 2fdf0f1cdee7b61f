"""Spares AOTAutograd one of its two runs through a graph.

The first only finds out which inputs the graph writes to, and which results are views of inputs.
For most graphs, Dynamo's examples suggest that there are none. The first run is then given blank
results at once, and the second, which traces, checks that nothing was missed.

That run also records arithmetic on sizes only once an operation takes its result, as nearly all of
it just finds strides. If a very long chain of it overflows the stack, the graph is traced as usual.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import Tensor, fx
from torch._functorch import aot_autograd
from torch._functorch._aot_autograd import graph_capture_wrappers
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode, maybe_enable_thunkify

_T = TypeVar("_T")

_CHANGES = (
    "_functionalize_has_data_mutation",
    "_functionalize_has_metadata_mutation",
    "_functionalize_was_storage_changed",
    "_functionalize_was_inductor_storage_resized",
)


class _Impure(Exception):
    """The graph does more than to compute new tensors."""


def skipped_if_pure(module: fx.GraphModule, inputs: Sequence[Any], trace: Callable[[], _T]) -> _T:
    """Calls `trace`, which gives the module to AOTAutograd, and again if a short cut failed."""
    if (results := _results_if_pure(module, inputs)) is not None:
        make_call = aot_autograd.create_functional_call  # type: ignore[attr-defined]

        def make_guessing_call(traced: object, *args: Any, **kwargs: Any) -> Callable[..., Any]:
            call = make_call(traced, *args, **kwargs)
            return _guessing(call, results) if traced is module else call

        with (
            contextlib.suppress(_Impure, RecursionError),
            mock.patch.object(aot_autograd, "create_functional_call", make_guessing_call),
            mock.patch.object(
                graph_capture_wrappers, "maybe_disable_thunkify", maybe_enable_thunkify
            ),
        ):
            return trace()
    return trace()


def _results_if_pure(module: fx.GraphModule, inputs: Sequence[Any]) -> list[Tensor] | None:
    """The examples of a graph's results, unless something speaks against the guess."""
    graph = module.graph
    for node in graph.nodes:
        is_nested = isinstance(node.target, torch._ops.HigherOrderOperator)
        if is_nested or node.meta.get("unbacked_bindings"):
            return None
    (output,) = graph.find_nodes(op="output")
    results: list[Any] = [getattr(node, "meta", {}).get("example_value") for node in output.args[0]]
    given = [node.meta.get("example_value") for node in graph.find_nodes(op="placeholder")]
    tensors = [value for value in given if isinstance(value, Tensor)]
    if not all(type(x) is FakeTensor and x.layout == torch.strided for x in (*tensors, *results)):
        return None
    is_pure = _are_new(results, tensors) and not any(map(_was_written, given, inputs))
    return results if is_pure else None


def _was_written(fake: object, real: object) -> bool:
    if not (isinstance(fake, Tensor) and isinstance(real, Tensor)) or fake.is_inference():
        return False
    # A view that does not know its base is faked by an assignment, which counts as a write.
    is_part = type(real) is Tensor and real.nbytes != real.untyped_storage().nbytes()
    return fake._version > (is_part and real._base is None)


def _guessing(call: Callable[..., Any], examples: Sequence[Tensor]) -> Callable[..., Any]:
    @functools.wraps(call)
    def run(*arguments: Any) -> Sequence[Tensor]:
        if get_proxy_mode() is None:
            return [
                torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
                for x in examples
            ]
        inputs = [value for value in arguments if isinstance(value, FunctionalTensor)]
        mode: Any = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL)
        had_gradients = torch.is_grad_enabled()
        results: Sequence[Tensor] = call(*arguments)
        if torch.is_grad_enabled() != had_gradients:
            torch.set_grad_enabled(had_gradients)
            raise _Impure
        is_changed = any(getattr(torch, test)(x.elem) for x in inputs for test in _CHANGES)
        if is_changed or mode._tokens or not _are_new(results, inputs):
            raise _Impure
        return results

    return run


def _are_new(results: Iterable[Tensor], inputs: Iterable[Tensor]) -> bool:
    """Whether no result lies in an input's memory, or is tied to one by a gradient."""
    memories = {tensor.untyped_storage()._cdata for tensor in inputs}
    return not any(x.requires_grad or x.untyped_storage()._cdata in memories for x in results)
