"""From one of the core's graphs to a function on tensors."""

import hashlib
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vitrify import _core, _torch, build
from vitrify._torch import snapshots  # noqa: F401 - it lets runners bind weights
from vitrify._torch.cuda import tf32
from vitrify.debug import Log
from vitrify.execution import cuda, offload
from vitrify.lowering import devices, layouts
from vitrify.lowering.builder import TORCH_DTYPES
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


def load(
    graph: _core.Graph,
    options: Options,
    log: Log,
    device: torch.device = devices.CPU,
    on_host: Sequence[int] = (),
) -> Loaded:
    """On a GPU, the inputs at `on_host` are scalars on the CPU."""
    if device != devices.CPU:
        return _load_on_gpu(graph, options, log, device, on_host)
    program, reused = _find_or_compile(graph, options, log, _core.host_isa())
    runner = _core.Runner(
        graph,
        program.compiled,
        dtypes=TORCH_DTYPES,
        allocate=_torch.allocate,
        conform=layouts.conform,
        count_threads=torch.get_num_threads,
        watch=offload.watcher(options.offload_weights),
    )
    return Loaded(runner.run, program, reused)


def _load_on_gpu(
    graph: _core.Graph, options: Options, log: Log, device: torch.device, on_host: Sequence[int]
) -> Loaded:
    """Dynamo guards neither cuDNN's TF32 flag nor where a weight starts, so each call does."""
    held = []

    def find(flags: int, leads: Mapping[int, int]) -> tuple[Program, bool]:
        own = _core.with_unaligned_inputs(graph, leads) if leads else graph
        card = cuda.target(device, flags)
        target = device, flags, card.multiprocessors, card.shared_bytes
        found = _find_or_compile(own, options, log, target, card)
        held.append(found[0])
        return found

    first = tf32()
    program, reused = find(first, {})

    def specialize(flags: int, leads: Mapping[int, int]) -> _core.Compiled:
        return (find(flags, leads)[0] if leads or flags != first else program).compiled

    host = cuda.Host(device)
    runner = _core.CudaRunner(graph, device.index, on_host, TORCH_DTYPES, host, specialize)
    return Loaded(runner.run, program, reused)


def _find_or_compile(
    graph: _core.Graph,
    options: Options,
    log: Log,
    target: Hashable,
    card: _core.CudaTarget | None = None,
) -> tuple[Program, bool]:
    digest = hashlib.sha256(str(graph).encode()).digest()
    settings = (
        options.freeze,
        options.extra_weight_memory,
        options.disabled_passes,
        _core.threads_beside_pytorch(torch.get_num_threads()) if options.max_autotune else 0,
        "bfloat16" in options.enabled_precisions,
        options.quantize_attention,
    )
    key = digest, target, *settings
    observer = log.observer()
    if not observer and (known := _programs.get(key)) is not None:
        return known, True
    # Tuning may choose other kernels in another process.
    identity = None if options.max_autotune else f"kernels {build.IDENTITY} {key}"
    program = _programs[key] = Program(_core.compile(graph, *settings, observer, card, identity))
    return program, False
