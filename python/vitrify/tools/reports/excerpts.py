"""Cuts a run of operations out of a captured graph, to try it both in eager and compiled."""

import copy
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from vitrify import _torch
from vitrify._torch import aot
from vitrify.execution import weights
from vitrify.execution.reporting import Reporter
from vitrify.frontend.dynamo import watching
from vitrify.frontend.dynamo.pipeline import compile_capture
from vitrify.lowering import nodes
from vitrify.options import Options

_VIEWS = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)


class _Eager(fx.Interpreter):
    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Real strides may differ from the traced ones, which allowed a view."""
        target = torch.ops.aten.reshape.default if target in _VIEWS else target
        return super().call_function(target, args, kwargs)


@dataclass(frozen=True)
class Excerpt:
    """A graph with real inputs. Its results are its outputs, and then the inputs that it writes."""

    capture: aot.Capture
    inputs: Sequence[Any]
    random_state: Tensor

    @property
    def graph(self) -> fx.Graph:
        return self.capture.module.graph

    @property
    def calls(self) -> list[Node]:
        return list(filter(nodes.is_call, self.graph.nodes))

    @property
    def written(self) -> list[int]:
        targets = {nodes.first_operand(x) for x in self.calls if _torch.mutates(x.target)}
        return [i for i, x in enumerate(self.graph.find_nodes(op="placeholder")) if x in targets]

    def run(self, function: watching.Function) -> list[Any]:
        """Leaves the inputs and the random state as they were."""
        inputs, written = list(self.inputs), self.written
        for position in written:
            inputs[position] = copy.deepcopy(inputs[position].detach())
        with torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False):
            torch.set_rng_state(self.random_state)
            return [*function(*inputs), *(inputs[position] for position in written)]

    def run_eagerly(self) -> list[Any]:
        return self.run(_Eager(self.capture.module).run)

    def run_compiled(self, options: Options) -> list[Any]:
        reporter = Reporter("an excerpt", dataclasses.replace(options, debug=False))
        return self.run(compile_capture(self.capture, reporter, repeatable=False, resumes=False))

    def cut(self, calls: Collection[Node]) -> "Excerpt":
        """Takes what the calls read from eager, and gives what the rest reads from them."""
        inside = _with_items(calls)
        placeholders = self.graph.find_nodes(op="placeholder")
        given = dict(zip(placeholders, self.inputs, strict=True))
        read = _operands(inside)
        sources = [
            x for x in self.graph.nodes if x in read or (x in given and not nodes.is_tensor(x))
        ]
        if computed := [node for node in sources if node not in given]:
            earlier = self._build(placeholders, ancestors(computed), computed, given)
            given |= dict(zip(computed, earlier.run_eagerly(), strict=False))
        results = [
            node
            for node in self.graph.nodes
            if node in inside and nodes.is_tensor(node) and not inside.issuperset(node.users)
        ]
        return self._build(sources, inside, results, given)

    def _build(
        self,
        sources: Sequence[Node],
        inside: Collection[Node],
        results: Sequence[Node],
        given: Mapping[Node, Any],
    ) -> "Excerpt":
        graph = fx.Graph()
        copies: dict[Node, Node] = {}
        for source in sources:
            copies[source] = graph.placeholder(source.name)
            copies[source].meta["val"] = nodes.traced(source)

        def copied(node: Node) -> Node:
            """Sizes and constants are taken along."""
            if node not in copies:
                copies[node] = graph.node_copy(node, copied)
            return copies[node]

        for node in filter(inside.__contains__, self.graph.nodes):
            copied(node)
        graph.output([copies[node] for node in results])
        frozen = weights.find(self.capture)
        static = frozenset(i for i, source in enumerate(sources) if source in frozen)
        module = fx.GraphModule(self.capture.module, graph)
        capture = aot.Capture(module, static, self.capture.has_side_effects, [])
        return Excerpt(capture, [given[source] for source in sources], self.random_state)


def ancestors(roots: Collection[Node]) -> set[Node]:
    """These nodes, and all that they are computed from."""
    found, pending = set(roots), list(roots)
    while pending:
        news = set(pending.pop().all_input_nodes) - found
        found |= news
        pending += news
    return found


def _with_items(calls: Collection[Node]) -> set[Node]:
    found, pending = set(calls), list(calls)
    while pending:
        items = list(filter(nodes.is_item, pending.pop().users))
        found.update(items)
        pending += items
    return found


def _operands(inside: Collection[Node]) -> set[Node]:
    """The values from outside that these nodes read, directly or to compute a size."""
    found: set[Node] = set()
    pending = [operand for node in inside for operand in node.all_input_nodes]
    while pending:
        node = pending.pop()
        if node in inside or node.op == "get_attr":
            continue
        if nodes.is_size(node):
            pending += node.all_input_nodes
        else:
            found.add(node)
    return found
