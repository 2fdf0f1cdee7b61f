"""Frees graphs that Dynamo would keep."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import convert_frame, guards

_SHARED = -1
"""The region of the graphs that serve any call of `torch.compile`."""


def drop_graphs_with(compiled: Callable[..., Any]) -> None:
    """Under `isolate_recompiles`, graphs serve one result of `torch.compile`, and die with it."""
    region = getattr(compiled, "_isolate_recompiles_id", _SHARED)
    if region != _SHARED and hasattr(guards, "_invalidate_cache_entry"):
        weakref.finalize(compiled, _drop_graphs, region).atexit = False


def _drop_graphs(region: int) -> None:
    """Does as Dynamo does, also from a finalizer, when an object that it has guarded on dies."""
    frames = torch._C._dynamo.eval_frame
    for reference in list(convert_frame.input_codes.seen):
        if (code := reference()) is not None:
            for entry in frames._get_cache_entries_for_region(code, region):
                manager = entry.guard_manager
                deleted = guards.DeletedGuardManagerWrapper("its model was dropped")
                if frames._invalidate_cache_entry(manager, deleted):
                    # Dynamo's finalizers on classes hold the manager for good, so it is emptied.
                    vars(manager).clear()
                    guards.GuardManagerWrapper.__init__(manager)
