"""Times models on a GPU, in eager, under Inductor and under Vitrify, and writes JSON.

Each result is written as soon as it is known, and each answer is checked against eager's.
"""

import argparse
import functools
import importlib.util
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import catalog, full_size
from benchmarks.workloads import Workload

Engine = Callable[[nn.Module], Callable[..., Tensor]]

ENGINES: dict[str, Engine] = {
    "eager": lambda model: model,
    "vitrify": lambda model: torch.compile(
        model, backend="vitrify", options={"gpu": "vitrify", "require_full_compilation": True}
    ),
    "inductor": lambda model: torch.compile(model),
}

TOLERANCE = 2e-2
"""Of the error's norm over the result's. Both sides round to float16 after each of many layers."""
TIMED_SECONDS = 0.5
MOST_CALLS = 200


def _batched(name: str, batch: int) -> Workload:
    model, inputs = catalog.MODELS[name]()
    return model, tuple(torch.cat([x] * batch) for x in inputs)


def _made_on_gpu(build: Callable[[], Workload]) -> Workload:
    with torch.device("cuda"):
        return build()


WORKLOADS: dict[str, Callable[[], Workload]] = {
    name: catalog.MODELS[name] for name in ("two_layers", "resnet50", "bert")
} | {
    "resnet50_64": functools.partial(_batched, "resnet50", 64),
    "bert_64": functools.partial(_batched, "bert", 64),
    "vit_64": functools.partial(_batched, "vit", 64),
    "llm_token": catalog.MODELS["llm_token"],
}
DIFFUSION: dict[str, Callable[[], Workload]] = {
    "sd_unet": catalog.MODELS["sd_unet"],
    "sd_vae": catalog.MODELS["sd_vae"],
    "pixart_sigma": functools.partial(_made_on_gpu, full_size.pixart_sigma),
    "sdxl": functools.partial(_made_on_gpu, full_size.sdxl),
}


def _seconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def _measure(call: Callable[[], Tensor], expected: Tensor) -> dict[str, Any]:
    first = _seconds(call)
    error = float((call().float() - expected).norm() / expected.norm())
    times = [_seconds(call)]
    while sum(times) < TIMED_SECONDS and len(times) < MOST_CALLS:
        times.append(_seconds(call))
    return {
        "first_call_seconds": first,
        "seconds": statistics.median(times),
        "calls": len(times),
        "relative_error": error,
        "is_right": error <= TOLERANCE,
    }


def _run(build: Callable[[], Workload], engines: list[str]) -> dict[str, dict[str, Any]]:
    model, given = build()
    model = model.to("cuda", torch.float16)
    inputs = [(x.half() if x.is_floating_point() else x).cuda() for x in given]
    expected = model(*inputs).float()
    results = {}
    for engine in engines:
        torch.compiler.reset()
        try:
            results[engine] = _measure(functools.partial(ENGINES[engine](model), *inputs), expected)
        except Exception as error:  # One engine's failure must not cost the others' figures.
            results[engine] = {"is_right": False, "failure": f"{type(error).__name__}: {error}"}
    return results


def main() -> None:
    known = WORKLOADS | DIFFUSION
    usual = known if importlib.util.find_spec("diffusers") else WORKLOADS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="NAME", help=", ".join(known))
    parser.add_argument("--engines", nargs="+", choices=list(ENGINES), default=list(ENGINES))
    parser.add_argument("--json", type=Path, default=Path("build/bench-gpu.json"))
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - known.keys():
        parser.error(f"{min(unknown)!r} is unknown; choose from {', '.join(known)}")
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")

    results: dict[str, Any] = {}
    report = {"card": torch.cuda.get_device_name(), "torch": torch.__version__, "results": results}
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    for name in arguments.workloads or usual:
        with torch.no_grad():
            results[name] = _run(known[name], arguments.engines)
        arguments.json.write_text(json.dumps(report, indent=1))
        for engine, result in results[name].items():
            outcome = result.get("failure") or (
                f"{result['seconds'] * 1e3:9.3f} ms, "
                f"first call {result['first_call_seconds']:5.1f} s, "
                f"error {result['relative_error']:.1e}{'' if result['is_right'] else ' (WRONG)'}"
            )
            print(f"{name:14}{engine:10}{outcome}", flush=True)
    if not all(each["vitrify"]["is_right"] for each in results.values() if "vitrify" in each):
        raise SystemExit("Vitrify failed, or gave a wrong answer.")


if __name__ == "__main__":
    main()
