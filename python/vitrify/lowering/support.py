"""Finds out which calls compile, by asking the lowering."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from vitrify import _core, _torch
from vitrify._core import Unsupported
from vitrify.lowering import control, data_sizes, decompositions, nodes, recurrent
from vitrify.lowering.builder import ASSERTIONS, Builder, check_tensor
from vitrify.options import Options

FASTER_IN_TORCH = "PyTorch's own kernel is faster"

_MAX_DEPTH = 12
"""Decompositions nest a few levels deep. Any more is a cycle."""

_MAX_EXPANSION = 1000
"""PyTorch unrolls loops over sizes in some decompositions, and its own kernel is then better."""


class Support:
    """Tries calls on a scratch graph, each on fresh inputs, so answers hold in any segment.

    Calls that capture found to be alike are tried once.
    """

    def __init__(self, options: Options) -> None:
        self.expansions: dict[Node, fx.Graph] = {}
        """What stands for each call that compiles only when decomposed."""
        self.is_customized = False
        """Whether a decomposition of the user's had a say."""
        self._options = options
        self._answers: dict[object, tuple[str | None, fx.Graph | None]] = {}
        self._scratch = Builder(options, self.expansions, self._admit)
        self._outcomes: dict[Hashable, fx.Graph | str] = {}
        self._is_serial: dict[object, bool] = {}

    def refusal(self, call: Node, depth: int = 0) -> str | None:
        """Why a call must run in PyTorch, or None if it compiles."""
        if (alike := call.meta.get("alike")) is None:
            return self._try(call, depth)
        key = alike, tuple(user.args[1] for user in call.users if nodes.is_item(user))
        if key not in self._answers:
            self._answers[key] = self._try(call, depth), self.expansions.get(call)
        reason, expansion = self._answers[key]
        if expansion is not None:
            self.expansions[call] = expansion
        return reason

    def is_slow_on_gpu(self, call: Node) -> bool:
        """Of a call that compiles: whether PyTorch's kernel would do far better."""
        results = (tensor for tensor, holders in nodes.results(call) if holders)
        if self._options.require_full_compilation or not any(x.is_cuda for x in results):
            return False
        if recurrent.is_recurrent(call.target):
            return True
        key = call if any(map(_is_position, call.all_input_nodes)) else call.meta.get("alike", call)
        if key not in self._is_serial:
            builder = Builder(self._options, self.expansions)
            try:
                _add_with_positions(builder, call)
            except _core.Error:  # One of the positions is left to PyTorch.
                return False
            self._is_serial[key] = _core.has_serial_work(builder.graph)
        return self._is_serial[key]

    def _try(self, call: Node, depth: int) -> str | None:
        operation: Any = call.target
        if self._options.leaves_to_torch(_torch.operation_name(operation)):
            return "it is listed in torch_executed_ops"
        if not (_torch.is_operation(operation) or control.is_control(call)):
            return "it is not an ATen operation"
        if _torch.mutates(operation):
            return "it writes to its operand"
        if not self._options.require_full_compilation and _is_slower_compiled(call, self._options):
            return FASTER_IN_TORCH
        try:
            self._declare_operands(call)
        except _core.Error as error:
            return str(error)

        if control.is_control(call):
            return self._lower(call)
        if (custom := decompositions.registered(operation)) is not None:
            self.is_customized = True
            failure = self._decompose(call, custom, depth)
            return failure and self._lower(call) and failure
        failure = self._lower(call)
        if failure and (builtin := decompositions.builtin(operation)) is not None:
            return self._decompose(call, builtin, depth) and failure
        return failure

    def _admit(self, call: Node) -> None:
        """A branch or a loop compiles whole, or not at all."""
        if reason := self.refusal(call):
            raise Unsupported(f"it holds {_torch.operation_name(call.target)}, and {reason}")

    def _declare_operands(self, call: Node) -> None:
        for tensor, holders in nodes.results(call):
            if holders and not control.is_control(call):
                check_tensor(tensor)
        for operand in call.all_input_nodes:
            if nodes.is_tensor(operand) and operand not in self._scratch.values:
                self._scratch.add_input(operand)

    def _lower(self, call: Node) -> str | None:
        try:
            self._scratch.lower(call)
        except Unsupported as error:
            return str(error)
        except _core.Error as error:
            return f"Vitrify failed to lower it: {error}"
        return None

    def _decompose(
        self, call: Node, decomposition: decompositions.Decomposition, depth: int
    ) -> str | None:
        if depth >= _MAX_DEPTH:
            return "its decomposition never ends"
        key = decomposition, decompositions.signature(call)
        if key not in self._outcomes:
            self._outcomes[key] = self._expand(call, decomposition, depth)
        outcome = self._outcomes[key]
        if isinstance(outcome, str):
            return outcome
        self.expansions[call] = outcome
        return None

    def _expand(
        self, call: Node, decomposition: decompositions.Decomposition, depth: int
    ) -> fx.Graph | str:
        """The expansion if all of it compiles, or else the reason."""
        try:
            graph = decompositions.expand(call, decomposition)
        except Unsupported as error:
            return str(error)
        except Exception as error:
            return f"its decomposition raised {type(error).__name__}: {error}"
        if len(graph.nodes) > _MAX_EXPANSION:
            return f"its decomposition has more than {_MAX_EXPANSION} operations"
        for node in graph.nodes:
            if node.op == "get_attr" and nodes.is_tensor(node):
                return "its decomposition holds a tensor of its own"
            if (name := _torch.operation_name(node.target)) in ASSERTIONS:
                continue
            if nodes.is_call(node) and (reason := self.refusal(node, depth + 1)):
                return f"its decomposition uses {name}, and {reason}"
        return graph


def _is_slower_compiled(call: Node, options: Options) -> bool:
    operation: Any = call.target
    is_slower = decompositions.is_kept_for_speed(operation, options) or data_sizes.applies_to(call)
    return is_slower and decompositions.registered(operation) is None


def _is_position(node: Node) -> bool:
    is_counting = _torch.operation_name(node.target).startswith(("aten.arange.", "aten.add."))
    return is_counting and nodes.traced(node).dtype == torch.int64


def _add_with_positions(builder: Builder, call: Node, depth: int = 3) -> None:
    """From how its indices are made, the core may see that no two updates meet."""
    for operand in filter(nodes.is_tensor, call.all_input_nodes):
        if operand in builder.values:
            continue
        if depth and _is_position(operand):
            _add_with_positions(builder, operand, depth - 1)
        else:
            builder.add_input(operand)
    builder.add_call(call)
