"""Which words of memory decide what a step gives, if any do."""

import collections
import functools
import types
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from vitrify import _core
from vitrify._torch.guards.program import Step, is_constant

_MISSING: Any = object()
_MODULES_GETATTR = nn.Module.__getattr__

_WITH_PLAIN_LOOKUP = (
    object,
    type,
    dict,
    list,
    tuple,
    property,
    types.ModuleType,
    types.FunctionType,
    types.CellType,
    types.SimpleNamespace,
    functools.partial,
    collections.defaultdict,
)
_BINDING = (
    types.FunctionType,
    staticmethod,
    classmethod,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
)
"""Descriptors that run no code of the user's."""
_FIELDS = {
    types.FunctionType: (
        "__code__",
        "__closure__",
        "__defaults__",
        "__kwdefaults__",
        "__globals__",
        "__name__",
    ),
    types.CellType: ("cell_contents",),
}
_OF_EVERY_CLASS = ("__name__", "__qualname__", "__module__", "__mro__", "__class__")
_ON_DICTIONARIES = ("entry", "has_entry", "entries", "keys", "key_set", "key_at", "value_at")


def is_inert(value: Any) -> bool:
    """Whether a snapshot's owner may hold it, which keeps another from taking its address."""
    if type(value) is tuple:
        return all(map(is_inert, value))
    return is_constant(value) or isinstance(value, type | types.CodeType | types.ModuleType)


def _look_up(kind: type, name: str) -> Any:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), _MISSING)


def _is_passive(member: Any) -> bool:
    return isinstance(member, _BINDING) or not hasattr(type(member), "__get__")


class Classes:
    """A snapshot of classes, which it keeps alive, and what has been looked up in them."""

    def __init__(self) -> None:
        self.snapshot = _core.Snapshot()
        self.held: dict[type, bool] = {}
        self.look_up: Callable[[type, str], Any] = functools.cache(_look_up)

    def watch(self, kind: type) -> bool:
        if (is_watched := self.held.get(kind)) is None:
            is_watched = self.held[kind] = self.snapshot.watch_class(kind)
        return is_watched


class Watcher:
    """Takes a snapshot of what can be reached from one object."""

    def __init__(self, classes: Classes, snapshot: _core.Snapshot | None = None) -> None:
        self.snapshot = _core.Snapshot() if snapshot is None else snapshot
        self._classes = classes
        self._seen: dict[tuple[str, int], bool] = {}

    def watch(self, step: Step, parent: Any) -> bool:
        """Whether the step gives the same for as long as the snapshots hold."""
        kind, name = step.kind, str(step.argument)
        if kind in _ON_DICTIONARIES:
            return isinstance(parent, dict) and self._items(parent)
        if kind in ("class_entry", "has_class_entry"):
            return isinstance(parent, type) and self._classes.watch(parent)
        if isinstance(parent, types.MethodType):  # It may have been made just now.
            return kind == "type" or (kind == "attribute" and name in ("__func__", "__self__"))
        if kind in ("item", "length"):
            return type(parent) in (list, tuple) and (is_inert(parent) or self._items(parent))
        if kind == "type":
            return (
                is_inert(parent) and not isinstance(parent, type | types.ModuleType)
            ) or self._class_of(parent)
        if kind == "has_own_attribute":
            return self._has_plain_lookup(parent) and self._own_attributes(parent) is not None
        return kind in ("attribute", "has_attribute") and self._attribute(parent, name)

    def _once(self, watch: Callable[[Any], bool | None], value: Any) -> bool:
        key = watch.__name__, id(value)
        if (is_watched := self._seen.get(key)) is None:
            is_watched = self._seen[key] = watch(value) is not False
        return is_watched

    def _items(self, container: Any) -> bool:
        return self._once(self.snapshot.watch_items, container)

    def _class_of(self, value: Any) -> bool:
        return self._once(self.snapshot.watch_class_of, value)

    def _has_plain_lookup(self, value: Any) -> bool:
        kind = type(value)
        if isinstance(value, Tensor) or not (self._class_of(value) and self._classes.watch(kind)):
            return False
        getter = self._classes.look_up(kind, "__getattribute__")
        return getattr(getter, "__objclass__", None) in _WITH_PLAIN_LOOKUP

    def _own_attributes(self, value: Any) -> dict[str, Any] | None:
        if isinstance(value, type) or not type(value).__dictoffset__:
            return None
        attributes: dict[str, Any] = vars(value)
        is_watched = self._once(self.snapshot.watch_dict_of, value) and self._items(attributes)
        return attributes if is_watched else None

    def _attribute(self, value: Any, name: str) -> bool:
        kind, look_up = type(value), self._classes.look_up
        if kind is types.CodeType:
            return name.startswith("co_")
        if is_constant(value) or not self._has_plain_lookup(value):
            return False
        member = look_up(kind, name)
        if isinstance(value, type):
            return self._class_attribute(value, name, member)
        if hasattr(type(member), "__set__") or hasattr(type(member), "__delete__"):
            return self._field(value, name, member)
        attributes = self._own_attributes(value) if kind.__dictoffset__ else {}
        if attributes is None or name in attributes:
            return attributes is not None
        if member is not _MISSING:
            return _is_passive(member)
        fallback = look_up(kind, "__getattr__")
        if fallback is _MODULES_GETATTR:
            tables = (attributes.get(table) for table in ("_parameters", "_buffers", "_modules"))
            return all(
                type(table) in (dict, collections.OrderedDict) and self._items(table)
                for table in tables
            )
        return fallback is _MISSING and "__getattr__" not in attributes

    def _field(self, value: Any, name: str, member: Any) -> bool:
        if member is vars(object)["__class__"]:
            return True
        if name == "__dict__" and not isinstance(member, property):
            return self._own_attributes(value) is not None
        if type(value) in _FIELDS:
            return name in _FIELDS[type(value)] and self._once(self.snapshot.watch_fields, value)
        return isinstance(member, types.MemberDescriptorType) and self._once(
            self.snapshot.watch_fields, value
        )

    def _class_attribute(self, kind: type, name: str, of_metaclass: Any) -> bool:
        if not self._classes.watch(kind):
            return False
        if of_metaclass is not _MISSING and hasattr(type(of_metaclass), "__set__"):
            return name in _OF_EVERY_CLASS and not isinstance(of_metaclass, property)
        if (member := self._classes.look_up(kind, name)) is not _MISSING:
            return _is_passive(member) or type(member) is property
        return (
            of_metaclass is _MISSING
            and self._classes.look_up(type(kind), "__getattr__") is _MISSING
        )
