"""Moves the writes to a graph's inputs into the segments that compute the new values.

A captured graph ends by copying each new value over its input. A segment that is told of this
updates the input where it lies, so writing one position of a cache costs one position.
"""

from collections.abc import Collection, Iterable, Sequence

import torch
from torch.fx import Node

from vitrify import _torch
from vitrify.lowering import layouts, nodes
from vitrify.lowering.partition import Segment, Step, Update
from vitrify.lowering.roles import Role, Roles


def move_into_segments(
    roles: Roles, steps: Sequence[Step], results: Collection[Node]
) -> list[Step]:
    """The steps that remain. A write stays with PyTorch wherever moving it would not be safe."""
    writes = [s for s in steps if isinstance(s, Node) and s.target is torch.ops.aten.copy_.default]
    if not writes:
        return list(steps)
    uses = _Uses(roles, steps, results)
    moved = {write for write in writes if uses.move(write)}
    return [step for step in steps if isinstance(step, Segment) or step not in moved]


class _Uses:
    """Which steps produce and read each tensor that owns memory."""

    def __init__(self, roles: Roles, steps: Sequence[Step], results: Collection[Node]) -> None:
        self._roles = roles
        self._steps = steps
        self._order = {node: position for position, node in enumerate(roles.of)}
        self._producers: dict[Node, int] = {}
        self._readers: dict[Node, list[tuple[int, Step | None]]] = {}
        self._first_safe = 0
        """A segment with symbolic sizes may refuse a call, which then starts again in PyTorch.
        So no earlier segment may have written anything."""
        for position, step in enumerate(steps):
            if isinstance(step, Segment):
                self._producers.update(dict.fromkeys(step.outputs, position))
                self._add_reader(step.inputs, position, step)
                if nodes.symbols([nodes.traced(node) for node in (*step.inputs, *step.calls)]):
                    self._first_safe = position
            else:
                self._add_reader(step.all_input_nodes, position, step)
        self._add_reader(results, len(steps), None)
        self._aliases: dict[int, list[Node]] = {}
        """What PyTorch's calls give, by its memory, which may be an input's."""
        for node in self._readers:
            if roles.of[node] is Role.TORCH and not _torch.mutates(node.target):
                self._aliases.setdefault(layouts.memory(nodes.traced(node)), []).append(node)

    def _add_reader(self, operands: Iterable[Node], position: int, step: Step | None) -> None:
        for operand in filter(nodes.is_tensor, operands):
            self._readers.setdefault(self._roles.base(operand), []).append((position, step))

    def _last_read(self, node: Node, but_for: Node) -> int:
        return max((at for at, step in self._readers[node] if step is not but_for), default=-1)

    def move(self, write: Node) -> bool:
        target, value = write.args[:2]
        assert isinstance(target, Node) and isinstance(value, Node)
        base = self._roles.base(value)
        position = self._producers.get(base, -1)
        old, new = nodes.traced(target), nodes.traced(value)
        if (
            position < self._first_safe
            or target.op != "placeholder"
            or not layouts.is_writable_as(old, new)
            or self._last_read(target, write) > position
            or any(
                self._last_read(alias, write) >= position
                for alias in self._aliases.get(layouts.memory(old), ())
            )
        ):
            return False

        segment = self._steps[position]
        assert isinstance(segment, Segment)
        is_read = self._last_read(base, write) > position
        stands_in = (
            is_read and layouts.lies_as(old, new) and layouts.is_all_of(new, nodes.traced(base))
        )
        if stands_in or not is_read:
            segment.outputs = [node for node in segment.outputs if node is not base]
        segment.updates.append(Update(write, target, value, base if stands_in else None))

        views, view = [], value
        while view is not base:
            views += [] if nodes.is_item(view) else [view]
            view = nodes.first_operand(view)
        segment.calls = sorted({*segment.calls, *views}, key=self._order.__getitem__)
        if target not in segment.inputs:
            segment.inputs.append(target)
        return True
