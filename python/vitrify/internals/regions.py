"""Frees the graphs that Dynamo keeps for a compiled function which nobody can call any more."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import convert_frame, guards

_SHARED = -1
"""The region of the graphs that serve any call of `torch.compile`."""


def drop_graphs_with(compiled: Callable[..., Any]) -> None:
    """Takes what `torch.compile` gave for `isolate_recompiles`, whose graphs serve it alone."""
    region = getattr(compiled, "_isolate_recompiles_id", _SHARED)
    if region != _SHARED and hasattr(guards, "_invalidate_cache_entry"):
        weakref.finalize(compiled, _drop_graphs, region).atexit = False


def _drop_graphs(region: int) -> None:
    """Does as Dynamo does, also from a finalizer, when an object that it has guarded on dies."""
    frames = torch._C._dynamo.eval_frame
    for reference in list(convert_frame.input_codes.seen):
        if (code := reference()) is not None:
            for entry in frames._get_cache_entries_for_region(code, region):
                deleted = guards.DeletedGuardManagerWrapper("its model was dropped")
                frames._invalidate_cache_entry(entry.guard_manager, deleted)
