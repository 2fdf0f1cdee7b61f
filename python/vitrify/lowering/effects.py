"""What a graph does that must not be done twice, were its call to start again in PyTorch."""

from collections.abc import Iterator

from torch import fx
from torch.fx import Node

from vitrify import _torch
from vitrify.lowering import control, nodes

_PURE_NAMESPACES = ("aten", "prims", "vitrify")


def calls_in(module: fx.GraphModule) -> Iterator[Node]:
    """With those in its branches and loops."""
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            yield from (node for node in part.graph.nodes if node.op == "call_function")


def is_random(call: Node) -> bool:
    return _torch.is_random(call.target, call.args, call.kwargs)


def may_have_effect(call: Node) -> bool:
    """A custom operation may print or count, whatever its schema says."""
    if control.is_control(call):
        regions = (nodes.traced(x) for x in call.all_input_nodes if x.op == "get_attr")
        modules = (region for region in regions if isinstance(region, fx.GraphModule))
        return any(may_have_effect(inner) for module in modules for inner in calls_in(module))
    if not _torch.is_operation(call.target):
        return _torch.is_higher_order(call.target)
    namespace, name, *_ = _torch.operation_name(call.target).split(".")
    is_known = namespace in _PURE_NAMESPACES and name != "_print"
    return not is_known or is_random(call) or _torch.mutates(call.target)
