"""One way through a model's Python code, as a graph from `torch.export`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, fx
from torch.fx import Node

from vitrify import _torch
from vitrify.frontend.export.obstacles import Obstacle
from vitrify.lowering import control, nodes
from vitrify.runtime import structure

Key: TypeAlias = int | str
"""The position of an input, or the name of a stored tensor."""

_MOST_STEERED_TURNS = 10_000
"""A side that the data would not take may give a loop values on which it never ends."""


class Constant(NamedTuple):
    value: Any


class Question(NamedTuple):
    """A Python `if` on data, and the side that was taken."""

    location: str
    answer: bool


@dataclass(frozen=True)
class Result:
    """How the outputs nest, and their names."""

    node: structure.Node
    names: Sequence[str]

    def leaves(self, value: object) -> list[Any]:
        """Raises `InputError` if a value nests otherwise."""
        return structure.Structure({"output": self.node}, 1, self.node).bind([value], {})


@dataclass(frozen=True)
class Path:
    module: fx.GraphModule
    feeds: Sequence[Key | Constant]
    """What each placeholder takes."""
    outputs: Sequence[int]
    """Positions among the graph's results, like `conditions` and the values of `assigned`."""
    assigned: Mapping[Key, int]
    """New values that are not written in place."""
    result: Result | None
    """None if the trace ended early."""
    questions: Sequence[Question] = ()
    conditions: Sequence[int] = ()
    failure: Obstacle | None = None

    @property
    def stored_names(self) -> list[str]:
        """Those that it uses. The others need not be of a kind that a program can hold."""
        pairs = zip(self.feeds, self.module.graph.find_nodes(op="placeholder"), strict=True)
        keys = [*(feed for feed, node in pairs if node.users), *self.assigned]
        return list(dict.fromkeys(key for key in keys if isinstance(key, str)))

    def run(
        self, interpreter: fx.Interpreter, values: Mapping[Key, Tensor]
    ) -> tuple[list[Tensor], list[Tensor], dict[Key, Tensor]]:
        """The outputs, the conditions and what is assigned. It may also write to `values`."""
        feeds = [x.value if isinstance(x, Constant) else values.get(x) for x in self.feeds]
        results = interpreter.run(*feeds)
        return (
            [as_tensor(results[position]) for position in self.outputs],
            [as_tensor(results[position]) for position in self.conditions],
            {key: results[position] for key, position in self.assigned.items()},
        )


def as_tensor(value: Any) -> Tensor:
    """A program gives a number as a tensor of rank 0."""
    if isinstance(value, Tensor):
        return value
    return torch.scalar_tensor(value, dtype=nodes.number_dtype(value) or torch.float64)


def _is_steerable(node: Node) -> bool:
    """Whether it is a `torch.cond` on data. One on sizes goes the way that they make valid."""
    if not control.is_branch(node) or not isinstance(node.args[0], Node):
        return False
    predicate = nodes.traced(node.args[0])
    return isinstance(predicate, Tensor) or (
        isinstance(predicate, _torch.Symbolic) and _torch.is_from_data(predicate)
    )


def steerable_branches(module: fx.GraphModule, depth: int = 0) -> Iterator[tuple[Node, int]]:
    """Those outside loops, each with how many of them lie around it."""
    for node in module.graph.nodes:
        if steers := _is_steerable(node):
            yield node, depth
        if _torch.is_higher_order(node.target) and not control.is_loop(node):
            for operand in node.all_input_nodes:
                if operand.op == "get_attr" and not nodes.is_tensor(operand):
                    yield from steerable_branches(nodes.attribute(operand), depth + steers)


class Eager(fx.Interpreter):
    """Runs a graph in PyTorch. If steered, a branch at depth `d` takes the side `sides[d]`."""

    def __init__(self, module: fx.GraphModule, sides: Sequence[bool] | None = None) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._sides = sides

    def run_node(self, node: Node) -> Any:
        if not _torch.is_higher_order(node.target):
            return super().run_node(node)
        sides, steers = self._sides, bool(self._sides) and _is_steerable(node)
        inner = sides and (() if control.is_loop(node) else sides[steers:])
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        given: list[Any] = [
            Eager(x, inner).run if isinstance(x, fx.GraphModule) else x for x in args
        ]
        if control.is_branch(node):
            predicate, then, otherwise, operands = given
            return (then if (sides[0] if sides and steers else predicate) else otherwise)(*operands)
        if control.is_loop(node):
            return self._loop(*given)
        operation: Any = node.target
        return operation(*given, **kwargs)

    def _loop(
        self, test: Callable[..., Any], body: Callable[..., Any], carried: Any, fixed: Any
    ) -> Any:
        turns = 0
        while test(*carried, *fixed):
            carried, turns = body(*carried, *fixed), turns + 1
            if self._sides is not None and turns > _MOST_STEERED_TURNS:
                raise RuntimeError("a loop does not end")
        return carried
