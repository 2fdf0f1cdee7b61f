"""Some blocks of every kernel of steps that would take the interpreter an hour.

The whole step runs once on sampled blocks, which checks their accesses against the real buffers.
Then each distinct kernel runs on made-up numbers, and what those blocks write is held to its IR.
"""

import dataclasses
import math
import re

import gates
import pytest
import standin_control
import torch
from gpu_checks import GPU, compile_on_gpu
from kernel_reference import Kernel, index
from means import driver_api
from survey import survey_inductor, survey_ours, untouched_on_gpu

from benchmarks import full_size
from benchmarks.workloads import Call
from vitrify import _core

pytestmark = [pytest.mark.standin, pytest.mark.usefixtures("no_gradients")]

BLOCKS = 4
CANDIDATES = 1 << 18
"""Random points, among which some fall in those blocks."""
POINTS = 48
POOL = 5 << 27
"""Elements, which is more than any tensor of these steps has."""
MARGIN = 1 << 21
TOLERANCE = 4e-3
"""Four roundings of float16, over the largest of the results."""


class Pools:
    """Random numbers, at a different place in which each slot points."""

    def __init__(self):
        self._pools = {}

    def tensor(self, dtype, is_signed, slot):
        if (dtype, is_signed) not in self._pools:
            # The period is a prime, so no stride hides behind it.
            pattern = torch.randn(1000003) / 2 if is_signed else torch.rand(1000003) + 0.75
            pool = torch.empty(POOL, dtype=dtype, device=GPU)
            view = standin_control.host_view(pool, writes=True)
            for part in view.split(len(pattern)):
                part.copy_(pattern[: len(part)])
            self._pools[dtype, is_signed] = pool
        return self._pools[dtype, is_signed][MARGIN + 4096 * slot :]


def moved_map(encoded, distance):
    """The stand-in's tensor maps start with their address."""
    return (int.from_bytes(encoded[:8], "little") + distance).to_bytes(8, "little") + encoded[8:]


def tile_count(kernel):
    """With so many blocks, each takes one tile, and the last block has the last."""
    height, width = map(int, re.search(r"(\d+) x (\d+)", kernel.title).groups())
    lengths = {"parallel": 1, "row": height, "column": width >> len(kernel.named("reduced"))}
    loops = kernel.loops.values()
    return math.prod(-(-extent // lengths[role]) for role, extent in loops if role in lengths)


def check_blocks(text, ptx, launch, pools):
    kernel = Kernel(text)
    sizes = {name: extent for name, (_, extent) in kernel.loops.items()}
    # The body may take roots and reciprocals of what it loads.
    slots = {
        a.slot: pools.tensor(a.dtype, a in kernel.operands, a.slot)
        for a in kernel.loads + kernel.operands
    }
    points = {name: torch.randint(extent, (CANDIDATES,)) for name, extent in sizes.items()}
    for name, extent in sizes.items():
        points[name][:2] = torch.tensor([0, extent - 1])
    for access, _ in kernel.stores:
        slots[access.slot] = torch.empty(POOL // 2, dtype=access.dtype, device=GPU)[MARGIN:]

    def memory(access, offset):
        view = standin_control.host_view(slots[access.slot])
        return view.as_strided((len(view) + MARGIN,), (1,), view.storage_offset() - MARGIN)[
            offset + MARGIN
        ]

    compiled = driver_api.Kernel(ptx)
    compiled.allow_shared_bytes(launch.shared_bytes)
    standin_control.mark()
    arguments = [slots[slot] for slot in range(len(slots))]
    maps = [
        moved_map(encoded, slots[slot].data_ptr() - launch.slots[slot])
        for encoded, slot in zip(launch.maps, (a.slot for a in kernel.operands[-2:]), strict=False)
    ]
    compiled.run(
        *arguments,
        0,
        0,
        0,
        *maps,
        grid=(tile_count(kernel),) if maps else launch.grid,
        threads=launch.block[0],
        shared_bytes=launch.shared_bytes,
    )
    for access, value in kernel.stores:
        offsets = index(access.offset, points).expand(CANDIDATES)
        low, high = int(offsets.min()), int(offsets.max())
        span = slots[access.slot].as_strided((high - low + 1,), (1,), MARGIN + low)
        written = standin_control.written_mask(span)[offsets - low].nonzero().flatten()
        assert len(written) >= 2 and written[:2].tolist() == [0, 1], text
        chosen = {name: each[written[:POINTS]] for name, each in points.items()}
        expected = kernel.value(value, chosen, memory).double().flatten()
        actual = memory(access, offsets[written[:POINTS]]).double()
        assert expected.isfinite().all(), text
        assert (actual - expected).abs().max() <= TOLERANCE * expected.abs().max(), text


def check_step(model, inputs):
    """Gives the numbers of launches and of distinct kernels."""
    compiled, pools = compile_on_gpu(model), Pools()
    with standin_control.sampled_blocks(2):
        compiled(*inputs)
        torch.cuda.synchronize()
    standin_control.reset_counters()
    with standin_control.skipping_kernels():
        ((plan, _, steps),) = _core.time_runs(lambda: compiled(*inputs))
    launches = dict(zip((number for number, *_ in steps), standin_control.launches(), strict=True))
    distinct = {plan.ir(number): number for number in launches}
    with standin_control.sampled_blocks(BLOCKS):
        for text, number in distinct.items():
            check_blocks(text, plan.assembly(number), launches[number], pools)
    return len(launches), len(distinct)


@pytest.mark.slow
@pytest.mark.parametrize("name", full_size.DIFFUSION)
def test_sampled_blocks_of_every_kernel(name, record_property):
    launches, kernels = check_step(*untouched_on_gpu(full_size.DIFFUSION[name]))
    record_property("launches", launches)
    record_property("kernels", kernels)
    assert kernels > 10


@pytest.mark.parametrize("channels", [8, 64])
def test_the_comparison_passes_a_right_kernel_and_fails_a_wrong_one(channels):
    def layer():
        return torch.nn.Sequential(torch.nn.Conv2d(channels, 64, 3, padding=1)), (
            torch.rand(1, channels, 32, 32),
        )

    model, inputs = untouched_on_gpu(layer)
    compiled, pools = compile_on_gpu(model), Pools()
    with standin_control.sampled_blocks(BLOCKS):
        ((plan, _, steps),) = _core.time_runs(lambda: compiled(*inputs))
        text, ptx = plan.ir(steps[-1][0]), plan.assembly(steps[-1][0])
        launch = standin_control.launches()[-1]
        check_blocks(text, ptx, launch, pools)
        with pytest.raises(AssertionError):
            check_blocks(text.replace("= add", "= sub"), ptx, launch, pools)


def attention(_, x):
    return torch.nn.functional.scaled_dot_product_attention(x, x, x)


def geglu(layer, x):
    values, gate = layer(x).chunk(2, -1)
    return values * torch.nn.functional.gelu(gate)


LAYERS = {
    "gated": lambda: (Call(torch.nn.Linear(640, 5120), geglu), (torch.rand(8192, 640),)),
    "convolution": lambda: (
        torch.nn.Sequential(
            torch.nn.Conv2d(256, 256, 3, padding=1), torch.nn.BatchNorm2d(256)
        ).eval(),
        (torch.rand(8, 256, 64, 64).contiguous(memory_format=torch.channels_last),),
    ),
    "attention": lambda: (Call(torch.nn.Identity(), attention), (torch.rand(2, 20, 1024, 64),)),
}


@pytest.mark.caching
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("name", LAYERS)
def test_a_large_layer_is_one_kernel_that_passes_the_gates(name, capability, plan_for):
    plan_for(capability)
    (kernel,) = survey_ours(*untouched_on_gpu(LAYERS[name]))["kernels"]
    assert kernel["seconds"] > gates.LAUNCH_SECONDS and kernel["tritons_loop"]
    assert kernel["failures"] == []
    figures = gates.Figures(*(kernel[each.name] for each in dataclasses.fields(gates.Figures)))
    slow = dataclasses.replace(figures, main_loop=2 * figures.tritons_loop, used=0.5)
    assert slow.failures() == ["sectors", "main loop"]


@pytest.mark.caching
def test_inductors_bytes_include_its_frozen_weights():
    counts = survey_inductor(*untouched_on_gpu(LAYERS["gated"]))
    weights, given, between, result = 5120 * 641, 8192 * 640, 8192 * 5120, 8192 * 2560
    assert counts == {"launches": 2, "bytes": 2 * (weights + given + 2 * between + result)}
