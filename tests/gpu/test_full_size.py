"""Some blocks of every kernel of steps that would take the interpreter an hour.

The whole step runs once on sampled blocks, which checks their accesses against the real buffers.
Then each distinct kernel runs on made-up numbers, and what those blocks write is held to its IR.
"""

import pytest
import standin_control
import torch
from gpu_checks import GPU, compile_on_gpu
from kernel_reference import Kernel, index
from means import driver_api
from torch.utils._pytree import tree_map

from benchmarks import full_size
from vitrify import _core

pytestmark = [pytest.mark.standin, pytest.mark.usefixtures("no_gradients")]

BLOCKS = 4
CANDIDATES = 1 << 18
"""Random points, among which some fall in those blocks."""
POINTS = 48
POOL = 1 << 27
"""Elements, which is more than any activation of these steps has."""
OPERAND_POOL = 3 << 27
"""SDXL's keys and values for the prompt all come from one joined weight."""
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
            pool = torch.empty(OPERAND_POOL if is_signed else POOL, dtype=dtype, device=GPU)
            view = standin_control.host_view(pool, writes=True)
            for part in view.split(len(pattern)):
                part.copy_(pattern[: len(part)])
            self._pools[dtype, is_signed] = pool
        return self._pools[dtype, is_signed][MARGIN + 4096 * slot :]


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
    compiled.run(
        *arguments,
        0,
        0,
        0,
        grid=launch.grid,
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


def untouched_on_gpu(build):
    """In float16. No page of the weights is ever written."""
    with torch.device("meta"):
        model, inputs = build()

    def place(x):
        dtype = torch.float16 if x.is_floating_point() else x.dtype
        return torch.empty(x.shape, dtype=dtype, device=GPU)

    return model.half().to_empty(device=GPU), tree_map(place, inputs)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pixart_sigma", "sdxl"])
def test_sampled_blocks_of_every_kernel(name, record_property):
    launches, kernels = check_step(*untouched_on_gpu(getattr(full_size, name)))
    record_property("launches", launches)
    record_property("kernels", kernels)
    assert kernels > 10


def test_the_comparison_passes_a_right_kernel_and_fails_a_wrong_one():
    def layer():
        return torch.nn.Sequential(torch.nn.Conv2d(8, 64, 3, padding=1)), (
            torch.rand(1, 8, 32, 32),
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
