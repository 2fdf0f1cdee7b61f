"""Lowers `torch.cond` and `torch.while_loop` to the core's branches and loops."""

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from vitrify import _torch
from vitrify._core import DType, Unsupported, Value
from vitrify.lowering import devices, nodes

if TYPE_CHECKING:
    from vitrify.lowering.builder import Builder

_BRANCH, _LOOP = "higher_order.cond", "higher_order.while_loop"


def is_branch(node: Node) -> bool:
    return _torch.operation_name(node.target) == _BRANCH


def is_loop(node: Node) -> bool:
    return _torch.operation_name(node.target) == _LOOP


def is_control(node: Node) -> bool:
    return is_branch(node) or is_loop(node)


def lower(builder: "Builder", call: Node) -> Sequence[Value | None]:
    """A value for each result. A number is a tensor of rank 0."""
    known = nodes.symbols([nodes.traced(operand) for operand in call.all_input_nodes])
    if not nodes.symbols([x for x, _ in nodes.results(call) if isinstance(x, Tensor)]) <= known:
        raise Unsupported("the sizes of its results depend on data")
    if call.kwargs:
        raise Unsupported(f"its argument {next(iter(call.kwargs))} is not supported")
    arguments: Any = call.args
    return _branch(builder, call, *arguments[1:]) if is_branch(call) else _loop(builder, *arguments)


def _region(attribute: Node) -> fx.Graph:
    graph: fx.Graph = nodes.attribute(attribute).graph
    return graph


def _branch(
    builder: "Builder", call: Node, then: Node, otherwise: Node, operands: Sequence[object]
) -> list[Value | None]:
    given = [builder.value_if_computed(operand) for operand in operands]
    sides = []
    for side in (then, otherwise):
        results, assertions = builder.inline(_region(side), given)
        sides.append(
            [builder.checked(value, traced, assertions) for value, traced in results if value]
        )
    condition = builder.condition(call)
    items = iter(builder.graph.branch(condition, [value for value in given if value], *sides))
    return [value and next(items) for value, _ in results]


def _loop(
    builder: "Builder", test: Node, body: Node, carried: Sequence[object], fixed: Sequence[object]
) -> list[Value]:
    given = [builder.value_if_computed(operand) for operand in fixed]

    def goes_on(state: list[Value], earlier: list[Value]) -> Value:
        ((verdict, traced),), assertions = builder.inline(_region(test), [*state, *given])
        assert verdict is not None
        # The condition bears the assertions, which leaves the state free to change in place.
        return builder.checked(builder.truth(verdict, traced), True, [*earlier, *assertions])

    graph = builder.graph
    first = [builder.value(operand) for operand in carried]
    state = [graph.parameter(builder.type_of(nodes.traced_operand(operand))) for operand in carried]
    results, assertions = builder.inline(_region(body), [*state, *given])
    following = [value for value, _ in results if value]
    return graph.loop(
        [graph.parameter((DType.bool, [])), *state],
        [goes_on(first, []), *first],
        [value for value in given if value],
        [goes_on(following, assertions), *following],
    )[1:]


def return_numbers_as_tensors(call: Node) -> None:
    """Only tensors leave a segment, so each number that a call gives is read back from one."""
    results, device = list(nodes.traced(call)), devices.of(call)
    for item in list(filter(nodes.is_item, call.users)):
        if (dtype := nodes.number_dtype(nodes.traced(item))) is None:
            continue
        position: Any = item.args[1]
        results[position] = torch.empty((), dtype=dtype, device=device)
        with call.graph.inserting_before(item):
            tensor = call.graph.call_function(operator.getitem, item.args)
        tensor.meta["val"] = results[position]
        item.target, item.args = _torch.READ_NUMBER, (tensor,)
    call.meta["val"] = tuple(results)
