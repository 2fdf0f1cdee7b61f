"""Classes with the names and fields of those that a model returned, whose code is not at hand."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, cast


class Record(dict[str, Any]):
    """Like transformers' `ModelOutput`: it holds the fields that are not None."""

    _fields: tuple[str, ...] = ()

    def __init__(self, *values: Any) -> None:
        pairs = zip(self._fields, values, strict=True)
        super().__init__((field, value) for field, value in pairs if value is not None)

    def __getattr__(self, name: str) -> Any:
        if name not in self._fields:
            raise AttributeError(f"{type(self).__name__} has no field '{name}'")
        return self.get(name)

    def __getitem__(self, key: str | int | slice) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else self.to_tuple()[key]

    def __repr__(self) -> str:
        fields = ", ".join(f"{field}={value!r}" for field, value in self.items())
        return f"{type(self).__name__}({fields})"

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())


def make(kind: str, name: str, fields: tuple[Any, ...], values: Sequence[Any]) -> Any:
    """An instance of a "named_tuple", a "dataclass" or a "record". Pickles name this function."""
    return _make_class(kind, name, fields)(*values)


@functools.cache
def _make_class(kind: str, name: str, fields: tuple[str, ...]) -> Any:
    def reduce(self: Any) -> tuple[Any, ...]:
        read = dict.get if kind == "record" else getattr
        return make, (kind, name, fields, [read(self, field) for field in fields])

    made: Any
    if kind == "named_tuple":
        made = cast(Any, collections.namedtuple)(name, fields)
    elif kind == "dataclass":
        made = dataclasses.make_dataclass(name, fields)
    else:
        made = type(name, (Record,), {"_fields": fields})
    made.__reduce__ = reduce
    return made
