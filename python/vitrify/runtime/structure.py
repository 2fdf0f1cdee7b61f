"""How Python nests a program's tensors."""

import dataclasses
import enum
import inspect
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from vitrify.errors import InputError
from vitrify.runtime import stand_ins

MAX_DEPTH = 32
"""Far beyond any model, and small enough that no file exhausts the stack."""

LEAVES = ("tensor", "number")
SEQUENCES = ("tuple", "list")
PLAIN_TYPES = (type(None), bool, int, float, str)

Test: TypeAlias = Callable[[Any], bool]


@dataclass(frozen=True)
class Node:
    """A value, without its tensors."""

    kind: str
    value: Any = None
    """A constant, the text of a token, or the name of a class."""
    keys: tuple[str | int, ...] = ()
    items: tuple["Node", ...] = ()

    def leaves(self) -> list["Node"]:
        if self.kind in LEAVES:
            return [self]
        return [leaf for item in self.items for leaf in item.leaves()]


TENSOR = Node("tensor")


@dataclass(frozen=True)
class Structure:
    """Its leaves are the program's inputs and outputs, in order."""

    parameters: Mapping[str, Node]
    positional: int
    """How many of the parameters may be given by position."""
    result: Node
    weights: Sequence[str] = ()
    """The keys of the model's `state_dict`, whether or not the program reads them."""
    assertions: Sequence[str] = ()
    """The messages of the model's own checks. To the core, a failed one is a bad index."""

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The leaves of a call's arguments. A parameter that holds none may be left out."""
        if len(args) > self.positional:
            raise InputError(
                f"the program takes at most {self.positional} arguments by position, "
                f"not {len(args)}: {self.describe_parameters()}"
            )
        given = dict(zip(self.parameters, args, strict=False))
        for name, value in kwargs.items():
            if name in given:
                raise InputError(f"input '{name}' is given both by position and by name")
            if name not in self.parameters:
                raise InputError(f"the program has no input '{name}': {self.describe_parameters()}")
            given[name] = value
        leaves: list[Any] = []
        for name, node in self.parameters.items():
            if name in given:
                _collect(node, given[name], name, leaves)
            elif node.leaves():
                raise InputError(f"input '{name}' is missing: {self.describe_parameters()}")
        return leaves

    def describe_parameters(self) -> str:
        names = list(self.parameters)
        if self.positional < len(names):
            names.insert(self.positional, "*")
        return f"call it as program({', '.join(names)})"


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """PyTorch's functions in C++ tell none."""
    is_builtin = inspect.isbuiltin(function)
    return inspect.signature((lambda *args, **kwargs: None) if is_builtin else function)


def name_arguments(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[dict[str, Any], int]:
    """A call's arguments by name, in the function's order, and how many may go by position.

    Those after a parameter that was left out may not: the position would mean another parameter.
    """
    signature = signature_of(function)
    bound = signature.bind(*args, **kwargs)
    named: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        kind = signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_POSITIONAL:
            more = {f"{name}_{position}": item for position, item in enumerate(value)}
        else:
            more = value if kind is inspect.Parameter.VAR_KEYWORD else {name: value}
        for key, item in more.items():
            named[_unused_name(key, named)] = item
    return named, len(bound.args)


def flatten(
    value: Any, name: str, is_tensor: Test, is_number: Test = lambda value: False
) -> tuple[dict[str, Any], Node]:
    """The leaves by their paths, such as "cache.0.keys", and what holds them.

    With no `name`, paths start at the first key, and otherwise at "output". A *number* is a Python
    number that is not a constant. Raises `TypeError`, with the path, for a value of any other kind.
    """
    leaves: dict[str, Any] = {}

    def visit(value: Any, path: str, depth: int) -> Node:
        if is_tensor(value) or is_number(value):
            leaves[_unused_name(path or "output", leaves)] = value
            return TENSOR if is_tensor(value) else Node("number")
        if depth > MAX_DEPTH:
            raise TypeError(f"'{path}' is nested more than {MAX_DEPTH} deep")
        node, children = _open(value, path or "output")
        items = []
        for key, child in children.items():
            is_first_name = not path and isinstance(key, str)
            items.append(
                visit(child, key if is_first_name else f"{path or 'output'}.{key}", depth + 1)
            )
        return dataclasses.replace(node, items=tuple(items))

    return leaves, visit(value, name, 0)


def rebuild(node: Node, leaves: Iterator[Any]) -> Any:
    """Undoes `flatten`. A class is replaced by one of the same name and fields."""
    if node.kind in LEAVES:
        return next(leaves) if node.kind == "tensor" else next(leaves).item()
    if node.kind in ("constant", "token"):
        return node.value
    items = [rebuild(item, leaves) for item in node.items]
    if node.kind in SEQUENCES:
        return items if node.kind == "list" else tuple(items)
    if node.kind == "dict":
        return dict(zip(node.keys, items, strict=True))
    return stand_ins.make(node.kind, node.value, node.keys, items)


def _unused_name(name: str, taken: Mapping[str, Any]) -> str:
    while name in taken:
        name += "_"
    return name


def _open(value: Any, path: str) -> tuple[Node, dict[Any, Any]]:
    """One level of a value: a node without items, and what those items are."""
    kind = type(value)
    children: dict[Any, Any]
    if isinstance(value, enum.Enum) or (
        kind.__module__ == "torch" and not isinstance(value, tuple)
    ):
        return Node("token", str(value)), {}
    if isinstance(value, PLAIN_TYPES):
        return Node("constant", value), {}
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
        if isinstance(value, Mapping):
            children = {**value, **{name: None for name in names if name not in value}}
            return Node("record", kind.__name__, tuple(children)), children
        children = {name: getattr(value, name) for name in names}
        return Node("dataclass", kind.__name__, tuple(children)), children
    if isinstance(value, Mapping):
        if not all(type(key) in (str, int) for key in value):
            raise TypeError(f"'{path}' has a key that is neither a string nor an integer")
        return Node("dict", keys=tuple(value)), dict(value)
    if isinstance(value, tuple | list):
        # The results of `torch.max` and its like are named too, but have no `_fields`.
        fields = tuple(getattr(kind, "__match_args__", ()))
        if fields and len(fields) == len(value) and not any(f.startswith("_") for f in fields):
            return Node("named_tuple", kind.__name__, fields), dict(zip(fields, value, strict=True))
        return Node("list" if isinstance(value, list) else "tuple"), dict(enumerate(value))
    raise TypeError(
        f"'{path}' is a {kind.__name__}, which a program cannot take or give: use tensors, "
        "numbers, strings and None, in tuples, lists, dicts or dataclasses"
    )


def _collect(node: Node, value: Any, path: str, leaves: list[Any]) -> None:
    if node.kind in LEAVES:
        leaves.append(value)
    elif node.kind in ("constant", "token"):
        if not _is_same_constant(node, value):
            shown = repr(value) if isinstance(value, PLAIN_TYPES) or node.kind == "token" else None
            raise InputError(
                f"input '{path}' was fixed at {node.value!r} by the export, and cannot be "
                f"{shown or 'a ' + type(value).__name__}"
            )
    else:
        keys = node.keys or range(len(node.items))
        for key, item, child in zip(keys, node.items, _children(node, value, path), strict=True):
            _collect(item, child, f"{path}.{key}", leaves)


def _is_same_constant(node: Node, value: Any) -> bool:
    if node.kind == "token":
        return bool(str(value) == node.value)
    # 1, 1.0 and True promote a tensor differently, and -0.0 is not 0.0.
    return isinstance(value, PLAIN_TYPES) and json.dumps(value) == json.dumps(node.value)


def _children(node: Node, value: Any, path: str) -> Sequence[Any]:
    """Any container will do whose items can be told apart as the exported one's were."""
    if node.kind in (*SEQUENCES, "named_tuple"):
        if isinstance(value, tuple | list) and len(value) == len(node.items):
            return value
        found = f" of {len(value)}" if isinstance(value, tuple | list) else ""
        raise InputError(
            f"input '{path}' must be a tuple or a list of {len(node.items)}, "
            f"not a {type(value).__name__}{found}"
        )
    if dataclasses.is_dataclass(type(value)) and not isinstance(value, Mapping):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if not isinstance(value, Mapping):
        raise InputError(
            f"input '{path}' must be a dict with the keys {list(node.keys)}, "
            f"not a {type(value).__name__}"
        )
    for key in value:
        if key not in node.keys:
            raise InputError(f"input '{path}' has no key {key!r}, only {list(node.keys)}")
    for key, item in zip(node.keys, node.items, strict=True):
        if key not in value and item.leaves():
            raise InputError(f"input '{path}.{key}' is missing")
    return [
        value[key] if key in value else rebuild(item, iter(()))
        for key, item in zip(node.keys, node.items, strict=True)
    ]
