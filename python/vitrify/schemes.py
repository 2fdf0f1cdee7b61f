"""The option `quantization`: the names of the schemes, and which layers get them."""

from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import TypeAlias

from vitrify import _core

AUTOMATIC = "autoquant"

SCHEMES = {scheme.name: scheme for scheme in _core.schemes()}

SYNONYMS = {"int4wo-128": "int4wo", "int4dq-128": "int4dq", "fp6wo": "fp6"}

Rules: TypeAlias = tuple[tuple[str, str | None], ...]
"""Patterns, each with a scheme, `AUTOMATIC`, or None for layers that stay as they are."""


def rule_for(rules: Rules, names: Iterable[str]) -> tuple[str, str | None] | None:
    """The most specific rule that matches one of a layer's names, or a module around it.

    That is the one with the most characters that are no wildcards, and of equals the last.
    """
    paths = [path for name in names for path in _enclosing(name)]
    matching = [rule for rule in rules if any(fnmatchcase(path, rule[0]) for path in paths)]
    return max(reversed(matching), key=lambda rule: _literal_length(rule[0]), default=None)


def unmatched(rules: Rules, names: Iterable[str]) -> list[str]:
    """The patterns that match none of these modules, nor any around them."""
    paths = {path for name in names for path in _enclosing(name)}
    return [pattern for pattern, _ in rules if not any(fnmatchcase(p, pattern) for p in paths)]


def has_groups(scheme: str | None) -> bool:
    return scheme in SCHEMES and SCHEMES[scheme].group > 0


def dynamic_counterpart(scheme: str) -> str:
    return scheme.replace("sq", "dq")


def _enclosing(name: str) -> Iterator[str]:
    parts = name.split(".")
    return (".".join(parts[:length]) for length in range(len(parts) + 1))


def _literal_length(pattern: str) -> int:
    return sum(character not in "*?" for character in pattern)
