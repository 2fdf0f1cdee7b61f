"""Calls without `no_grad`: forward runs compiled, and backward recomputes in PyTorch."""

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from vitrify.errors import Declined
from vitrify.lowering import layouts


def _examples(nodes: Sequence[Any]) -> list[Any]:
    return [node.meta.get("example_value") if isinstance(node, fx.Node) else node for node in nodes]


def _needs_gradient(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _outputs(module: fx.GraphModule) -> list[Any]:
    (output,) = module.graph.find_nodes(op="output")
    return _examples(output.args[0])


def are_expected(module: fx.GraphModule) -> bool:
    """Whether gradients are on as Dynamo's graph starts, and one of its outputs needs them."""
    return torch.is_grad_enabled() and any(map(_needs_gradient, _outputs(module)))


class Recomputing:
    """Ties the outputs of compiled code to a backward pass through Dynamo's graph."""

    def __init__(self, module: fx.GraphModule, eager: Callable[..., Any]) -> None:
        outputs = _outputs(module)
        inputs = _examples(module.graph.find_nodes(op="placeholder"))
        self.differentiable = [i for i, value in enumerate(outputs) if _needs_gradient(value)]
        memories = [layouts.memory(outputs[position]) for position in self.differentiable]
        if any(isinstance(value, Tensor) and layouts.memory(value) in memories for value in inputs):
            raise Declined("it needs gradients and returns a view of an input")
        sharers = Counter(memories)
        self.aliased = [i for i, memory in enumerate(memories) if sharers[memory] > 1]
        self.eager = eager
        self.autocasts = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in {"cpu", *(outputs[i].device.type for i in self.differentiable)}
            & {"cpu", "cuda"}
        ]
        self.has_run_backward = False

    def tie(self, results: Sequence[Any], inputs: Sequence[Any]) -> Sequence[Any]:
        outputs = list(results)
        # The graph may have turned gradients off for what follows it.
        with torch.enable_grad():
            tied = _Tie.apply(self, [outputs[i] for i in self.differentiable], *inputs)
        for position, output in zip(self.differentiable, tied, strict=True):
            outputs[position] = output
        return outputs


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, graph: Recomputing, outputs: list[Tensor], *inputs: Any
    ) -> tuple[Tensor, ...]:
        results = tuple(output.detach() for output in outputs)
        context.graph = graph
        context.saved = [
            i
            for i, value in enumerate(inputs)
            if isinstance(value, Tensor) and not value.is_inference()
        ]
        context.unsaved = list(inputs)
        for position in context.saved:
            context.unsaved[position] = None
        # Autograd does not know that some outputs share memory. Saving them turns a write to one
        # into an error in backward, where it would have been a wrong gradient.
        context.save_for_backward(
            *(inputs[i] for i in context.saved), *(results[i] for i in graph.aliased)
        )
        context.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        graph: Recomputing = context.graph
        graph.has_run_backward = True
        inputs = list(context.unsaved)
        for position, tensor in zip(context.saved, context.saved_tensors, strict=False):
            inputs[position] = tensor
        wanted = [i for i, needed in enumerate(context.needs_input_grad[2:]) if needed]
        higher_order = torch.is_grad_enabled()
        with torch.enable_grad(), contextlib.ExitStack() as stack:
            for setting in graph.autocasts:
                stack.enter_context(torch.autocast(*setting))
            # Stand-ins stop the pass at the inputs, even if one was computed from another.
            for i in wanted:
                inputs[i] = (
                    inputs[i].clone() if higher_order else inputs[i].detach().requires_grad_()
                )
            outputs = torch.compiler.disable(graph.eager)(*inputs)
        pairs = [
            (outputs[position], gradient)
            for position, gradient in zip(graph.differentiable, gradients, strict=True)
            if gradient is not None
        ]
        found = torch.autograd.grad(
            [output for output, _ in pairs],
            [inputs[i] for i in wanted],
            [gradient for _, gradient in pairs],
            allow_unused=True,
            create_graph=higher_order,
        )
        by_position = dict(zip(wanted, found, strict=True))
        return None, None, *map(by_position.get, range(len(inputs)))
