"""What stands for a class, a function or a module in another process.

Dynamo compares such objects by identity, and takes for granted that their code stays as it is. From
one process to the next it may not, so a fingerprint covers the code, and the members of classes.
"""

import builtins
import enum
import functools
import hashlib
import inspect
import logging
import sys
import types
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from vitrify._torch.guards.program import is_constant

_IMMUTABLE_TYPE = 1 << 8
_OPERATIONS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
_MARKERS = (object, getattr(builtins, "sentinel", object))
"""Classes whose instances are nothing but an identity. The second came with Python 3.15."""


class Unrecognisable(Exception):
    """Another process could not tell whether it has the same."""


def is_lasting(value: Any) -> bool:
    """Whether holding it keeps no model alive."""
    kinds = type, types.ModuleType, types.CodeType, enum.Enum, logging.Logger, *_OPERATIONS
    if isinstance(value, kinds):
        return True
    if isinstance(value, nn.Module | Tensor | types.MethodType | dict | list | tuple | set):
        return False
    if inspect.isroutine(value) or isinstance(value, functools._lru_cache_wrapper):
        owner = getattr(value, "__self__", None)
        is_free = (
            owner is None
            or isinstance(owner, type | types.ModuleType)
            or type(owner).__name__ == "PyCapsule"
        )
        return is_free and "<locals>" not in getattr(value, "__qualname__", "")
    return type(value) in _MARKERS or type(value).__module__ in ("typing", "dataclasses")


def of_constant(value: Any) -> str:
    """The order of a set changes from one process to the next."""
    if type(value) is tuple:
        return f"({','.join(map(of_constant, value))})"
    if type(value) is frozenset:
        return f"{{{','.join(sorted(map(of_constant, value)))}}}"
    return repr(value)


def names_in(codes: Iterable[types.CodeType]) -> frozenset[str]:
    """Those of all the attributes that the code could have asked for."""
    return frozenset(
        name
        for code in codes
        for name in (code.co_name, *code.co_names, *code.co_consts)
        if type(name) is str and name.isidentifier()
    )


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return cell


class Fingerprints:
    def __init__(self, names: Collection[str] = ()) -> None:
        """Of a class's members, only those with these names count, and its special methods."""
        self.codes: set[types.CodeType] = set()
        """All that the fingerprints so far cover."""
        self._names = names
        self._builtins = [name for name in names if hasattr(builtins, name)]
        self._known: dict[int, tuple[str, object]] = {}

    def of(self, value: Any) -> str:
        if (known := self._known.get(id(value))) is None:
            self._known[id(value)] = "itself", value
            text = repr(self._describe(value)).encode(errors="backslashreplace")
            known = self._known[id(value)] = (
                hashlib.blake2b(text, digest_size=12).hexdigest(),
                value,
            )
        return known[0]

    def _describe(self, value: Any) -> object:
        if is_constant(value):
            return of_constant(value)
        if isinstance(value, types.CodeType):
            return self._code(value)
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, types.ModuleType):
            if sys.modules.get(value.__name__) is not value and not value.__name__.startswith(
                "torch."
            ):
                raise Unrecognisable(f"the module {value.__name__} cannot be imported")
            return (
                value.__name__,
                vars(value).get("__file__"),
                self._member(vars(value).get("__version__")),
            )
        if isinstance(value, enum.Enum):
            return self.of(type(value)), value.name, self._member(value.value)
        if isinstance(value, functools._lru_cache_wrapper):
            return self.of(value.__wrapped__)
        if inspect.isroutine(value):
            return getattr(value, "__module__", None), getattr(value, "__qualname__", None)
        if isinstance(value, (logging.Logger, *_OPERATIONS)) or type(value).__module__ == "typing":
            return str(value)
        return type(value).__qualname__, getattr(value, "name", None)

    def _code(self, code: types.CodeType) -> object:
        self.codes.add(code)
        constants = [of_constant(x) if is_constant(x) else self.of(x) for x in code.co_consts]
        arguments = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
        names = code.co_name, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
        handlers = getattr(code, "co_exceptiontable", b"")
        return (
            code.co_filename,
            code.co_firstlineno,
            code.co_code,
            handlers,
            constants,
            arguments,
            names,
        )

    def _function(self, function: types.FunctionType) -> object:
        if getattr(function, "_dynamo_marked_constant", False):
            raise Unrecognisable(f"what {function.__name__} gives is taken for a constant")
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        constants = [of_constant(x) if is_constant(x) else None for x in defaults]
        captured = [self._member(_contents(cell)) for cell in function.__closure__ or ()]
        scope = function.__globals__
        hidden = sorted(name for name in self._builtins if name in scope)
        return scope.get("__name__"), hidden, self.of(function.__code__), constants, captured

    def _class(self, kind: type) -> object:
        members = () if kind.__flags__ & _IMMUTABLE_TYPE else vars(kind).items()
        counted = [
            (name, self._member(member))
            for name, member in members
            if (name.startswith("__") and inspect.isfunction(member))
            or (name in self._names and not name.startswith("__"))
        ]
        bases = list(map(self.of, kind.__bases__))
        return kind.__module__, kind.__qualname__, bases, sorted(counted)

    def _member(self, member: Any) -> str:
        """If more of any other kind of member matters, Dynamo has a guard on that."""
        if isinstance(member, property):
            return f"{self._member(member.fget)} {self._member(member.fset)}"
        if isinstance(member, staticmethod | classmethod):
            return self._member(member.__func__)
        if isinstance(member, functools._lru_cache_wrapper):
            member = member.__wrapped__
        if is_constant(member) or isinstance(member, types.FunctionType):
            return self.of(member)
        return type(member).__qualname__
