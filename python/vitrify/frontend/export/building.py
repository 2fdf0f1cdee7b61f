"""Lowers the calls of pure paths, and finds the obstacles among them."""

import contextlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from vitrify import _core, _torch
from vitrify._core import DType, Extent, Unsupported, Value
from vitrify.frontend.export import obstacles
from vitrify.frontend.export.dialect import PurePath, has_regions
from vitrify.frontend.export.numbers import DeclaredSizes
from vitrify.frontend.export.obstacles import Obstacle
from vitrify.frontend.export.paths import Key
from vitrify.frontend.export.ranges import Domain
from vitrify.lowering import nodes
from vitrify.lowering.builder import ASSERTIONS, Builder, Number
from vitrify.lowering.support import Support
from vitrify.options import Options

_ONLY_HINTS = ("aten.sym_constrain_range.default", "aten.sym_constrain_range_for_size.default")
"""An assertion beside each of these does the checking."""


class PathBuilder(Builder):
    """Its tensors are row-major, it takes no numbers from Python, and it goes on past obstacles."""

    sizes: DeclaredSizes

    def __init__(
        self,
        options: Options,
        support: Support,
        domain: Domain,
        among: torch.SymInt,
        measures: bool,
    ) -> None:
        """If it `measures`, an integer that is read outside branches and loops may be a size."""
        super().__init__(options, support.expansions)
        self._measures = measures
        self.sizes = DeclaredSizes(self.graph, domain, among)
        self.obstacles: list[Obstacle] = []
        self.assertions: dict[fx.GraphModule, list[Value]] = {}
        self._support = support
        self._steering: Value | None = None
        self._depths: Mapping[Node, int] = {}
        self._with_regions: dict[Hashable, Sequence[Value | None]] = {}

    def add_path(self, path: PurePath, values: Mapping[Key, Value]) -> None:
        self.values.update((x, values[key]) for key, x in path.inputs.items() if key in values)
        self.assertions[path.module] = self._add_all(path.module.graph)
        self.obstacles += filter(None, [path.failure])

    def _add_all(self, graph: fx.Graph) -> list[Value]:
        assertions: list[Value] = []
        lost: set[Node] = set()  # What follows from an obstacle, and so has no value.
        for node in graph.nodes:
            if _torch.operation_name(node.target) in _ONLY_HINTS:
                continue
            reasons = self._refusals(node)
            self.obstacles += reasons
            if reasons or not lost.isdisjoint(node.all_input_nodes):
                lost.add(node)
                self._stand_in_for(node, lost)
                continue
            try:
                assertions += self.add_node(node, is_region=False)
                self._note_if_reading(node)
            except _core.Error as error:
                self.obstacles.append(obstacles.for_refused_call(node, self._reason(node, error)))
                lost.add(node)
        return assertions

    def _note_if_reading(self, node: Node) -> None:
        number = nodes.traced(node)
        if not (self._measures and node in self.values and isinstance(number, torch.SymInt)):
            return
        if (symbol := _torch.expression(number)).is_Symbol and _torch.is_from_data(number):
            self.sizes.readings.setdefault(symbol, self.values[node])
            self._computed_symbols.discard(symbol)

    def _lower_with_sizes(self, call: Node) -> None:
        """An integer from data is a tensor to the operations that take one, and else a size."""
        numbers = [
            x
            for x in call.all_input_nodes
            if x in self.values and isinstance(nodes.traced(x), torch.SymInt)
        ]
        numbers = [
            x for x in numbers if nodes.symbols(nodes.traced(x)) & self.sizes.readings.keys()
        ]
        if numbers and not nodes.symbols(nodes.traced(call)) & self.sizes.readings.keys():
            with contextlib.suppress(_core.Error):
                return super().add_call(call)
        hidden = {number: self.values.pop(number) for number in numbers}
        try:
            super().add_call(call)
        finally:
            self.values |= hidden

    def _reason(self, node: Node, error: Exception) -> str:
        read = [x for x in node.all_input_nodes if x in self.values and not nodes.is_tensor(x)]
        return obstacles.TAKES_A_NUMBER if read and nodes.is_call(node) else str(error)

    def _stand_in_for(self, node: Node, lost: set[Node]) -> None:
        """Lets the lowering go on from a tensor that it could not compute, if its type is known."""
        if nodes.is_tensor(node):
            with contextlib.suppress(Unsupported):
                self.values[node] = self.graph.parameter(self.type_of(nodes.traced(node)))
                lost.remove(node)

    def _refusals(self, node: Node) -> list[Obstacle]:
        """A branch or a loop gives each of those within it."""
        is_bookkeeping = _torch.operation_name(node.target) in (*ASSERTIONS, *_ONLY_HINTS)
        if not nodes.is_call(node) or is_bookkeeping or node.target is _torch.READ_NUMBER:
            return []
        reason = self._support.refusal(node)
        if reason is None:
            return []
        regions = [nodes.traced(x) for x in node.all_input_nodes if x.op == "get_attr"]
        within = [
            replace(obstacle, location=obstacle.location or obstacles.location(node))
            for region in regions
            if isinstance(region, fx.GraphModule)
            for inner in region.graph.nodes
            for obstacle in self._refusals(inner)
        ]
        return within or [obstacles.for_refused_call(node, reason)]

    def add_call(self, node: Node) -> None:
        if not has_regions(node):
            return self._lower_with_sizes(node)
        results = nodes.results(node)
        key = node.target, _frozen(fx.map_arg((node.args, node.kwargs), self._identity))
        if key not in self._with_regions:
            super().add_call(node)
            self._with_regions[key] = [self.values.get(x[0]) if x else None for _, x in results]
        for (_, holders), value in zip(results, self._with_regions[key], strict=True):
            self.values.update(dict.fromkeys(holders, value) if value else {})

    def _identity(self, operand: Node) -> Any:
        traced = nodes.traced(operand)
        if operand in self.values:
            return self.values[operand]
        if not isinstance(traced, fx.GraphModule):
            return repr(traced)
        has_constants = any(isinstance(x, Tensor) for x in _attributes(traced))
        parts = (part for part in traced.modules() if isinstance(part, fx.GraphModule))
        return id(traced) if has_constants else "".join(part.code for part in parts)

    def strides(self, tensor: Tensor) -> "_core.Shape":
        strides, span = [], Extent(1)
        for size in reversed(self.sizes.shape(tensor.shape)):
            strides.append(span)
            span *= Extent(size) if isinstance(size, int) else size
        return strides[::-1]

    def _number(self, number: Number) -> Value:
        return self.sizes.value(number.expr, number.dtype)

    def negated(self, condition: Value) -> Value:
        return self._apply("aten.logical_not.default", [condition], True)

    # Steering

    @property
    def is_steered(self) -> bool:
        return self._steering is not None

    def steer(self, depths: Mapping[Node, int], depth: int) -> None:
        self._steering = self.graph.add_input((DType.int64, [1 + depth]), [1], False)
        self._depths = depths

    def takes_a_path_before(self, number: int) -> Value:
        return self._apply("aten.lt.Scalar", [self._steered(0), number], True)

    def condition(self, branch: Node) -> Value:
        if self.is_steered and branch in self._depths:
            return self.truth(self._steered(1 + self._depths[branch]), 0)
        return super().condition(branch)

    def _steered(self, position: int) -> Value:
        return self._apply("aten.select.int", [self._steering, 0, position], 0)


def _attributes(module: fx.GraphModule) -> list[Any]:
    parts = (part for part in module.modules() if isinstance(part, fx.GraphModule))
    return [
        nodes.attribute(node) for part in parts for node in part.graph.find_nodes(op="get_attr")
    ]


def _frozen(value: Any) -> Hashable:
    if isinstance(value, dict):
        return _frozen(list(value.items()))
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    return value if isinstance(value, Value) else repr(value)
