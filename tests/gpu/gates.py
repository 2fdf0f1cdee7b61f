"""What can be told of a kernel's speed with no card, and the least that each figure may be."""

import functools
import math
import re
from dataclasses import dataclass

import machine_code
import standin_control
import torch
from means import triton_kernels

MULTIPROCESSOR = {"registers": 65536, "warps": 64, "blocks": 32}
"""Of an A100 or an H100, which also keep 1 KiB of shared memory for each block."""

LAUNCH_SECONDS = 2e-6
"""A kernel whose work takes less is bound by its launch, however it reads and fills the card."""

LEAST_WARPS = {True: 8, False: 16}
"""On a multiprocessor, with matrix instructions (CUTLASS's large tiles have 8) and without."""
LEAST_WIDE = 0.8
LEAST_USED = 0.8
LEAST_FILLED = 0.7
MOST_OVER_TRITON = 1.25


@dataclass(frozen=True)
class Figures:
    seconds: float
    """An estimate, from the roofline."""
    spilled_bytes: int
    is_serialized: bool
    multiplies: bool
    warps: int
    """That fit on a multiprocessor."""
    wide: float
    """The share of its global bytes that move 16 at a time."""
    used: float
    """The bytes that it asks for, over those of the sectors that hold them."""
    bank_conflicts: int
    filled: float
    """The share of multiprocessors that get a block."""
    main_loop: int
    tritons_loop: int | None

    def failures(self) -> list[str]:
        is_long = self.seconds > LAUNCH_SECONDS
        checks = {
            "spills": self.spilled_bytes or self.is_serialized,
            "occupancy": is_long and self.warps < LEAST_WARPS[self.multiplies],
            "16-byte accesses": is_long and self.wide < LEAST_WIDE,
            "sectors": is_long and self.used < LEAST_USED,
            "bank conflicts": self.bank_conflicts,
            "grid": is_long and self.filled < LEAST_FILLED,
            "main loop": self.tritons_loop
            and self.main_loop > MOST_OVER_TRITON * self.tritons_loop,
        }
        return [name for name, fails in checks.items() if fails]


def measure(ir, ptx, launch, seconds, card) -> Figures:
    """The launch has run under `surveying` and `counting_traffic`."""
    code, counts = machine_code.assemble(ptx, card.capability), standin_control.counters(launch)
    warps, moved = launch.block[0] // 32, sum(counts.global_bytes.values())
    blocks = min(
        MULTIPROCESSOR["blocks"],
        MULTIPROCESSOR["warps"] // warps,
        MULTIPROCESSOR["registers"] // (-(-code.registers // 8) * 8 * 32 * warps),
        (card.shared_bytes + 1024) // (launch.shared_bytes + 1024),
    )
    return Figures(
        seconds,
        code.spilled_bytes,
        code.is_serialized,
        counts.matrix_instructions > 0,
        blocks * warps,
        counts.global_bytes[16] / moved,
        moved / (32 * counts.global_sectors),
        counts.bank_conflicts,
        min(1, launch.grid[0] * launch.grid[1] * launch.grid[2] / card.multiprocessors),
        code.main_loop.total(),
        tritons_loop(ir, warps, card.capability) if code.main_loop else None,
    )


def tritons_loop(ir, warps, capability):
    """The instructions of Triton's main loop for the same work in float16, with the same kind of
    matrix instruction. Its tiles are powers of two, so it gets the least that covers ours."""
    title = ir.partition("\n")[0]
    height, width = (_covering(int(n)) for n in re.search(r"(\d+) x (\d+)", title).groups())
    capability = capability if "wgmma" in title else 80
    if "in bulk" in title:
        # Triton has no warps that only copy, and no more stages than pay.
        warps = min(height // 16, 8)
    if keys := re.search(r"(\d+) keys", title):
        head = _covering(int(re.search(r"depth i\d+ < (\d+)", ir)[1]))
        tile = {"height": height, "head": head, "keys": _covering(int(keys[1]))}
        return _compiled(capability, "flash", warps, 2, **tile)
    stages, chunks = map(int, re.search(r"(\d+) slices of (\d+) chunks", title).groups())
    stages = min(stages, 4) if "in bulk" in title else stages
    tile = {"height": height, "width": width, "step": 8 * chunks}
    depths = map(int, re.findall(r"depth i\d+ < (\d+)", ir))
    if "in bulk" in title and math.prod(depths) <= tile["step"]:
        return None  # One slice takes no loop, and the loop over tiles holds the epilogue.
    if "zero unless" in ir:
        return _compiled(capability, "convolution", warps, stages, **tile)
    return _compiled(capability, "linear", warps, stages, **tile, doubles=False)


def _covering(size):
    return 1 << (size - 1).bit_length()


@functools.cache
def _compiled(capability, name, warps, stages, **tile):
    half = torch.float16
    types = {
        "linear": [half, half, torch.float32, *[int] * 3],
        "convolution": [half, half, torch.float32, *[int] * 5],
        "flash": [half] * 4 + [int],
    }[name]
    ptx = triton_kernels.compile_for(capability, name, types, tile, warps, stages).asm["ptx"]
    return machine_code.assemble(ptx, capability).main_loop.total()
