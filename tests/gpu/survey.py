"""What `make bench-gpu` reports when there is no card. It runs on the stand-in, and times nothing.

Each model is compiled in float16. Two blocks of each distinct kernel are interpreted and held to
the gates. Launches and bytes are counted beside those of Inductor's schedule.
"""

import argparse
import contextlib
import dataclasses
import gc
import json
import math
from collections import Counter
from pathlib import Path
from unittest import mock

import gates
import standin_control
import torch
from torch._inductor import config, ir, scheduler
from torch._inductor.graph import GraphLowering
from torch.utils._pytree import tree_map

from benchmarks import full_size
from vitrify import _core
from vitrify.tools.reports import roofline

GPU = "cuda:0"


def untouched_on_gpu(build):
    """In float16. No page of the weights is ever written, so they are zeros."""
    with torch.device("meta"):
        model, inputs = build()

    def place(x):
        dtype = torch.float16 if x.is_floating_point() else x.dtype
        return torch.empty_like(x, dtype=dtype, device=GPU)

    return model.half().to_empty(device=GPU), tree_map(place, inputs)


def survey_ours(model, inputs, **options):
    options |= {"gpu": "vitrify", "gpu_kernels": "vitrify", "require_full_compilation": True}
    compiled = torch.compile(model, backend="vitrify", fullgraph=True, options=options)
    with standin_control.skipping_kernels():
        compiled(*inputs)
    standin_control.reset_counters()
    with (
        standin_control.surveying(),
        standin_control.sampled_blocks(2),
        standin_control.counting_traffic(),
    ):
        ((plan, sizes, ran),) = _core.time_runs(lambda: compiled(*inputs))
    launches = dict(zip((number for number, *_ in ran), standin_control.launches(), strict=True))
    steps, machine, card = plan.describe(sizes), roofline.of_card(0), _core.open_card(0)
    seconds = {
        number: max(
            machine.compute_seconds(steps[number]),
            machine.memory_seconds(steps[number].bytes, 0, 0),
        )
        for number in launches
    }
    uses = Counter(launch.function for launch in launches.values())
    kernels = []
    for function, number in {launch.function: n for n, launch in launches.items()}.items():
        text = plan.ir(number)
        figures = gates.measure(
            text, plan.assembly(number), launches[number], seconds[number], card
        )
        facts = {"launches": uses[function], "failures": figures.failures(), "ir": text}
        facts["bytes"] = steps[number].bytes
        kernels.append(facts | dataclasses.asdict(figures))
    return {
        "launches": len(launches),
        "bytes": sum(steps[number].bytes for number in launches),
        "estimated_seconds": sum(seconds.values()),
        "kernels": kernels,
    }


class _Scheduled(BaseException):
    """Passes through Dynamo, which would wrap an Exception."""


def _bytes_of(node, graph):
    """Inductor's own count, which leaves out the frozen weights, and those too."""
    weights = {}
    for read in node.read_writes.reads:
        if (tensor := graph.constants.get(read.name)) is not None:
            elements = int(math.prod(read.size)) if hasattr(read, "size") else tensor.numel()
            weights[read.name] = min(elements, tensor.numel()) * tensor.element_size()
    return int(node.get_read_write_buffers_sizes()) + sum(weights.values())


def survey_inductor(model, inputs):
    """With freezing and channels-last. A call of cuBLAS or cuDNN counts as one launch."""
    found = {}

    def count(graph):
        graph._update_scheduler()
        nodes = [
            node
            for node in graph.scheduler.nodes
            if not isinstance(node, scheduler.NopKernelSchedulerNode)
            and not isinstance(node.node, ir.MultiOutput)
        ]
        found["launches"] = len(nodes)
        found["bytes"] = sum(_bytes_of(node, graph) for node in graph.scheduler.nodes)
        raise _Scheduled

    last = torch.channels_last
    inputs = [x.contiguous(memory_format=last) if x.dim() == 4 else x for x in inputs]
    with (
        mock.patch.object(GraphLowering, "compile_to_module", count),
        # Whether to pad is decided by timing.
        config.patch(freezing=True, shape_padding=False, fx_graph_cache=False, compile_threads=1),
        contextlib.suppress(_Scheduled),
    ):
        torch.compile(model.to(memory_format=last), fullgraph=True)(*inputs)
    return found


def _row(name, ours, inductor):
    kernels = ours["kernels"]
    failed = Counter(gate for kernel in kernels for gate in kernel["failures"])
    failing = sum(k["seconds"] * k["launches"] for k in kernels if k["failures"])
    ratio = max(k["main_loop"] / k["tritons_loop"] for k in kernels if k["tritons_loop"])
    cells = (
        f"`{name}`",
        f"{ours['launches']:,}",
        f"{inductor['launches']:,}",
        f"{ours['bytes'] / 1e6:,.0f}",
        f"{inductor['bytes'] / 1e6:,.0f}",
        f"{ours['estimated_seconds'] * 1e3:.2f}",
        f"{ratio:.2f}",
        f"{sum(not k['failures'] for k in kernels)} of {len(kernels)}",
        ", ".join(f"{gate} {count}" for gate, count in failed.most_common())
        + (f" ({failing / ours['estimated_seconds']:.1%} of the estimate)" if failed else ""),
    )
    return f"| {' | '.join(cells)} |"


def main():
    known = full_size.WORKLOADS | full_size.DIFFUSION
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="NAME", help=", ".join(known))
    parser.add_argument("--json", type=Path, default=Path("build/bench-gpu.json"))
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - known.keys():
        parser.error(f"{min(unknown)!r} is unknown; choose from {', '.join(known)}")
    results = {}
    report = {"card": torch.cuda.get_device_name(), "results": results}
    print(f"Counted on the {report['card']}. Nothing was timed.\n")
    print(
        "| model | launches | Inductor's | MB moved | Inductor's | roofline estimate, ms "
        "| worst main loop over Triton's | kernels that pass | gates missed |\n"
        "|---|--:|--:|--:|--:|--:|--:|--:|---|"
    )
    for name in arguments.workloads or known:
        with torch.no_grad():
            workload = untouched_on_gpu(known[name])
            results[name] = {"ours": survey_ours(*workload), "inductor": survey_inductor(*workload)}
        arguments.json.write_text(json.dumps(report, indent=1))
        print(_row(name, **results[name]), flush=True)
        del workload
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
