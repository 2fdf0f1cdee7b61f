"""Finds what a trace cannot have depended on, although Dynamo would guard on it.

- Whether parameters need gradients, which loading a LoRA changes, if gradients are off throughout.
- Under inference mode, whether an argument was made in that mode, as one from another thread is
  not. Dynamo traces both as ordinary tensors.
- The dtype and the stride of a small argument that is only ever turned to float32, as a
  scheduler's timestep is. The frame's code then converts it before the graph.
"""

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._dynamo import config
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource
from torch._dynamo.variables import TensorVariable
from torch._guards import TracingContext
from torch.fx import Node

from vitrify import _torch, releases
from vitrify._torch import dynamo

MOST_ELEMENTS = 256
"""A larger argument is worth converting within a kernel."""

_MOVING = ("expand", "unsqueeze", "view", "reshape", "flatten", "repeat", "to", operator.getitem)


@dataclass(frozen=True)
class Unseen:
    gradients: bool = False
    """Of all parameters."""
    converted: Collection[str] = ()
    """The names of the tensors whose dtypes and strides may vary."""
    of_any_mode: Collection[str] = ()
    """The names of those that may have been made in inference mode or outside it."""


@contextlib.contextmanager
def finding() -> Iterator[Mapping[TracingContext, Unseen]]:
    """Around a trace, under Dynamo's lock. Each attempt that ends in a graph gets an entry."""
    found: dict[TracingContext, Unseen] = {}
    had_gradients = torch.is_grad_enabled()
    hides_inference = (
        torch.is_inference_mode_enabled() and config.fake_tensor_disable_inference_mode
    )
    if not releases.is_newest(torch.__version__):
        yield found
        return

    def before_pruning(prune: Callable[[Any], None], output: Any) -> None:
        results = set(map(_memory, output.graph.output_node().all_input_nodes))
        converted, of_any_mode = [], set()
        for node in output.graph.find_nodes(op="placeholder"):
            source = node.meta["grapharg"].source
            if hides_inference and source and not dynamo.is_static(node):
                of_any_mode.add(source.name)
            if _is_small_argument(node) and _is_only_converted(node, asked_for_kind, results):
                converted.append(source.name)
                _convert_first(output, node)
        shows = had_gradients or _shows_gradients(output.graph, asked_for_gradients, results)
        found[output.tracing_context] = Unseen(not shows, converted, of_any_mode)
        prune(output)

    with (
        _noting_reads("requires_grad") as asked_for_gradients,
        _noting_reads("dtype", "stride", "is_contiguous") as asked_for_kind,
        _torch.around(OutputGraph, "remove_unused_graphargs", before_pruning),
    ):
        yield found


@contextlib.contextmanager
def _noting_reads(*names: str) -> Iterator[set[Node]]:
    """All that Dynamo tells the model of these comes from the variable's own attributes."""
    nodes: set[Node] = set()

    def noting(name: str) -> property:
        def read(variable: Any) -> Any:
            nodes.add(variable.proxy.node)
            return vars(variable)[name]

        return property(read, lambda variable, value: vars(variable).update({name: value}))

    with contextlib.ExitStack() as undo:
        for name in names:
            setattr(TensorVariable, name, noting(name))
            undo.callback(delattr, TensorVariable, name)
        yield nodes


def _shows_gradients(graph: fx.Graph, asked: set[Node], results: set[object]) -> bool:
    """Those of parameters, where gradients were off at the start."""

    def shows(node: Node) -> bool:
        if node.op == "call_function":
            turns_on = node.target is torch._C._set_grad_enabled and node.args[0]
            return bool(turns_on) or not _torch.is_pytorchs(node.target)
        is_parameter = isinstance(_example(node), nn.Parameter)
        return node.op in ("get_attr", "call_module") or (is_parameter and _memory(node) in results)

    return any(isinstance(_base(x), nn.Parameter) for x in asked) or any(map(shows, graph.nodes))


def _example(node: Node) -> Any:
    return node.meta.get("example_value")


def _base(node: Node) -> Any:
    example = _example(node)
    return example._base if isinstance(example, Tensor) and _torch.is_view(example) else example


def _memory(node: Node) -> object:
    example = _example(node)
    is_plain = isinstance(example, Tensor) and _torch.is_plain(example)
    return example.untyped_storage()._cdata if is_plain else node


def _is_small_argument(node: Node) -> bool:
    example, argument = _example(node), node.meta["grapharg"]
    return (
        _memory(node) is not node
        and example.dim() <= 1
        and argument.example.numel() <= MOST_ELEMENTS
        and not (example.requires_grad or dynamo.is_static(node) or argument.pass_arg_as_tensor)
    )


def _is_only_converted(node: Node, asked: set[Node], results: set[object]) -> bool:
    """A conversion copies one dtype and not another, which a write or a result would show."""

    def suits(user: Node) -> bool:
        example = _example(user)
        if user.target == "size":
            return True
        if user.args[:1] != (node,) or not isinstance(example, Tensor) or example._version:
            return False
        if user.target == "float":
            return node.op != "placeholder" and _memory(user) not in results
        others = (*user.args[1:], *user.kwargs.values())
        takes_dtype = any(isinstance(x, torch.dtype) for x in others) or any(
            isinstance(_example(x), Tensor) for x in user.all_input_nodes[1:]
        )
        return (
            user.target in _MOVING and not takes_dtype and _is_only_converted(user, asked, results)
        )

    return node not in asked and bool(node.users) and all(map(suits, node.users))


def _convert_first(output: Any, placeholder: Node) -> None:
    argument = placeholder.meta["grapharg"]
    source, given = argument.source, argument.example
    for method in ("float", "contiguous"):
        source = CallFunctionNoArgsSource(AttrSource(source, method))
    example = _example(placeholder)
    with example.fake_mode:
        example = torch.empty(example.shape, dtype=torch.float32, device=example.device)
    converted = torch.empty(given.shape, dtype=torch.float32, device=given.device).copy_(given)
    contexts = output.tracing_context.tensor_to_context
    contexts[converted] = contexts[given]
    placeholder.meta["example_value"] = example
    placeholder.meta["grapharg"] = dataclasses.replace(
        argument,
        source=source,
        _example=converted,
        fake_tensor=example,
        example_strong_ref=converted,
    )
