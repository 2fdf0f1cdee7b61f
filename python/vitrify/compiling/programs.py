"""From one of the core's graphs to a function on tensors."""

import hashlib
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from vitrify import _core, internals
from vitrify.compiling import layouts, offload
from vitrify.compiling.builder import TORCH_DTYPES
from vitrify.debug import Log
from vitrify.options import Options


@dataclass(frozen=True)
class Program:
    compiled: _core.Compiled


@dataclass(frozen=True)
class Loaded:
    run: Callable[..., list[Tensor]]
    program: Program
    reused: bool
    """Whether an identical graph had been compiled already."""


_programs: weakref.WeakValueDictionary[Hashable, Program] = weakref.WeakValueDictionary()
"""Identical graphs share a program, for as long as any of them lives."""


def load(graph: _core.Graph, options: Options, log: Log) -> Loaded:
    digest = hashlib.sha256(str(graph).encode()).digest()
    settings = (
        options.freeze,
        options.extra_weight_memory,
        options.disabled_passes,
        _core.threads_beside_pytorch(torch.get_num_threads()) if options.max_autotune else 0,
        "bfloat16" in options.enabled_precisions,
    )
    key = digest, _core.host_isa(), *settings
    observer = log.observer()
    program = None if observer else _programs.get(key)
    reused = program is not None
    if program is None:
        compiled = _core.compile(graph, *settings, observer)
        program = _programs[key] = Program(compiled)

    runner = _core.Runner(
        graph,
        program.compiled,
        dtypes=TORCH_DTYPES,
        allocate=internals.allocate,
        conform=layouts.conform,
        count_threads=torch.get_num_threads,
        watch=offload.watcher(options.offload_weights),
    )
    return Loaded(runner.run, program, reused)
