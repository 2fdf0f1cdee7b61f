"""Times models on a GPU, in eager, under Vitrify and its schemes, and in Inductor's modes.

Each model's results are written as JSON as soon as they are known, and each answer is checked
against eager's.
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
from torch._inductor import config

import vitrify
from benchmarks import catalog, full_size
from benchmarks.workloads import Workload

Engine = Callable[[nn.Module], Callable[..., Tensor]]


def _vitrify(model: nn.Module, scheme: str | None = None) -> Callable[..., Tensor]:
    options = {"gpu": "vitrify", "require_full_compilation": True, "quantization": scheme}
    return vitrify.compile(model, **options)


def _inductor(model: nn.Module, mode: str) -> Callable[..., Tensor]:
    compiled = torch.compile(model.to(memory_format=torch.channels_last), mode=mode)
    frozen: Callable[..., Tensor] = config.patch(freezing=True)(compiled)
    return frozen


SCHEMES = ("int8dq", "fp8dq", "int8wo", "fp8wo", "fp6", "int4wo")
MODES = ("default", "reduce-overhead", "max-autotune")
ENGINES: dict[str, Engine] = {
    "eager": lambda model: model,
    "vitrify": _vitrify,
    **{scheme: functools.partial(_vitrify, scheme=scheme) for scheme in SCHEMES},
    **{mode: functools.partial(_inductor, mode=mode) for mode in MODES},
}
"""Inductor comes last, since it leaves the model channels-last."""

TOLERANCE = 2e-2
"""Of the error's norm over the result's. Both sides round to float16 after each of many layers."""
WARM_CALLS = 3
"""Both compilers record their CUDA graphs within so many."""
TIMED_SECONDS = 0.5
MOST_CALLS = 200


def _seconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def _measure(call: Callable[[], Tensor], expected: Tensor) -> dict[str, Any]:
    first = _seconds(call)
    for _ in range(WARM_CALLS):
        call()
    error = float((call().float() - expected).norm() / expected.norm())
    times = [_seconds(call)]
    while sum(times) < TIMED_SECONDS and len(times) < MOST_CALLS:
        times.append(_seconds(call))
    return {
        "first_call_seconds": first,
        "seconds": statistics.median(times),
        "calls": len(times),
        "relative_error": error,
    }


def _run(build: Callable[[], Workload], engines: list[str]) -> dict[str, dict[str, Any]]:
    with torch.device("cuda"):
        model, given = build()
    model = model.to("cuda", torch.float16)
    inputs = [(x.half() if x.is_floating_point() else x).cuda() for x in given]
    expected = model(*inputs).float()
    results = {}
    for engine in engines:
        torch.compiler.reset()
        vitrify.restore(model)
        try:
            results[engine] = _measure(functools.partial(ENGINES[engine](model), *inputs), expected)
        except Exception as error:  # One engine's failure must not cost the others' figures.
            results[engine] = {"failure": f"{type(error).__name__}: {error}"}
    return results


def _is_right(result: dict[str, Any]) -> bool:
    return "failure" not in result and result["relative_error"] <= TOLERANCE


def _line(engine: str, results: dict[str, dict[str, Any]]) -> str:
    result, ours = results[engine], results.get("vitrify", {})
    if "failure" in result:
        return str(result["failure"])
    ratio = f" ({result['seconds'] / ours['seconds']:.2f} of ours)" if "seconds" in ours else ""
    verdict = "" if engine in SCHEMES or _is_right(result) else " (WRONG)"
    return (
        f"{result['seconds'] * 1e3:9.3f} ms{ratio}, "
        f"first call {result['first_call_seconds']:5.1f} s, "
        f"error {result['relative_error']:.1e}{verdict}"
    )


def main() -> None:
    every = full_size.WORKLOADS | full_size.DIFFUSION
    usual = every if importlib.util.find_spec("diffusers") else full_size.WORKLOADS
    known = every | {"two_layers": catalog.MODELS["two_layers"]}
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
            results[name] = _run(known[name], [x for x in ENGINES if x in arguments.engines])
        arguments.json.write_text(json.dumps(report, indent=1))
        for engine in results[name]:
            print(f"{name:14}{engine:16}{_line(engine, results[name])}", flush=True)
    if not all(_is_right(each["vitrify"]) for each in results.values() if "vitrify" in each):
        raise SystemExit("Vitrify failed, or gave a wrong answer.")


if __name__ == "__main__":
    main()
