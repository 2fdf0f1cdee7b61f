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
from vitrify.execution import offload
from vitrify.execution.gpu import host, race
from vitrify.lowering import devices, layouts
from vitrify.lowering.builder import TORCH_DTYPES
from vitrify.options import Options
from vitrify.records import RaceRecord


@dataclass(frozen=True)
class Program:
    compiled: _core.Compiled
    races: Sequence[RaceRecord] = ()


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
        card = host.target(device, flags)
        target = (
            device,
            flags,
            card.multiprocessors,
            card.shared_bytes,
            card.capability,
            card.driver,
            card.pinned_tile,
            card.pinned_parts,
        )
        referee = None
        if options.gpu_kernels != "vitrify":
            referee = race.Referee(device, options.gpu_kernels, lambda x: load_alone(x, device))
        found = _find_or_compile(own, options, log, (target, options.gpu_kernels), card, referee)
        held.append(found[0])
        return found

    first = tf32()
    program, reused = find(first, {})

    def specialize(flags: int, leads: Mapping[int, int]) -> _core.Compiled:
        return (find(flags, leads)[0] if leads or flags != first else program).compiled

    services = host.Host(device, bool(options.offload_weights))
    runner = _core.CudaRunner(graph, device.index, on_host, TORCH_DTYPES, services, specialize)
    return Loaded(runner.run, program, reused)


def load_alone(graph: _core.Graph, device: torch.device) -> Callable[..., list[Tensor]]:
    """A graph that is only there to be timed or checked."""
    return load(graph, Options(gpu_kernels="vitrify"), Log(False), device).run


def _find_or_compile(
    graph: _core.Graph,
    options: Options,
    log: Log,
    target: Hashable,
    card: _core.CudaTarget | None = None,
    referee: race.Referee | None = None,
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
    compiled = _core.compile(graph, *settings, observer, card, identity, referee)
    program = _programs[key] = Program(compiled, referee.records if referee else ())
    return program, False
