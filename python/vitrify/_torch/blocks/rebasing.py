"""From where one block's values lie to where another's do."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from torch._dynamo.source import NNModuleSource
from torch._guards import ChainedSource, Guard, Source


def bare(source: Any) -> Source:
    """Without the wrappers that only say what kind of module it gives."""
    while isinstance(source, NNModuleSource):
        source = source.base
    found: Source = source
    return found


class Rebasing:
    def __init__(self, roots: Mapping[str, Source]) -> None:
        """By the name of each source that belongs to the first block, that of the other."""
        self.roots = dict(roots)
        self._known: dict[Source, Source] = {}

    def covers(self, source: Source) -> bool:
        return any(root in source.name for root in self.roots)

    def covers_guard(self, guard: Guard) -> bool:
        other = getattr(guard.create_fn, "keywords", {}).get("source_b")
        return self.covers(guard.originating_source) or (other is not None and self.covers(other))

    def source(self, old: Any) -> Source:
        if (new := self._known.get(old)) is None:
            new = self._known[old] = self._rebase(old)
        return new

    def _rebase(self, old: Any) -> Source:
        if not isinstance(old, NNModuleSource) and old.name in self.roots:
            return self.roots[old.name]
        if not (isinstance(old, ChainedSource) and self.covers(old)):
            same: Source = old
            return same
        parts: dict[str, Any] = {"base": self.source(old.base)}
        if isinstance(index := getattr(old, "index", None), Source):
            parts["index"] = self.source(index)
        return dataclasses.replace(old, **parts)

    def guard(self, old: Guard) -> Guard:
        create: Any = old.create_fn
        if "source_b" in getattr(create, "keywords", {}):
            create = functools.partial(
                create.func, source_b=self.source(create.keywords["source_b"])
            )
        return Guard(self.source(old.originating_source), create, user_stack=old.user_stack)
