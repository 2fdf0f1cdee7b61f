"""Restates Dynamo's guards as a program. One that has no counterpart here stops that."""

import collections
import copy
import re
import sys
import types
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch._dynamo import source as sources
from torch._dynamo.guards import convert_to_concrete_values, match_on_id_for_tensor
from torch._guards import ChainedSource, Guard, Source

from vitrify._torch.guards import fingerprints
from vitrify._torch.guards.program import (
    Program,
    Step,
    TensorKind,
    fetcher,
    is_constant,
    is_equal,
    is_plain_tensor,
)
from vitrify._torch.unseen import Unseen

_OF_THE_THREAD = frozenset(
    (
        *("GLOBAL_STATE", "GRAD_MODE", "DETERMINISTIC_ALGORITHMS", "FSDP_TRAINING_STATE"),
        *("TORCH_FUNCTION_STATE", "DEFAULT_DEVICE", "DUAL_LEVEL"),
    )
)
"""Every check starts with these."""

_OF_OTHER_BACKENDS = frozenset(("AUTOGRAD_SAVED_TENSORS_HOOKS", "FX_ANNOTATION"))
"""They are for a backward graph and for notes on nodes, and Vitrify compiles neither."""

_BY_IDENTITY = frozenset(
    ("ID_MATCH", "FUNCTION_MATCH", "CLASS_MATCH", "MODULE_MATCH", "BUILTIN_MATCH")
)
_BY_VALUE = frozenset(("CONSTANT_MATCH", "EQUALS_MATCH", "BOOL_MATCH", "NONE_MATCH"))
_ATTRIBUTE = re.compile(r"\{0\}\.(\w+)")
_LASTING = (nn.Module, type, types.ModuleType, types.FunctionType)


class Untranslatable(Exception):
    """Dynamo's own guards must serve."""


def translate(
    output: Any, conditions: Sequence[str], unseen: Unseen
) -> tuple[Program, dict[int, object]]:
    """Also gives the objects that steps must give. `conditions` is Dynamo's code for the sizes."""
    if output.aotautograd_guards or output.torch_function_mode_stack:
        raise Untranslatable("it depends on a mode, or on how inputs overlap")
    translator = _Translator(output, unseen)
    for guard in sorted(output.guards, key=Guard.sort_key):
        translator.add(guard)
    translator.add_conditions(conditions)
    translator.keep_builtins()
    return translator.program, translator.objects


class _Translator:
    def __init__(self, output: Any, unseen: Unseen) -> None:
        self._unseen = unseen
        self.program = Program()
        self.objects: dict[int, object] = {}
        self._output = output
        self._values: list[Any] = []
        self._numbers: dict[Step, int] = {}
        self._sources: dict[Source, int] = {}
        self._tensor_names: dict[str, int] = {}
        self._ordered = {source.name for source in output.guard_on_key_order}

    # Steps

    def _step(self, kind: str, parent: int, argument: Hashable = None) -> int:
        if not is_constant(argument):
            raise Untranslatable(f"a key is a {type(argument).__name__}")
        step = Step(kind, parent, argument)
        if (known := self._numbers.get(step)) is not None:
            return known
        owner = self._values[parent]
        value = fetcher(kind, argument if kind == "other" else None)(owner, argument)
        is_argument = parent in self.program.of_arguments and not isinstance(owner, _LASTING)
        return self._append(step, value, is_argument)

    def _root(self, kind: str, argument: Hashable, value: object) -> int:
        step = Step(kind, -1, argument)
        return (
            self._numbers[step]
            if step in self._numbers
            else self._append(step, value, kind == "local")
        )

    def _append(self, step: Step, value: object, is_argument: bool) -> int:
        number = self._numbers[step] = len(self._values)
        self.program.steps.append(step)
        self._values.append(value)
        if is_argument:
            self.program.of_arguments.add(number)
            if isinstance(value, nn.Module):
                self.program.owners.append(number)
        return number

    def _fetch(self, source: Source) -> int:
        if (known := self._sources.get(source)) is None:
            known = self._sources[source] = (
                self._chain(source) if isinstance(source, ChainedSource) else self._start(source)
            )
        return known

    def _start(self, source: Any) -> int:
        output = self._output
        if type(source) is sources.LocalSource:
            return self._root("local", source.local_name, output.local_scope[source.local_name])
        if (imported := re.fullmatch(r"__import__\('([\w.]+)'\)", source.name)) is not None:
            name = imported[1].partition(".")[0]
            return self._root("module", name, sys.modules[name])
        if type(source) is not sources.GlobalSource:
            raise Untranslatable(f"a value comes from a {type(source).__name__}")
        name = source.global_name
        value = output.global_scope[name]
        if name == output.name_of_builtins_dict_key_in_fglobals:
            return self._root("builtins", None, value)
        if name in output.installed_globals:
            if isinstance(value, types.ModuleType) and sys.modules.get(value.__name__) is value:
                return self._root("module", value.__name__, value)
            raise Untranslatable(f"{name} is a value that Dynamo keeps")
        if name in output.import_sources:
            return self._root("module", output.import_sources[name], value)
        return self._step("entry", self._root("globals", None, output.global_scope), name)

    def _chain(self, source: Any) -> int:
        if isinstance(source, sources.SkipGuardSource):
            raise Untranslatable("Dynamo would skip a guard")
        if isinstance(source.base, sources.TypeDictSource) and hasattr(source, "index"):
            return self._step("class_entry", self._fetch(source.base.base), source.index)
        parent = self._fetch(source.base)
        owner = self._values[parent]
        if isinstance(source, sources.AttrSource):
            return self._step("attribute", parent, source.member)
        if isinstance(source, sources.DefaultsSource):
            defaults = self._step("attribute", parent, source.field)
            return self._step("entry" if source.is_kw else "item", defaults, source.idx_key)
        if isinstance(source, sources.TypeSource):
            return self._step("type", parent)
        if isinstance(source, sources.ConstDictKeySource):
            return self._at("key_at", parent, source.index)
        if isinstance(source, sources.DictGetItemSource | sources.DictSubclassGetItemSource):
            index: Any = source.index
            if isinstance(index, sources.ConstDictKeySource) and self._fetch(index.base) == parent:
                return self._at("value_at", parent, index.index)
            return self._step("entry" if isinstance(owner, dict) else "item", parent, index)
        if type(source) is sources.GetItemSource and not source.index_is_slice:
            is_plain = getattr(type(owner), "__getitem__", None) is dict.__getitem__
            return self._step("entry" if is_plain else "item", parent, source.index)
        return self._follow(source._name_template, parent)

    def _follow(self, template: str, parent: int) -> int:
        if template == "{0}":
            return parent
        if (attribute := _ATTRIBUTE.fullmatch(template)) is not None:
            return self._step("attribute", parent, attribute[1])
        if re.search(r"\b[LG]\[|0x", template):
            raise Untranslatable(f"a value is found by {template}")
        return self._step("other", parent, template)

    def _at(self, kind: str, parent: int, position: int) -> int:
        self._pin(self._step("entries", parent))
        self._keep_order(parent)
        return self._step(kind, parent, position)

    def _keep_order(self, number: int) -> None:
        """Dynamo misses `move_to_end`, which leaves the underlying dictionary as it was."""
        value = self._values[number]
        if isinstance(value, collections.OrderedDict) and len(value) > 1:
            self._pin(self._step("other", number, "tuple({0}.keys())"))

    # Checks

    def _pin(self, number: int) -> None:
        """Requires a step to give what it gives now."""
        value = self._values[number]
        if _is_literal(value):
            self.program.constants[number] = copy.copy(value)
        else:
            self._identify(number)

    def _identify(self, number: int) -> None:
        value = self._values[number]
        if not fingerprints.is_lasting(value):
            raise Untranslatable(f"it depends on one {type(value).__name__}")
        self.objects[number] = value

    def _require_same(self, one: int, other: int) -> None:
        self.program.aliases.append((one, other))

    def _is_ordered(self, guard: Guard) -> bool:
        return guard.name in self._ordered

    def add(self, guard: Guard) -> None:
        kind = guard.create_fn_name()
        if kind in _OF_THE_THREAD or kind in _OF_OTHER_BACKENDS or kind == "SHAPE_ENV":
            return
        keywords = getattr(guard.create_fn, "keywords", {})
        source: Any = guard.originating_source
        if kind in ("DICT_CONTAINS", "DICT_NOT_CONTAINS"):
            if isinstance(source, sources.TypeDictSource):
                return self._pin(
                    self._step("has_class_entry", self._fetch(source.base), keywords["key"])
                )
            return self._pin(self._step("has_entry", self._fetch(source), keywords["key"]))
        if kind == "HASATTR" and not keywords:  # Older releases name it in the source.
            source = source.base if isinstance(source, sources.NNModuleSource) else source
            is_code = isinstance(source, sources.CodeSource)
            source, keywords = source.base, {"attr": "__code__" if is_code else source.member}
        number = self._fetch(source)
        value = self._values[number]
        if kind in _BY_VALUE or (kind in _BY_IDENTITY and is_constant(value)):
            return self._pin(number)
        if kind in _BY_IDENTITY or (
            kind == "CLOSURE_MATCH" and type(value) is not types.FunctionType
        ):
            return self._identify(number)
        if (add := _GUARDS.get(kind)) is None:
            raise Untranslatable(f"it has a guard of the kind {kind}")
        return add(self, number, guard, keywords)

    def _type(self, number: int, *_: object) -> None:
        self._identify(self._step("type", number))

    def _function(self, number: int, *_: object) -> None:
        """Dynamo compares the code. In another process, equal code may have other globals."""
        self._identify(self._step("attribute", number, "__code__"))
        self.program.functions.append(number)
        if (defaults := self._values[number].__defaults__) and is_constant(defaults):
            self._pin(self._step("attribute", number, "__defaults__"))  # Older releases do not.

    def _length(self, number: int, *_: object) -> None:
        is_dict = isinstance(self._values[number], dict)
        if not is_dict:
            self._type(number)
        self._pin(self._step("entries" if is_dict else "length", number))

    def _hooks(self, number: int, *_: object) -> None:
        if not torch._dynamo.config.skip_nnmodule_hook_guards:
            self._length(number)

    def _keys(self, number: int, guard: Guard, _: object) -> None:
        keys = tuple(dict.keys(self._values[number]))
        if self._is_ordered(guard):
            self._keep_order(number)
        if is_constant(keys):
            return self._pin(self._step("keys" if self._is_ordered(guard) else "key_set", number))
        for position in range(len(keys)):
            self._pin(self._at("key_at", number, position))
        return None

    def _attribute(self, number: int, _: Guard, keywords: Any) -> None:
        self._pin(self._step("has_attribute", number, keywords["attr"]))

    def _own_attribute(self, number: int, _: Guard, keywords: Any) -> None:
        self._pin(self._step("has_own_attribute", number, keywords["attr"]))

    def _alias(self, number: int, _: Guard, keywords: Any) -> None:
        self._require_same(number, self._fetch(keywords["source_b"]))

    def _member(self, number: int, _: Guard, keywords: Any) -> None:
        key = keywords["key"]
        if not is_constant(key):
            raise Untranslatable(f"a member of a set is a {type(key).__name__}")
        text = repr(key).replace("{", "{{").replace("}", "}}")
        self._pin(self._step("other", number, f"{text} in {{0}}"))

    def _not_none(self, number: int, *_: object) -> None:
        self._pin(self._step("other", number, "{0} is None"))

    def _mapping_keys(self, number: int, *_: object) -> None:
        self._pin(self._step("other", number, "tuple({0}.keys())"))

    def _tensor(self, number: int, guard: Guard, _: object) -> None:
        tensor = self._values[number]
        if (
            not is_plain_tensor(tensor)
            or match_on_id_for_tensor(guard)
            or "___from_numpy" in guard.name
        ):
            raise Untranslatable("a tensor is of another kind than the plain one")
        layout = self._output.input_source_to_sizes_strides[guard.originating_source]
        sizes, strides = (convert_to_concrete_values(layout[name]) for name in ("size", "stride"))
        kind = TensorKind.of(tensor, sizes, strides)
        if kind.is_parameter and self._unseen.gradients:
            kind = kind._replace(requires_grad=None)
        if guard.name in self._unseen.of_any_mode:
            kind = kind._replace(is_inference=None)
        if guard.name in self._unseen.converted:
            kind = kind._replace(dtype=None, strides=(None,) * len(strides))
        self.program.tensors[number] = kind
        self._tensor_names[guard.name] = number

    def keep_builtins(self) -> None:
        """Dynamo misses a new global that hides a builtin."""
        steps = self.program.steps
        names = [x.argument for x in steps if x.parent >= 0 and steps[x.parent].kind == "builtins"]
        for name in names:
            scope = self._root("globals", None, self._output.global_scope)
            self._pin(self._step("has_entry", scope, name))

    def add_conditions(self, conditions: Sequence[str]) -> None:
        """Has each read the tensors that steps have fetched, which spares following their paths."""
        varying = [
            name
            for name, number in self._tensor_names.items()
            if None in self.program.tensors[number].sizes
        ]
        paths = "|".join(map(re.escape, varying)) or "(?!)"
        measure = re.compile(rf"({paths})\.(size|stride)\(\)")
        for condition in dict.fromkeys(conditions):
            condition = measure.sub(lambda x: f"{x[2]}{self._tensor_names[x[1]]}", condition)
            if "G['__" in condition:
                raise Untranslatable("a size is that of a global of another module")
            self.program.conditions.append(condition)


class Reader(_Translator):
    """Reads values and what guards would require of them, in the midst of a trace."""

    def __init__(self, output: Any) -> None:
        super().__init__(output, Unseen())
        self._seen: list[Any] = []

    def value(self, source: Source) -> Any:
        return self._values[self._fetch(source)]

    def steps_between(self, ancestor: Source, source: Source) -> list[Step]:
        start, number, steps = self._fetch(ancestor), self._fetch(source), list[Step]()
        while number != start:
            if number < 0:
                raise Untranslatable(f"{source.name} does not come from {ancestor.name}")
            steps.insert(0, self.program.steps[number])
            number = steps[0].parent
        return steps

    def observe(self, guards: Iterable[Guard], ordered: Iterable[Source]) -> list[Any]:
        """`ordered` gives dictionaries whose order counts."""
        self._seen = [tuple(self.value(source)) for source in ordered]
        for guard in guards:
            self.add(guard)
        return self._seen

    @staticmethod
    def are_alike(these: Sequence[Any], those: Sequence[Any]) -> bool:
        """Their texts tell 1 from True within a tuple, and 0.0 from -0.0."""
        return len(these) == len(those) and all(
            one is other or (_is_literal(one) and is_equal(one, other) and repr(one) == repr(other))
            for one, other in zip(these, those, strict=True)
        )

    def _is_ordered(self, guard: Guard) -> bool:
        return True

    def _pin(self, number: int) -> None:
        self._seen.append(self._values[number])

    _identify = _pin

    def _at(self, kind: str, parent: int, position: int) -> int:
        return self._step(kind, parent, position)

    def _require_same(self, one: int, other: int) -> None:
        self._seen.append(self._values[one] is self._values[other])


def _is_literal(value: Any) -> bool:
    return is_constant(value) or (type(value) in (list, set) and all(map(is_constant, value)))


_GUARDS: dict[str, Callable[[_Translator, int, Guard, Any], None]] = {
    "TYPE_MATCH": _Translator._type,
    "CLOSURE_MATCH": _Translator._function,
    "SEQUENCE_LENGTH": _Translator._length,
    "EMPTY_NN_MODULE_HOOKS_DICT": _Translator._hooks,
    "DICT_KEYS_MATCH": _Translator._keys,
    "MAPPING_KEYS_CHECK": _Translator._mapping_keys,
    "HASATTR": _Translator._attribute,
    "NOT_PRESENT_IN_GENERIC_DICT": _Translator._own_attribute,
    "DUPLICATE_INPUT": _Translator._alias,
    "SET_CONTAINS": _Translator._member,
    "SET_NOT_CONTAINS": _Translator._member,
    "NOT_NONE_MATCH": _Translator._not_none,
    "TENSOR_MATCH": _Translator._tensor,
}
