"""Notes all that Dynamo does while it traces one call of a block."""

import contextlib
import dis
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import variables
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.symbolic_convert import InliningInstructionTranslator, InstructionTranslator
from torch._dynamo.variables.base import MutationType, SourceType
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.lazy import LazyConstantVariable
from torch._guards import Guard, GuardsSet, Source, TracingContext
from torch.fx import Node

from vitrify import _torch
from vitrify._torch import replaced

SEQUENCES = (variables.TupleVariable, variables.ListVariable)


class Unrepeatable(Exception):
    """The call does something that a copy of its nodes would not."""


@dataclass
class Index:
    """An integer of a block's that differs from the last block's, such as its place in a cache."""

    value: int
    sequences: list[Source] = field(default_factory=list)
    """Those that it has picked an item of."""
    is_read: bool = False
    """Whether it has had any other use."""


@dataclass
class Recording:
    block: Source
    start: int
    """On the clock of the `Observer`."""
    previous_value: Callable[[Source], object] | None
    """What stands for one of its values in the last block of the same class."""
    indices: dict[Source, Index] = field(default_factory=dict)
    touched: set[int] = field(default_factory=set)
    """The variables whose attributes it has read."""
    guarded: set[str] = field(default_factory=set)
    """The sources that it has guarded on, other than to track them."""
    end: int = 0
    nodes: list[Node] = field(default_factory=list)
    inputs: list[Node] = field(default_factory=list)
    """Those that it added to the graph."""
    arguments: dict[Node, int] = field(default_factory=dict)
    result: Any = None
    stores: list[tuple[Any, str, Any, Any]] = field(default_factory=list)
    """Each object from outside whose attribute it set, with the name, the value and the way."""


def layout_of(tensor: Tensor) -> Hashable:
    sizes = *tensor.shape, *tensor.stride(), tensor.storage_offset()
    numbers = (n if type(n) is int else _torch.expression(n) for n in sizes)
    return type(tensor), tensor.dtype, tensor.device, tensor.requires_grad, *numbers


def example_of(node: Node) -> Any:
    return node.meta.get("example_value")


def describe_arguments(
    args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Hashable, dict[Node, int]]:
    """Equal for arguments that trace alike. Also numbers the tensors among them."""
    tensors: dict[Node, int] = {}

    def describe(variable: Any) -> Hashable:
        variable = variable.unwrap()
        if type(variable) is variables.TensorVariable:
            node = variable.as_proxy().node
            return (
                tensors.setdefault(node, len(tensors)),
                variable.class_type,
                layout_of(example_of(node)),
            )
        if type(variable) in SEQUENCES:
            return type(variable), *map(describe, variable.items)
        if issubclass(type(variable), variables.ConstantVariable):
            return repr(variable.value)
        return _Identity(variable)

    return (*map(describe, args), *((name, describe(x)) for name, x in kwargs.items())), tensors


class _Identity:
    def __init__(self, value: object) -> None:
        self._value = value

    def __hash__(self) -> int:
        return id(self._value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other._value is self._value


class Observer:
    """Follows the side effects of one frame's trace, and the recordings that are under way."""

    def __init__(self) -> None:
        self.mutations: list[tuple[Any, int | None]] = []
        """Each variable that has been changed, and when the trace created it, if it did."""
        self._births: dict[int, tuple[int, object]] = {}
        self._recordings: list[Recording] = []
        self._tracked: list[tuple[Any, type]] = []
        self._is_tracking = False

    def now(self) -> int:
        """A time, which is also a position in `mutations`."""
        self.mutations.append((None, None))
        return len(self.mutations)

    def changes_since(self, start: int) -> list[Any]:
        """To variables that existed then."""
        return [
            x
            for x, birth in self.mutations[start:]
            if x is not None and (birth is None or birth < start)
        ]

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        """Around a trace, under Dynamo's lock."""
        check, initialize = SideEffects.check_allowed_side_effect, MutationType.__init__
        wrap, create_lazy = VariableBuilder._wrap, LazyConstantVariable.create
        add_guard = GuardsSet.add
        table = InliningInstructionTranslator.dispatch_table
        opcode = dis.opmap.get("BINARY_SUBSCR", 0)
        subscript: Any = table[opcode]

        def note_mutation(effects: SideEffects, variable: Any) -> Any:
            birth = self._births.get(id(variable.mutation_type))
            self.mutations.append((variable.unwrap(), birth and birth[0]))
            return check(effects, variable)

        def note_birth(kind: MutationType, source_type: SourceType) -> None:
            initialize(kind, source_type)
            if source_type is SourceType.New:
                self._births[id(kind)] = len(self.mutations), kind

        def note_literal(builder: VariableBuilder, value: Any) -> Any:
            if (index := self._index(builder.source, value)) is None:
                return wrap(builder, value)
            with replaced(self, "_is_tracking", True):
                variable = wrap(builder, value).realize()
            if not issubclass(type(variable), variables.ConstantVariable):
                index.is_read = True
            elif "tracked_index" not in vars(type(variable)):
                self._tracked.append((variable, type(variable)))
                variable.__class__ = _tracking(type(variable), index)
            return variable

        def note_lazy(value: Any, source: Source, **options: Any) -> Any:
            """A lazy constant can be looked at without being read."""
            if self._is_tracking or self._index(source, value) is None:
                return create_lazy(value, source, **options)
            return VariableBuilder(InstructionTranslator.current_tx(), source)(value)

        def note_guard(guards: GuardsSet, guard: Guard, **options: Any) -> None:
            """However else Dynamo comes by an index, it then guards on it."""
            for recording in () if self._is_tracking else self._recordings:
                recording.guarded.add(guard.name)
            add_guard(guards, guard, **options)

        def note_subscript(tx: Any, instruction: Any) -> None:
            _pick(tx)
            subscript(tx, instruction)

        with (
            replaced(SideEffects, "check_allowed_side_effect", note_mutation),
            replaced(MutationType, "__init__", note_birth),
            replaced(VariableBuilder, "_wrap", note_literal),
            replaced(LazyConstantVariable, "create", staticmethod(note_lazy)),
            replaced(GuardsSet, "add", note_guard),
            replaced(
                InliningInstructionTranslator,
                "dispatch_table",
                [note_subscript if opcode and i == opcode else x for i, x in enumerate(table)],
            ),
        ):
            yield

    def _index(self, source: Source, value: object) -> Index | None:
        if type(value) is not int or not self._recordings:
            return None
        recording = self._recordings[-1]
        if source not in recording.indices:
            if not (recording.previous_value and recording.block.name in source.name):
                return None
            if type(previous := recording.previous_value(source)) is not int or previous == value:
                return None
            is_known = any(
                x.name == source.name for x in TracingContext.get().guards_context.dynamo_guards
            )
            recording.indices[source] = Index(value, is_read=is_known)
        return recording.indices[source]

    def record(self, tx: Any, recording: Recording, call: Callable[[], Any]) -> Any:
        """Makes the call. Leaves the recording without an end if a copy would not do the same."""
        output = tx.output
        graph, effects = output.graph, output.side_effects
        if not isinstance(effects.store_attr_mutations, _Reads):
            effects.store_attr_mutations = _Reads(effects.store_attr_mutations, self._recordings)
        reads, state, last = (
            effects.store_attr_mutations,
            _state_of(tx),
            next(iter(reversed(graph.nodes)), None),
        )
        tracked = len(self._tracked)
        known = set(graph.find_nodes(op="placeholder", sort=False))
        self._recordings.append(recording)
        try:
            result = call()
            with contextlib.suppress(Unrepeatable):
                if output.side_effects.store_attr_mutations is not reads or _state_of(tx) != state:
                    raise Unrepeatable
                recording.inputs = [
                    x for x in graph.find_nodes(op="placeholder", sort=False) if x not in known
                ]
                self._finish(output, recording, last, result)
        finally:
            self._recordings.pop()
            for variable, kind in self._tracked[tracked:]:
                variable.__class__ = kind
            del self._tracked[tracked:]
        return result

    def _finish(self, output: Any, recording: Recording, last: Node | None, result: Any) -> None:
        for node in reversed(output.graph.nodes):
            if node is last:
                break
            if node.op != "placeholder":
                recording.nodes.insert(0, node)
        effects = output.side_effects
        for variable in {id(x): x for x in self.changes_since(recording.start)}.values():
            if type(variable) is not variables.UserDefinedObjectVariable or variable.source is None:
                raise Unrepeatable
            for name, value in effects.store_attr_mutations[variable].items():
                way = effects.attr_mutation_kinds[variable][name]
                recording.stores.append((variable, name, _plain(value), way))
        recording.result = _plain(result)
        for source, index in recording.indices.items():
            index.is_read |= any(source.name in name for name in recording.guarded)
        recording.end = self.now()


def _plain(variable: Any) -> Any:
    """A tensor as its node, a tuple as a tuple, and a constant in a list of one."""
    variable = variable.realize()
    if type(variable) is variables.TensorVariable and variable.class_type is Tensor:
        return variable.as_proxy().node
    if type(variable) is variables.TupleVariable:
        return tuple(map(_plain, variable.items))
    if issubclass(type(variable), variables.ConstantVariable):
        return [variable.value]
    raise Unrepeatable


def _state_of(tx: Any) -> Hashable:
    """What a call may leave behind, besides nodes and changes to variables."""
    output, effects = tx.output, tx.output.side_effects
    kept = output.random_calls, output.pregraph_bytecode, output.backward_state, output.nn_modules
    more = (
        effects.tensor_hooks,
        effects.save_for_backward,
        output.root_tx.debug_locals,
        output.tracers,
    )
    return modes_of(tx), *map(len, (*kept, *more))


def modes_of(tx: Any) -> Hashable:
    casts = (torch.is_autocast_enabled(x) and torch.get_autocast_dtype(x) for x in ("cpu", "cuda"))
    return torch.is_grad_enabled(), *casts, *map(_Identity, tx.block_stack)


class _Reads(dict[Any, Any]):
    """Dynamo asks this table of pending stores before it reads any attribute."""

    def __init__(self, stores: dict[Any, Any], recordings: Sequence[Recording]) -> None:
        super().__init__(stores)
        self._recordings = recordings

    def _note(self, variable: Any) -> None:
        for recording in self._recordings:
            recording.touched.add(id(variable))

    def __contains__(self, variable: object) -> bool:
        self._note(variable)
        return super().__contains__(variable)

    def __getitem__(self, variable: Any) -> Any:
        self._note(variable)
        return super().__getitem__(variable)

    def get(self, variable: Any, default: Any = None) -> Any:
        self._note(variable)
        return super().get(variable, default)


def _tracking(kind: type, index: Index) -> type:
    """A constant that notes the first read of its value, and is an ordinary one from then on."""

    def read(variable: Any) -> int:
        index.is_read, variable.__class__ = True, kind
        return index.value

    def copy(variable: Any, value: int) -> None:
        read(variable)
        variable.value = value

    return type(kind.__name__, (kind,), {"value": property(read, copy), "tracked_index": index})


def _pick(tx: Any) -> None:
    """Before a subscript: takes the tracked index out, if it picks from a list that was given."""
    if (index := vars(type(tx.stack[-1].unwrap())).get("tracked_index")) is None:
        return
    sequence = tx.stack[-2].realize()
    is_given = type(sequence) in SEQUENCES and sequence.source is not None
    if is_given and not tx.output.side_effects.is_modified(sequence):
        index.sequences.append(sequence.source)
        tx.stack[-1] = variables.ConstantVariable.create(index.value)
