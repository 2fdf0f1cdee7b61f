"""One of Dynamo's graphs, as another process can recognise it and run it."""

import functools
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensor
from torch.fx.node import _get_qualified_name

from vitrify import _torch
from vitrify._torch import dynamo


@dataclass(eq=False)
class GraphSource:
    """Calling it runs the graph in PyTorch."""

    text: str
    scope: dict[str, Any]
    targets: Sequence[str]

    @staticmethod
    def of(module: fx.GraphModule) -> "GraphSource | None":
        """None if the graph holds or calls anything but what is PyTorch's own."""
        calls = {
            (node.op, node.target)
            for node in module.graph.nodes
            if node.op not in ("placeholder", "output")
        }
        targets = []
        for kind, target in calls:
            if kind == "call_method":
                targets.append(f"torch.Tensor.{target}")
            elif kind == "call_function" and callable(target) and _torch.is_pytorchs(target):
                targets.append(_get_qualified_name(target))
            else:
                return None
        code = module.graph.python_code("self")
        source = GraphSource(code.src, code.globals, sorted(targets))
        return source if source.means_the_same() else None

    def means_the_same(self) -> bool:
        """Whether nobody has put a function of their own in the place of one that it calls."""
        return all(_torch.is_pytorchs(_resolve(name)) for name in self.targets)

    @functools.cached_property
    def _function(self) -> Callable[..., Any]:
        exec(self.text, scope := dict(self.scope))
        function: Callable[..., Any] = scope["forward"]
        return function

    def __call__(self, *arguments: Any) -> Any:
        return self._function(None, *arguments)


def _resolve(name: str) -> object:
    first, *rest = name.split(".")
    found: object = importlib.import_module(first if rest else "builtins")
    return functools.reduce(lambda owner, step: getattr(owner, step, None), rest or [first], found)


class Inputs:
    """What capture sees of a graph's inputs."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._nodes = list(module.graph.find_nodes(op="placeholder"))
        self._examples = [node.meta.get("example_value") for node in self._nodes]
        self._sizes = [x for x in self._examples if isinstance(x, torch.SymInt)]
        self._takes_numbers_from_data = any(
            node.meta.get("unbacked_bindings") or node.target == "item"
            for node in module.graph.nodes
        )

    def describe(self) -> str | None:
        """None if capture would depend on more, or tell Dynamo more than conditions on sizes."""
        tensors = [x for x in self._examples if type(x) is FakeTensor and _torch.is_plain(x)]
        if self._takes_numbers_from_data or len(tensors) + len(self._sizes) < len(self._examples):
            return None
        if any(map(_torch.is_from_data, self._sizes)):
            return None
        return repr(list(map(_describe, self._nodes, self._examples)))

    def share_memory(self) -> bool:
        memories = [x.untyped_storage()._cdata for x in self._examples if isinstance(x, Tensor)]
        return len(set(memories)) < len(memories)

    def conditions(self) -> str | None:
        """All that has been assumed of the sizes so far."""
        if not self._sizes:
            return None
        sizes: Any = self._sizes[0].node.shape_env
        code: str | None = sizes.produce_guards_expression(
            placeholders=self._sizes, guards=sizes.get_pruned_guards(self._sizes)
        )
        return code

    def assume(self, conditions: str | None) -> bool:
        """Has Dynamo guard on these too, if they hold."""
        if conditions is None:
            return True
        sizes: Any = self._sizes[0].node.shape_env
        hints = [x.node.hint for x in self._sizes]
        return all(sizes.evaluate_guards_expression(conditions, x) for x in (hints, self._sizes))


def _describe(node: fx.Node, example: Any) -> tuple[object, ...]:
    if isinstance(example, torch.SymInt):
        # Code is tuned for the size that was traced, and suits those near it.
        expression = _torch.expression(example)
        return (
            expression,
            _torch.bounds(expression, example),
            int(example.node.hint or 0).bit_length(),
        )
    layout = tuple(example.shape), example.stride(), example.storage_offset()
    return example.dtype, example.device, layout, example.requires_grad, dynamo.is_static(node)
