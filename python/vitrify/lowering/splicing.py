"""Puts what a function computes in the place of one call of a traced graph.

Unlike a decomposition's, its nodes are the graph's own, so they may lie in different segments.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from vitrify._torch import aot
from vitrify.lowering import nodes

_ORIGIN = ("stack_trace", "nn_module_stack", "source_fn_stack")
"""What reports and the names of layers take from a node."""


class Declined(Exception):
    """Raised by a function that `insert` traces. The graph then stays as it is."""


def insert(
    call: Node, function: Callable[..., Sequence[Any]], extra: Sequence[Node] = ()
) -> list[Any]:
    """Adds `function(values of extra, *args, **kwargs)` ahead of `call`. Gives the results."""
    operands = list(dict.fromkeys([*extra, *call.all_input_nodes]))

    def run(*values: Any) -> list[Any]:
        given = dict(zip(operands, values, strict=True))
        args: Any
        args, kwargs = fx.map_arg((call.args, call.kwargs), given.__getitem__)
        return list(function([given[node] for node in extra], *args, **kwargs))

    examples = [x.detach() if isinstance(x, Tensor) else x for x in map(nodes.traced, operands)]
    traced = aot.trace(run, examples, nodes.traced(call)).graph
    traced.eliminate_dead_code()
    graph = call.graph
    copies: dict[Node, Any] = dict(zip(traced.find_nodes(op="placeholder"), operands, strict=True))
    with graph.inserting_before(call):
        for node in traced.nodes:
            if node.op == "get_attr":
                name = f"{call.name}_{node.name}_{len(graph.nodes)}"
                setattr(graph.owning_module, name, nodes.attribute(node))
                copies[node] = graph.get_attr(name)
            elif node.op == "call_function":
                copies[node] = graph.node_copy(node, copies.__getitem__)
                _inherit_origin(copies[node], call)
    results: Any = fx.map_arg(traced.output_node().args[0], copies.__getitem__)
    return list(results)


def add(call: Node, target: Any, args: tuple[Any, ...], value: Any, **kwargs: Any) -> Node:
    """A node ahead of `call`, with `value` as what was traced."""
    with call.graph.inserting_before(call):
        node = call.graph.call_function(target, args, kwargs)
    node.meta["val"] = value
    _inherit_origin(node, call)
    return node


def laid_out_as(call: Node, result: Node, value: Tensor) -> Node:
    """A copy with the strides of `value`, on which the views that were traced of that rely."""
    return add(call, torch.ops.aten.clone.default, (result,), value)


def replace(call: Node, results: Sequence[Node]) -> None:
    """Has the readers of each of a call's results read another node, and removes the call."""
    for (_, holders), result in zip(nodes.results(call), results, strict=True):
        for holder in holders:
            holder.replace_all_uses_with(result)
    for item in list(call.users):
        call.graph.erase_node(item)
    call.graph.erase_node(call)


def replace_with_copies(call: Node, results: Sequence[Node]) -> None:
    values = [value for value, _ in nodes.results(call)]
    replace(call, [laid_out_as(call, *pair) for pair in zip(results, values, strict=True)])


def _inherit_origin(node: Node, call: Node) -> None:
    node.meta |= {key: call.meta[key] for key in _ORIGIN if key in call.meta}
