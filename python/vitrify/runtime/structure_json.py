"""A structure as text, which docs/file-format.md specifies.

The text comes from a file, so it is checked, and nothing that it names is imported.
"""

import json
import keyword
import math
import unicodedata
from collections.abc import Sequence
from typing import Any

from vitrify import _core
from vitrify.runtime.structure import (
    LEAVES,
    MAX_DEPTH,
    PLAIN_TYPES,
    SEQUENCES,
    TENSOR,
    Node,
    Structure,
)

MAX_NODES = 16384
"""Far beyond any model, and few enough that no file keeps the user waiting."""

_CLASSES = ("named_tuple", "dataclass", "record")


def to_json(structure: Structure) -> str:
    """Raises `ValueError` for what is past the format's limits."""
    document = {
        "parameters": [[name, _encode(node)] for name, node in structure.parameters.items()],
        "positional": structure.positional,
        "result": _encode(structure.result),
        "weights": list(structure.weights),
    }
    if structure.assertions:
        document["assertions"] = list(structure.assertions)
    text = json.dumps(document, separators=(",", ":"))
    _Decoder().structure(json.loads(text))
    return text


def from_json(text: str, inputs: Sequence[str], outputs: Sequence[str]) -> Structure:
    """Without any text, each input is a parameter, and several outputs are a tuple."""
    if not text:
        result = Node("tuple", items=(TENSOR,) * len(outputs)) if len(outputs) != 1 else TENSOR
        return Structure(dict.fromkeys(inputs, TENSOR), len(inputs), result)
    try:
        structure = _Decoder().structure(json.loads(text))
        taken = [leaf for node in structure.parameters.values() for leaf in node.leaves()]
        _require(len(taken) == len(inputs), "it does not match the inputs")
        _require(len(structure.result.leaves()) == len(outputs), "it does not match the outputs")
    except (ValueError, RecursionError) as error:
        raise _core.BadFile(f"the structure of a call is not valid: {error}") from None
    return structure


def _encode(node: Node) -> dict[str, Any]:
    if node.kind in LEAVES:
        return {"kind": node.kind}
    if isinstance(node.value, float) and not math.isfinite(node.value):
        return {"kind": "non_finite", "value": str(node.value)}
    if node.kind in ("constant", "token"):
        return {"kind": node.kind, "value": node.value}
    encoded: dict[str, Any] = {"kind": node.kind, "items": [_encode(item) for item in node.items]}
    if node.kind not in SEQUENCES:
        encoded["keys"] = node.keys
    if node.kind in _CLASSES:
        encoded["name"] = node.value
    return encoded


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise ValueError(reason)


def _member(document: Any, name: str, *types: type) -> Any:
    _require(isinstance(document, dict) and name in document, f"'{name}' is missing")
    _require(type(document[name]) in types, f"'{name}' has the wrong type")
    return document[name]


def _is_identifier(name: object) -> bool:
    """Python's own makers of classes compile these names, so they must be no more than names."""
    return (
        isinstance(name, str)
        and name.isidentifier()
        and not keyword.iskeyword(name)
        and not name.startswith("__")
        and unicodedata.is_normalized("NFKC", name)
    )


class _Decoder:
    """Raises `ValueError` for whatever the format does not allow."""

    def __init__(self) -> None:
        self._nodes = 0

    def structure(self, document: Any) -> Structure:
        parameters: dict[str, Node] = {}
        for pair in _member(document, "parameters", list):
            is_pair = isinstance(pair, list) and len(pair) == 2 and isinstance(pair[0], str)
            _require(is_pair, "a parameter is not a name and a node")
            _require(pair[0] not in parameters, "two parameters have one name")
            parameters[pair[0]] = self.node(pair[1], 0)
        positional = _member(document, "positional", int)
        _require(0 <= positional <= len(parameters), "'positional' is out of range")
        weights = _member(document, "weights", list)
        _require(all(isinstance(name, str) for name in weights), "a weight's name is not a string")
        result = self.node(_member(document, "result", dict), 0)
        assertions = _member(document, "assertions", list) if "assertions" in document else []
        _require(all(isinstance(text, str) for text in assertions), "a message is not a string")
        return Structure(parameters, positional, result, tuple(weights), tuple(assertions))

    def node(self, document: Any, depth: int) -> Node:
        self._nodes += 1
        _require(self._nodes <= MAX_NODES, f"it has more than {MAX_NODES} nodes")
        _require(depth <= MAX_DEPTH, f"it is nested more than {MAX_DEPTH} deep")
        kind = _member(document, "kind", str)
        if kind in LEAVES:
            return Node(kind)
        if kind == "constant":
            return Node(kind, _member(document, "value", *PLAIN_TYPES))
        if kind == "token":
            return Node(kind, _member(document, "value", str))
        if kind == "non_finite":
            return Node("constant", float(_member(document, "value", str)))
        _require(kind in (*SEQUENCES, "dict", *_CLASSES), f"the kind {kind[:40]!r} is unknown")
        items = tuple(self.node(item, depth + 1) for item in _member(document, "items", list))
        if kind in SEQUENCES:
            return Node(kind, items=items)
        keys = tuple(_member(document, "keys", list))
        _require(all(type(key) in (str, int) for key in keys), "a key has the wrong type")
        _require(len(keys) == len(set(keys)) == len(items), "the keys do not match the items")
        if kind == "dict":
            return Node(kind, keys=keys, items=items)
        name = _member(document, "name", str)
        for word in (name, *keys):
            _require(_is_identifier(word), f"{str(word)[:40]!r} cannot name a class or a field")
        is_private = kind == "named_tuple" and any(key.startswith("_") for key in keys)
        _require(not is_private, "a field of a named tuple starts with an underscore")
        return Node(kind, name, keys, items)
