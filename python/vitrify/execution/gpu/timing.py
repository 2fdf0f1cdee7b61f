"""Times small graphs on a card, on made-up inputs."""

import statistics
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from vitrify import _core, build
from vitrify._torch import cuda
from vitrify.lowering.builder import TORCH_DTYPES

ROUNDS = 5
SWEEP_BYTES = 128 << 20
"""More than any card's L2 cache, in which a model's other layers would leave no weight."""
SWEEPS = 32
"""They keep the card busy while the host queues the work, whose time then has no gap in it. One
takes an H100 40 microseconds, and queueing a kernel of PyTorch's may take the host 700."""


def setting(device: torch.device) -> str:
    """All that a timing depends on, but for what is timed."""
    name, driver = torch.cuda.get_device_name(device), _core.driver_version()
    return f"{build.IDENTITY} {torch.__version__} {name} {driver} {cuda.tf32()}"


def made_up_inputs(graph: _core.Graph, device: torch.device) -> list[Tensor]:
    """Random, with the user's generators left alone."""
    generator = torch.Generator(device).manual_seed(0)
    return [
        torch.empty_strided(shape, strides, dtype=TORCH_DTYPES[dtype], device=device).uniform_(
            -1, 1, generator=generator
        )
        for dtype, shape, strides in _core.input_layouts(graph)
    ]


def time_steps(calls: Sequence[Callable[[], object]], device: torch.device) -> list[list[float]]:
    """The median seconds of each step of each call. The calls take turns."""
    sweep = torch.empty(SWEEP_BYTES, dtype=torch.uint8, device=device)

    def once(call: Callable[[], object]) -> list[float]:
        for _ in range(SWEEPS):
            sweep.zero_()
        return [seconds for _, _, steps in _core.time_runs(call) for _, _, seconds in steps]

    rounds = [list(map(once, calls)) for _ in range(ROUNDS)]
    return [
        list(map(statistics.median, zip(*own, strict=True))) for own in zip(*rounds, strict=True)
    ]
