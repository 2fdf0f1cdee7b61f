"""Orders a graph into compiled segments and the calls that PyTorch runs between them.

Stages alternate: PyTorch runs the even ones, in the graph's order, and each odd one is a segment
for each device. Every node goes in the first stage that its operands allow, which gives
the fewest segments.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import sympy
import torch
from torch.fx import Node

from vitrify import _torch
from vitrify.lowering import control, devices, nodes
from vitrify.lowering.roles import Role, Roles


@dataclass(frozen=True)
class Update:
    """The call `write`, which copies `value` over the input `target`, done by a segment."""

    write: Node
    target: Node
    value: Node
    base: Node | None
    """The base of `value`, if later steps read it and will find it in the input's memory."""


@dataclass
class Segment:
    """Tensors cross between segments only as bases, never as views."""

    inputs: list[Node]
    calls: list[Node]
    outputs: list[Node]
    device: torch.device = devices.CPU
    updates: list[Update] = field(default_factory=list)


Step = Segment | Node


def partition(
    roles: Roles, results: Collection[Node], weights: Collection[Node], min_block_size: int
) -> list[Step]:
    """The steps that compute `results`. Segments that are too small are left to PyTorch."""
    while True:
        steps = _Schedule(roles, weights).steps(results)
        blocks = [
            [call for call in step.calls if roles.of[call] is Role.COMPILED]
            for step in steps
            if isinstance(step, Segment)
        ]
        small = [
            call
            for block in blocks
            if len(block) < min_block_size and not any(map(control.is_control, block))
            for call in block
        ]
        if not small or not roles.reasons:
            return steps
        for call in small:
            roles.leave_to_torch(call, "its block is smaller than min_block_size")


class _Schedule:
    def __init__(self, roles: Roles, weights: Collection[Node]) -> None:
        self._roles = roles
        self._order = {node: position for position, node in enumerate(roles.of)}
        self._stages: dict[Node, int] = {}
        self._floating = set(weights)
        """Nodes that depend on weights and sizes alone. Each segment that needs one computes it,
        so that the core sees the weights themselves and can prepare them."""
        self._devices = {
            node: devices.of(nodes.producer(node)) or devices.CPU
            for node, role in roles.of.items()
            if role in (Role.COMPILED, Role.VIEW)
        }
        self._portable: set[Node] = set()
        """The floating nodes that involve only scalars on the CPU, which any device can compute."""
        self._symbol_stages: dict[sympy.Symbol, int] = {}
        self._assign_stages()

    def _assign_stages(self) -> None:
        last_torch_stage = last_stage = 0
        for node, role in self._roles.of.items():
            if role is Role.INPUT:
                self._stages[node] = 0
                self._bind_symbols(node, -1)
                continue
            operands = list(self._operands(node))
            sized = self._stage_of_sizes(node)
            stage = max([0, sized, *(self._stages[operand] for operand in operands)])
            if role is Role.TORCH:
                # A write to an input waits for everything that reads the old value.
                stage = last_stage if _torch.mutates(node.target) else stage
                stage = stage if nodes.is_item(node) else max(stage + stage % 2, last_torch_stage)
                last_torch_stage = max(stage, last_torch_stage)
                self._bind_symbols(node, stage)
            elif role is not Role.SIZE:
                foreign = [operand for operand in operands if self._is_foreign(operand, node)]
                if sized < 0 and self._floating.issuperset(operands) and not foreign:
                    self._floating.add(node)
                    self._note_if_portable(node, operands)
                # Another device's segment of the same stage may run later.
                stage = max([stage, *(self._stages[operand] + 1 for operand in foreign)])
                if role is Role.COMPILED:
                    stage |= 1
            self._stages[node] = stage
            last_stage = max(last_stage, stage)

    def _is_foreign(self, operand: Node, reader: Node) -> bool:
        """Whether another device than its reader's must compute it."""
        device = self._devices.get(operand)
        return (
            device is not None and device != self._devices[reader] and operand not in self._portable
        )

    def _note_if_portable(self, node: Node, operands: list[Node]) -> None:
        are_scalars = all(devices.is_host_scalar(nodes.traced(each)) for each in (node, *operands))
        if are_scalars and self._portable.issuperset(self._devices.keys() & operands):
            self._portable.add(node)

    def _operands(self, node: Node) -> Iterator[Node]:
        """The nodes whose values must exist first. Sizes come from the symbols instead."""
        role = self._roles.of[node]
        for operand in node.all_input_nodes if role is not Role.SIZE else ():
            is_number = isinstance(nodes.traced(operand), int | float | _torch.Symbolic)
            if operand.op == "get_attr" and not nodes.is_tensor(operand):
                continue
            if not is_number or role is self._roles.of[operand] is Role.TORCH:
                yield operand

    def _bind_symbols(self, node: Node, stage: int) -> None:
        for symbol in nodes.symbols(nodes.traced(node)):
            self._symbol_stages.setdefault(symbol, stage)

    def _stage_of_sizes(self, node: Node) -> int:
        """The last stage that gives the node a size that depends on data, or -1."""
        if max(self._symbol_stages.values(), default=-1) < 0:
            return -1
        symbols = nodes.symbols([nodes.traced(part) for part in (node, *node.all_input_nodes)])
        return max((self._symbol_stages.get(symbol, -1) for symbol in symbols), default=-1)

    def steps(self, results: Collection[Node]) -> list[Step]:
        roles = self._roles
        torch_calls = [
            node
            for node, role in roles.of.items()
            if role is Role.TORCH and not nodes.is_item(node)
        ]
        busy = {
            (self._stages[node], self._devices[node])
            for node, role in roles.of.items()
            if role is Role.COMPILED and node not in self._floating
        }
        outputs: dict[tuple[int, torch.device], dict[Node, None]] = defaultdict(dict)
        exported: set[Node] = set()

        def export(node: Node, needed_in: float) -> None:
            base = roles.base(node)
            if roles.of[base] is Role.COMPILED and base not in exported:
                stage, device = self._stages[base], self._devices[base]
                if base in self._floating:
                    stage = max(
                        (at for at, on in busy if at < needed_in and on == device), default=stage
                    )
                outputs[stage, device][base] = None
                exported.add(base)

        for call in torch_calls:
            for operand in self._operands(call):
                export(operand, self._stages[call])
        for result in results:
            export(result, float("inf"))

        # Later segments come first, since their inputs are the outputs of earlier ones.
        staged: list[tuple[int, Step]] = [(self._stages[call], call) for call in torch_calls]
        while outputs:
            stage, device = max(outputs, key=lambda place: (place[0], str(place[1])))
            segment = self._segment(stage, list(outputs.pop((stage, device))))
            for source in segment.inputs:
                export(source, stage)
            staged.append((stage, segment))
        return [step for _, step in sorted(staged, key=lambda pair: pair[0])]

    def _segment(self, stage: int, outputs: list[Node]) -> Segment:
        inputs, calls = [], []
        pending, seen = list(outputs), set(outputs)
        while pending:
            node = pending.pop()
            role = self._roles.of[node]
            is_here = self._stages[node] == stage or node in self._floating
            is_ours = role is Role.VIEW or (role is Role.COMPILED and is_here)
            if not is_ours or self._is_foreign(node, outputs[0]):
                inputs.append(node)
                continue
            if not nodes.is_item(node):
                calls.append(node)
            operands = [operand for operand in self._operands(node) if operand not in seen]
            seen.update(operands)
            pending += operands
        inputs, calls, outputs = (
            sorted(part, key=self._order.__getitem__) for part in (inputs, calls, outputs)
        )
        return Segment(inputs, calls, outputs, self._devices[outputs[0]])
