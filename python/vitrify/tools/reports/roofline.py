"""The most that this machine can compute and read, and so the least time that a kernel can take."""

import functools
import platform
from dataclasses import dataclass
from pathlib import Path

from vitrify import _core

_PRIVATE_BLOCKS = (16 << 10, 128 << 10)
"""For each thread: within any core's first and second cache."""

_SHARED_BLOCKS = (4 << 20, 16 << 20, 64 << 20, 256 << 20)
"""From within any last cache to beyond nearly all."""

_CARD_FLOPS = {
    80: (128, 2048),
    86: (256, 1024),
    90: (256, 4096),
    100: (256, 8192),
    120: (256, 1024),
}
"""From each capability on, a multiprocessor's operations in a cycle, as NVIDIA publishes them: in
float32, and on the tensor cores in 16 bits. GeForce cards may reach only half of the latter."""

_TENSOR_SHARES = {"tf32": 0.5, "float16": 1, "bfloat16": 1, "int8": 2, "uint8": 2, "fp8": 2}


@dataclass(frozen=True)
class Roofline:
    processor: str
    isa: str
    threads: int
    gflops: float
    """In float32."""
    bandwidths: tuple[tuple[int, float], ...]
    """Sizes of blocks, ascending, each with the GB/s at which it is read again and again."""
    tensor_gflops: float | None = None
    """Of a GPU's dense products in 16 bits."""

    @property
    def peak_gflops(self) -> float:
        return self.tensor_gflops or self.gflops

    @property
    def gb_per_second(self) -> float:
        """From main memory."""
        return self.bandwidths[-1][1]

    def bandwidth(self, footprint: float) -> float:
        """The most GB/s that can be hoped for, given the bytes that must stay in the caches."""
        reached = sum(size <= footprint for size, _ in self.bandwidths)
        return max(rate for _, rate in self.bandwidths[max(reached - 1, 0) :])

    def compute_seconds(self, step: _core.StepDescription) -> float:
        """A GPU's products take the rate of the tensor cores, for their precision."""
        is_product = "mma" in step.algorithm or "PyTorch" in step.algorithm
        share = _TENSOR_SHARES.get(step.precision) if is_product else None
        if self.tensor_gflops is None or share is None:
            return step.flops / self.gflops / 1e9
        return step.flops / (self.tensor_gflops * share * (1 + ("mma.sp" in step.algorithm))) / 1e9

    def memory_seconds(self, size: int, weights: int, all_weights: float) -> float:
        """`weights` of the `size` bytes come from wherever `all_weights` bytes fit.

        All of a model's other weights are read between two reads of one. The rest of a kernel's
        data may still be in a cache, if the kernel's own bytes fit there.
        """
        seconds = weights / self.bandwidth(all_weights) + (size - weights) / self.bandwidth(size)
        return seconds / 1e9


def processor() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def of_card(ordinal: int) -> Roofline:
    """From its clocks, and not measured."""
    card = _core.find_cards()[ordinal]
    capability, units = card.target.capability, card.target.multiprocessors
    flops = _CARD_FLOPS[max(each for each in _CARD_FLOPS if each <= capability)]
    plain, tensor = (each * units * card.hertz / 1e9 for each in flops)
    return Roofline(
        card.name, f"sm_{capability}", units, plain, ((0, card.bytes_per_second / 1e9),), tensor
    )


def measure(threads: int) -> Roofline:
    """Once in each process, for each number of threads."""
    return _measure(_core.host_isa(), threads)


@functools.cache
def _measure(isa: str, threads: int) -> Roofline:
    sizes = sorted({*(size * threads for size in _PRIVATE_BLOCKS), *_SHARED_BLOCKS})
    bandwidths = tuple((size, _core.measure_bandwidth(threads, size) / 1e9) for size in sizes)
    return Roofline(processor(), isa, threads, _core.measure_peak_flops(threads) / 1e9, bandwidths)
