"""What the two caches of compiles share: their keys, and their entries on disk.

An entry is a pickle. The cache holds machine code too, so it is used only in a folder that nobody
else can write to, and each entry has a checksum.
"""

import dataclasses
import hashlib
import importlib
import io
import marshal
import pickle
import types
import zlib
from collections.abc import Mapping
from typing import Any

import torch

from vitrify import _core, _torch, build
from vitrify._torch import modes, tracing
from vitrify.lowering import decompositions
from vitrify.options import Options


class NotPortable(Exception):
    """Something belongs to this process."""


def is_ordinary_trace() -> bool:
    """Whether no report needs to see it whole, and no mode changes what it does."""
    return not tracing.is_afresh() and modes.are_plain()


def is_on(options: Options) -> bool:
    """A log needs to see the tracing too."""
    return bool(_core.cache_capacity()) and not options.debug and is_ordinary_trace()


def key(options: Options, *facts: object) -> str:
    # What calibration sees is applied to a graph that is loaded, as it is to one that is new.
    settings = {
        name: sorted(value) if isinstance(value, frozenset) else value
        for name, value in vars(dataclasses.replace(options, calibration=None)).items()
    }
    everything = (
        build.IDENTITY,
        modes.describe(),
        settings,
        decompositions.registered_names(),
        facts,
    )
    return hashlib.sha256(repr(everything).encode()).hexdigest()


def dumps(value: object, outside: Mapping[str, object] | None = None) -> bytes:
    """The objects in `outside` are left out, for `loads` to supply by the same names."""
    names = {id(each): name for name, each in (outside or {}).items()}
    pickler = (_PicklerWithout if names else _Pickler)(
        file := io.BytesIO(), pickle.HIGHEST_PROTOCOL
    )
    pickler.names = names
    try:
        pickler.dump(value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise NotPortable(str(error)) from error
    return zlib.compress(file.getvalue(), 1)


def loads(data: bytes, outside: Mapping[str, object] | None = None) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: str) -> object:
            return (outside or {})[name]

    return Unpickler(io.BytesIO(zlib.decompress(data))).load()


class _Pickler(pickle.Pickler):
    names: Mapping[int, str]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType):
            return importlib.import_module, (value.__name__,)
        if isinstance(value, types.CodeType):
            return _code, (marshal.dumps(value.replace(co_consts=())), value.co_consts)
        if _torch.is_operation(value):
            return _operation, (_torch.operation_name(value),)
        return NotImplemented


class _PicklerWithout(_Pickler):
    def persistent_id(self, value: object) -> str | None:
        return self.names.get(id(value))


def _code(data: bytes, constants: tuple[object, ...]) -> object:
    return marshal.loads(data).replace(co_consts=constants)


def _operation(name: str) -> object:
    namespace, packet, overload = name.split(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload)
