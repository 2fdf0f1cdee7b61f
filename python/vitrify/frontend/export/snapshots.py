"""Leaves a model as it was, after it has been traced or called."""

import contextlib
import functools
import inspect
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from vitrify import _torch
from vitrify.frontend.export.stored import has_same_bits

_NOT_THE_MODELS = (sys.stdlib_module_names | {"torch", "vitrify", "numpy"}) - {"__main__"}
"""Their objects, such as loggers and locks, are shared with the rest of the process."""

_MISSING = object()


class Snapshot:
    """Keeps what a model can reach: attributes, containers, and the variables of its functions.

    Given `tensors`, it keeps their values too, and those of all that it finds but parameters.
    """

    def __init__(self, model: object, tensors: Iterable[Tensor] | None = None) -> None:
        self._containers: list[tuple[Any, Any]] = []
        self._cells: list[tuple[types.CellType, object]] = []
        self._globals: list[tuple[dict[str, Any], str, object]] = []
        seen: dict[int, object] = {}
        pending = [model]
        while pending:
            if id(value := pending.pop()) not in seen:
                seen[id(value)] = value
                pending += self._keep(value)
        self.reached = list(seen.values())
        found = (x for x in seen.values() if type(x) is Tensor and x.is_cpu)
        kept = {} if tensors is None else {id(x): x for x in (*tensors, *found)}
        self._tensors = [(x, x.detach().clone()) for x in kept.values() if _torch.is_plain(x)]

    def _keep(self, value: Any) -> Iterator[object]:
        """Gives what the value holds."""
        kind = type(value)
        if issubclass(kind, list | dict | set | deque):
            self._containers.append((value, held := _contents(value)))
            yield from held.values() if isinstance(held, dict) else held
        elif issubclass(kind, tuple):
            yield from value
        elif kind is types.MethodType:
            yield from (value.__self__, value.__func__)
        elif kind is functools.partial:
            yield from (value.func, value.args, value.keywords)
        elif kind is types.FunctionType:
            yield from self._keep_variables(value) if _is_the_models(value) else ()
        elif issubclass(kind, nn.Module):
            yield from (vars(value), inspect.getattr_static(kind, "forward"))
        elif not issubclass(kind, type | Tensor | types.ModuleType) and (
            kind is types.SimpleNamespace or _is_the_models(kind)
        ):
            with contextlib.suppress(AttributeError):
                yield object.__getattribute__(value, "__dict__")

    def _keep_variables(self, function: types.FunctionType) -> Iterator[object]:
        for cell in function.__closure__ or ():
            if (held := _in_cell(cell)) is not _MISSING:
                self._cells.append((cell, held))
                yield held
        scope = function.__globals__
        for name in filter(scope.__contains__, function.__code__.co_names):
            self._globals.append((scope, name, scope[name]))
            # A library's functions lead to all of its registries and caches.
            if getattr(scope[name], "__globals__", scope) is scope and not _is_installed(function):
                yield scope[name]

    def has_changed(self) -> bool:
        return not (
            all(_hold_the_same(*pair) for pair in self._containers)
            and all(_in_cell(cell) is held for cell, held in self._cells)
            and all(scope.get(name) is held for scope, name, held in self._globals)
            and all(has_same_bits(*pair) for pair in self._tensors)
        )

    def restore(self) -> None:
        for container, held in self._containers:
            if not _hold_the_same(container, held):
                _refill(container, held)
        for cell, held in self._cells:
            cell.cell_contents = held
        for scope, name, held in self._globals:
            scope[name] = held
        for tensor, saved in self._tensors:
            # A needless write would have a compiled model prepare its weights again.
            if not has_same_bits(tensor, saved):
                with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                    tensor.copy_(saved)


def _is_the_models(code: Any) -> bool:
    return str(code.__module__).partition(".")[0] not in _NOT_THE_MODELS


def _is_installed(function: types.FunctionType) -> bool:
    return "-packages/" in function.__code__.co_filename


def _in_cell(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _contents(container: Any) -> Any:
    """A subclass's own methods may load what it holds, as transformers' lazy mappings do."""
    return dict(dict.items(container)) if isinstance(container, dict) else list(container)


def _hold_the_same(container: Any, held: Any) -> bool:
    now = _contents(container)
    if len(now) != len(held):
        return False
    if isinstance(held, dict):
        return all(held.get(key, _MISSING) is item for key, item in now.items())
    return all(item is saved for item, saved in zip(now, held, strict=True))


def _refill(container: Any, held: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, item in held.items():
            container[key] = item
    else:
        (container.update if isinstance(container, set) else container.extend)(held)
