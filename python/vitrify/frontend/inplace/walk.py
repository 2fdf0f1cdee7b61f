"""Finds the modules inside any object, without running any of that object's code."""

import contextlib
import functools
import logging
import types
from collections import UserDict, deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from vitrify._torch import module_calls

_ENDS = (
    *(str, bytes, int, float, complex, type(None), torch.Tensor, np.ndarray),
    # Through these, the whole process could be reached.
    *(type, types.ModuleType, types.FunctionType, logging.Logger),
)

_MODULES_OWN_ATTRIBUTES = frozenset(vars(nn.Module()))

NAMES_SHOWN = 12
"""Enough of an object's attributes to recognise it by, in an error of a few lines."""


def modules(target: object) -> dict[str, nn.Module]:
    """Each module once, parents first, by its shortest dotted path. The target's own path is ""."""
    return {
        path: value
        for path, value in _reachable(target)
        if issubclass(type(value), nn.Module) and not module_calls.other_compiler(value)
    }


def describe_search(target: object) -> str:
    """Says what was looked at, for a target in which no module was found."""
    reached = list(_reachable(target))
    held = [f"{name} ({type(value).__name__})" for name, value in _members(target)]
    if len(held) > NAMES_SHOWN:
        held[NAMES_SHOWN:] = [f"and {len(held) - NAMES_SHOWN} more"]
    lines = [f"found no torch.nn.Module to compile in this {type(target).__name__}."]
    if issubclass(type(target), type):
        lines = [f"{target!r} is a class; pass an instance of it."]
    elif held:
        lines.append(f"It looked at {', '.join(held)}, and at all that those hold.")
    else:
        lines.append("It holds no attributes or items to look at.")
    for path, value in reached:
        if issubclass(type(value), nn.Module):
            compiler = module_calls.other_compiler(value)
            lines.append(f"{path or 'It'} belongs to {compiler}; pass the original module.")
    if held:
        lines.append("Properties are not evaluated, so load a lazy model first.")
    return " ".join(lines)


def _reachable(target: object) -> Iterator[tuple[str, Any]]:
    seen = {id(target)}
    paths = {""}
    queue = deque([("", target)])
    while queue:
        path, value = queue.popleft()
        yield path, value
        for name, member in _members(value):
            if id(member) not in seen and not issubclass(type(member), _ENDS):
                seen.add(id(member))
                inner = f"{path}.{name}" if path else str(name)
                while inner in paths:  # Keys such as 1 and "1" print alike.
                    inner += "'"
                paths.add(inner)
                queue.append((inner, member))


def _members(value: Any) -> Iterator[tuple[object, Any]]:
    """Items and stored attributes. Types are asked, since a proxy could answer for its object."""
    kind = type(value)
    if issubclass(kind, _ENDS):
        return
    if issubclass(kind, nn.Module):
        if not module_calls.other_compiler(value):
            yield from nn.Module.named_children(value)
            yield from (item for item in vars(value).items() if _is_models_own(*item))
        return
    if issubclass(kind, dict):
        yield from list(dict.items(value))
    elif issubclass(kind, UserDict):
        yield from list(value.data.items())
    elif issubclass(kind, tuple) and hasattr(kind, "_fields"):
        yield from zip(value._fields, value, strict=True)
    elif issubclass(kind, list | tuple | set | frozenset | deque):
        yield from enumerate(list(value))
    elif issubclass(kind, functools.partial):
        yield from {"func": value.func, "args": value.args, "keywords": value.keywords}.items()
    elif kind is types.MethodType:
        yield "__self__", value.__self__
        return
    with contextlib.suppress(AttributeError):
        yield from list(object.__getattribute__(value, "__dict__").items())
    for base in kind.__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    yield name, slot.__get__(value)


def _is_models_own(name: str, value: object) -> bool:
    """Hooks lead to whoever watches the model, and Vitrify's own objects to its options."""
    owner = value.__self__ if type(value) is types.MethodType else value
    return name not in _MODULES_OWN_ATTRIBUTES and not type(owner).__module__.startswith("vitrify.")
