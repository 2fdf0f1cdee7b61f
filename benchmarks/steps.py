"""Shows where Vitrify's time goes in a workload: one line for each distinct kernel."""

import argparse
import functools
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Callable

import torch

from benchmarks.catalog import MODELS
from vitrify import _core


def _summary(kernel: str) -> str:
    """The skeleton, each loop's role and extent, and the body's operations."""
    skeleton = kernel.partition("\n")[0].partition(",")[0]
    loops = re.findall(r"^  (\w+) i\d+ < ([^,\n]+)", kernel, re.MULTILINE)
    body = re.findall(r"^  %\d+: \w+ = ([a-z_]+)", kernel, re.MULTILINE)
    sizes = " ".join(f"{role[:3]}={size}" for role, size in loops if size != "1")
    return f"{skeleton}: {sizes}: {' '.join(dict.fromkeys(body))}"


def show_steps(call: Callable[[], object], calls: int, lines: int) -> None:
    runs, walls = [], []
    for _ in range(calls):
        start = time.perf_counter()
        runs.append(_core.time_steps(call))
        walls.append(time.perf_counter() - start)
    kernels: dict[tuple[str, int, int], list[float]] = defaultdict(list)
    for same_step in zip(*runs, strict=True):
        kernels[same_step[0][:3]].append(statistics.median(step[3] for step in same_step))

    total = sum(map(sum, kernels.values()))
    print(f"{statistics.median(walls) * 1e3:.2f} ms a call, {total * 1e3:.2f} ms in kernels")
    print("      ms  steps  tasks  GFLOPS  kernel")
    slowest = sorted(kernels.items(), key=lambda item: -sum(item[1]))
    for (kernel, tasks, multiply_adds), times in slowest[:lines]:
        rate = f"{2e-9 * multiply_adds * len(times) / sum(times):.0f}" if multiply_adds else ""
        print(f"{sum(times) * 1e3:8.3f} {len(times):6} {tasks:6} {rate:>7}  {_summary(kernel)}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.steps", description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=MODELS, metavar="workload")
    parser.add_argument("--calls", type=int, default=11, help="each time is their median")
    parser.add_argument("--lines", type=int, default=25, help="how many kernels to show")
    options = parser.parse_args()
    for name in options.workloads:
        model, inputs = MODELS[name]()
        compiled = torch.compile(model, backend="vitrify")
        with torch.no_grad():
            compiled(*inputs)
            print(f"\n{name}: ", end="")
            show_steps(functools.partial(compiled, *inputs), options.calls, options.lines)


if __name__ == "__main__":
    main()
