"""Decides whether a block may have a copy of another's trace, and makes that.

Two blocks are traced first. If they come out alike, the second is the pattern. That also shows that
what the pattern takes for its own is not a shared value which happens to be the same.
"""

import contextlib
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo import variables
from torch._dynamo.guards import install_guard
from torch._dynamo.source import GetItemSource
from torch._dynamo.variables.builder import VariableBuilder, wrap_fx_proxy
from torch._guards import Guard, Source
from torch.fx import Node

from vitrify import _torch
from vitrify._torch import dynamo, replaced
from vitrify._torch.blocks.rebasing import Rebasing, bare
from vitrify._torch.blocks.recording import (
    Observer,
    Recording,
    Unrepeatable,
    describe_arguments,
    example_of,
    layout_of,
    modes_of,
)
from vitrify._torch.guards.binding import FAILURES
from vitrify._torch.guards.translate import Reader, Untranslatable

_IN_A_LIST = re.compile(r"\[(\d+|'[a-z_]*\d+')\]$")
_REFUSALS = (Unrepeatable, Untranslatable, *FAILURES)


@contextlib.contextmanager
def reusing_blocks(frame_model: object) -> Iterator[list[int]]:
    """Around a trace, under Dynamo's lock. The list gets the count of each copy's nodes."""
    usual = variables.UnspecializedNNModuleVariable.call_function
    observer, copies, traces = Observer(), list[int](), list[_Trace]()

    def call_block(block: Any, tx: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        output = tx.output
        is_block = block.source and _IN_A_LIST.search(block.source.name) and block.value._modules
        if not is_block or output.compiler_fn is not frame_model or len(output.tracers) > 1:
            return usual(block, tx, args, kwargs)
        if not traces or traces[0].output is not output:  # Dynamo has started again.
            traces[:] = [_Trace(output, observer, copies)]
        return traces[0].call(block, tx, args, kwargs, lambda: usual(block, tx, args, kwargs))

    with (
        observer.observing(),
        replaced(variables.UnspecializedNNModuleVariable, "call_function", call_block),
    ):
        yield copies


@dataclass
class _Pattern:
    recording: Recording
    guards: list[Guard]
    """On its own values, but for its tensors."""
    tensors: list[Source]
    ordered: list[Source]
    """Its dictionaries whose order counts."""
    seen: list[Any]
    """What those guards require."""
    own: set[int] = field(default_factory=set)
    """The variables that it and its copies have stored to."""


@dataclass
class _Family:
    """The blocks of one class that one function calls."""

    caller: object
    last: tuple[Hashable, Recording] | None = None
    patterns: dict[Hashable, _Pattern] = field(default_factory=dict)


class _Trace:
    def __init__(self, output: Any, observer: Observer, copies: list[int]) -> None:
        self.output = output
        self._observer, self._copies = observer, copies
        self._reader = Reader(output)
        self._families: dict[object, _Family] = {}

    def call(
        self,
        block: Any,
        tx: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        trace: Callable[[], Any],
    ) -> Any:
        family = self._families.setdefault((id(tx), type(block.value), modes_of(tx)), _Family(tx))
        source = bare(block.source)
        key, arguments = describe_arguments(args, kwargs)
        if (pattern := family.patterns.get(key)) is not None:
            try:
                given = self._admit(pattern, source, tx)
            except _REFUSALS:
                pass
            else:
                given |= dict(zip(pattern.recording.arguments, arguments, strict=True))
                return self._copy(pattern, given, tx)

        earlier, family.last = family.last, None
        recording = Recording(
            source, self._observer.now(), earlier and self._values_of(source, earlier[1].block)
        )
        versions = {node: _version(node) for node in arguments}
        result = self._observer.record(tx, recording, trace)
        if recording.end and all(_version(node) == known for node, known in versions.items()):
            # Arguments that Dynamo had not looked at yet are known by now.
            key, recording.arguments = describe_arguments(args, kwargs)
            family.last = key, recording
            if earlier and earlier[0] == key:
                with contextlib.suppress(*_REFUSALS):
                    family.patterns[key] = self._pattern(earlier[1], recording)
        return result

    def _values_of(self, block: Source, other: Source) -> Callable[[Source], object]:
        rebasing = Rebasing({block.name: other})

        def value(source: Source) -> object:
            with contextlib.suppress(*_REFUSALS):
                return self._reader.value(rebasing.source(source))
            return None

        return value

    def _rebasing(self, recording: Recording, block: Source) -> Rebasing:
        """An item that an index of the block's has picked is the block's own too."""
        plain = Rebasing({recording.block.name: block})
        roots = dict(plain.roots)
        for source, index in recording.indices.items():
            position = self._reader.value(plain.source(source))
            if index.is_read or type(position) is not int or min(position, index.value) < 0:
                raise Unrepeatable
            for sequence in index.sequences:
                item = GetItemSource(plain.source(sequence), position)
                if roots.setdefault(GetItemSource(sequence, index.value).name, item) != item:
                    raise Unrepeatable
        return Rebasing(roots)

    def _pattern(self, first: Recording, second: Recording) -> _Pattern:
        back, same = self._rebasing(second, first.block), Rebasing({})
        if _outline(second, back) != _outline(first, same):
            raise Unrepeatable
        if not all(back.covers(variable.source) for variable, *_ in second.stores):
            raise Unrepeatable
        _require_own_results(second)
        guards = [guard for guard in self.output.guards if back.covers_guard(guard)]
        tensors = [x.originating_source for x in guards if x.create_fn_name() == "TENSOR_MATCH"]
        if any(
            back.covers(_source_of(node)) and _source_of(node) not in tensors
            for node in second.inputs
        ):
            raise Unrepeatable  # A number of its own has become a symbol.
        guards = [guard for guard in guards if guard.create_fn_name() != "TENSOR_MATCH"]
        self._require_unchanged(guards, second.start)
        ordered = list(filter(back.covers, self.output.guard_on_key_order))
        seen = self._reader.observe(
            (x for x in guards if x.originating_source not in second.indices), ordered
        )
        return _Pattern(second, guards, tensors, ordered, seen, {id(x) for x, *_ in second.stores})

    def _require_unchanged(self, guards: Sequence[Guard], time: int) -> None:
        """Guards tell what an object held when the frame began."""
        changed = {id(variable) for variable, _ in self._observer.mutations[:time]}
        known = self.output.side_effects.id_to_variable
        values = (
            self._reader.value(x.originating_source)
            for x in guards
            if x.create_fn_name() in _OF_CONTAINERS
        )
        if any(id(value) in known and id(known[id(value)].unwrap()) in changed for value in values):
            raise Unrepeatable

    def _admit(self, pattern: _Pattern, block: Source, tx: Any) -> dict[Any, Any]:
        """Guards on the block's values. Gives its tensors and its objects, by the pattern's."""
        recording = pattern.recording
        shared = recording.touched - {id(variable) for variable, *_ in recording.stores}
        changes = set(map(id, self._observer.changes_since(recording.start)))
        if not changes <= pattern.own or changes & shared:
            raise Unrepeatable
        rebasing = self._rebasing(recording, block)
        guards = list(map(rebasing.guard, pattern.guards))
        indices = set(map(rebasing.source, recording.indices))
        ordered = list(map(rebasing.source, pattern.ordered))
        seen = self._reader.observe(
            (x for x in guards if x.originating_source not in indices), ordered
        )
        if not Reader.are_alike(seen, pattern.seen):
            raise Unrepeatable
        self._require_unchanged(guards, len(self._observer.mutations))

        def build(old: Source) -> Any:
            source = rebasing.source(old)
            variable = VariableBuilder(tx, source)(self._reader.value(source)).realize()
            if variable.source is None or variable.source.name != source.name:
                raise Unrepeatable  # It is something that the trace knows by another name.
            return variable

        given: dict[Any, Any] = {}
        for source in pattern.tensors:
            if type(self._reader.value(rebasing.source(source))) is not type(
                self._reader.value(source)
            ):
                raise Unrepeatable
            old, new = (
                x.as_proxy().node for x in (self.output.input_source_to_var[source], build(source))
            )
            if layout_of(example_of(old)) != layout_of(example_of(new)) or dynamo.is_static(
                old
            ) != dynamo.is_static(new):
                raise Unrepeatable
            given[old] = new
        given |= {id(variable): build(variable.source) for variable, *_ in recording.stores}
        if any(id(given[id(variable)]) in shared for variable, *_ in recording.stores):
            raise Unrepeatable
        install_guard(*guards)
        self.output.guard_on_key_order.update(ordered)
        return given

    def _copy(self, pattern: _Pattern, given: dict[Any, Any], tx: Any) -> Any:
        recording, tracer = pattern.recording, self.output.current_tracer
        for old in recording.nodes:
            args, kwargs = fx.map_arg((old.args, old.kwargs), lambda x: given.get(x, x))
            new = given[old] = tracer.create_node(old.op, old.target, args, kwargs)
            new.meta = {**old.meta, **new.meta}
        built: dict[Node, Any] = {}

        def build(plain: Any) -> Any:
            if isinstance(plain, tuple):
                return variables.TupleVariable(list(map(build, plain)))
            if isinstance(plain, list):
                return variables.ConstantVariable.create(plain[0])
            if plain not in built:
                like = example_of(plain)
                with tx.fake_mode:
                    fresh = torch.empty_strided(
                        like.shape, like.stride(), dtype=like.dtype, device=like.device
                    )
                del given[plain].meta["example_value"]
                built[plain] = wrap_fx_proxy(tx, tracer.proxy(given[plain]), example_value=fresh)
            return built[plain]

        for variable, name, value, way in recording.stores:
            pattern.own.add(id(given[id(variable)]))
            self.output.side_effects.store_attr(given[id(variable)], name, build(value), way)
        self._copies.append(len(recording.nodes))
        return build(recording.result)


_OF_CONTAINERS = ("TYPE_MATCH", "SEQUENCE_LENGTH", "DICT_KEYS_MATCH", "EMPTY_NN_MODULE_HOOKS_DICT")


def _version(node: Node) -> int:
    version: int = example_of(node)._version
    return version


def _source_of(placeholder: Node) -> Source:
    source: Source = placeholder.meta["grapharg"].source
    return source


def _outline(recording: Recording, rebasing: Rebasing) -> str:
    """Equal for two recordings whose nodes, results and stores correspond."""
    names: dict[Node, object] = {node: ("argument", i) for node, i in recording.arguments.items()}
    names |= {node: ("node", i) for i, node in enumerate(recording.nodes)}

    def name(node: Node) -> Any:
        if node not in names and node.op == "placeholder" and isinstance(example_of(node), Tensor):
            return rebasing.source(_source_of(node)).name
        return names.get(node, node.name)

    for node in recording.nodes:
        is_plain = node.op in ("call_function", "call_method") and not _torch.is_higher_order(
            node.target
        )
        if not is_plain or node.meta.get("unbacked_bindings"):
            raise Unrepeatable
    calls = [(node.target, fx.map_arg((node.args, node.kwargs), name)) for node in recording.nodes]
    stores = [
        (rebasing.source(x.source).name, key, fx.map_arg(value, name), way)
        for x, key, value, way in recording.stores
    ]
    return repr((calls, stores, fx.map_arg(recording.result, name)))


def _require_own_results(recording: Recording) -> None:
    """A copy's results get new memory, so the pattern's must share none."""
    inside = set(recording.nodes)
    outside = [example_of(x) for node in inside for x in node.all_input_nodes if x not in inside]
    tensors = [x for x in outside if isinstance(x, Tensor)]
    results: dict[Node, None] = {}
    fx.map_arg(
        (recording.result, [value for _, _, value, _ in recording.stores]), results.setdefault
    )
    examples = list(map(example_of, results))
    if not inside.issuperset(results) or not all(map(_torch.is_plain, (*tensors, *examples))):
        raise Unrepeatable
    memories = {x.untyped_storage()._cdata for x in examples}
    if len(memories) < len(examples) or any(
        x.untyped_storage()._cdata in memories for x in tensors
    ):
        raise Unrepeatable
    if any(x.requires_grad or _torch.expression(x.storage_offset()) != 0 for x in examples):
        raise Unrepeatable
