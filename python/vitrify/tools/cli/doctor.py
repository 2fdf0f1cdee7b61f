"""Prints the processor, GPUs, threads, versions and cache, for a bug report.

The exit status is 1 if a small function does not compile, or gives a wrong answer.
"""

import argparse
import os
import platform
from collections.abc import Callable
from importlib import metadata
from typing import Any

from vitrify import _core
from vitrify.tools.cli import cache
from vitrify.tools.reports.display import printable
from vitrify.tools.reports.roofline import processor

_PACKAGES = ("vitrify", "torch", "numpy", "torchao", "transformers", "diffusers", "timm")
_VARIABLES = (
    "VITRIFY_",
    "CUDA_",
    "PYTORCH_",
    "OMP_",
    "GOMP_",
    "KMP_",
    "MKL_NUM_THREADS",
    "TORCHDYNAMO_",
    "TORCH_COMPILE_",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(arguments: argparse.Namespace) -> int:
    """It is for installations that are broken, so one fact's failure does not hide the others."""
    facts: dict[str, Callable[[], str]] = {
        "system": platform.platform,
        "processor": processor,
        "instruction set": _instruction_set,
        "GPUs": _gpus,
        "threads": _threads,
        "versions": _versions,
        "cache": cache.describe,
        "environment": _environment,
        "self-test": _self_test,
    }
    status = 0
    for name, find in facts.items():
        try:
            fact = find()
        except Exception as error:
            fact, status = f"FAILED with {type(error).__name__}: {error}", 1
        print(f"{name + ':':17}{printable(fact)}", flush=True)
    return status


def _instruction_set() -> str:
    taken = (f"{name} for {dtype}" for dtype, name in _core.host_instructions().items())
    return ", ".join((_core.host_isa(), *taken))


def _gpus() -> str:
    try:
        cards, version = _core.find_cards(), _core.driver_version()
    except _core.DeviceError as obstacle:
        return f"none can be used: {obstacle}"
    described = (
        card.obstacle
        or f"cuda:{ordinal} ({card.name}, sm_{card.target.capability}, "
        f"{card.target.multiprocessors} multiprocessors)"
        for ordinal, card in enumerate(cards)
    )
    return (
        f"{'; '.join(described)}; the driver is for CUDA {version // 1000}.{version % 1000 // 10}"
    )


def _threads() -> str:
    import torch

    usable, torchs = len(os.sched_getaffinity(0)), torch.get_num_threads()
    return (
        f"{_core.threads_beside_pytorch(torchs)} for compiled code, {torchs} in PyTorch; "
        f"{usable} of {os.cpu_count()} cores are usable"
    )


def _versions() -> str:
    found = [f"Python {platform.python_version()}", f"LLVM {_core.llvm_version()}"]
    for name in _PACKAGES:
        found += (
            f"{name} {package.version}" for package in list(metadata.distributions(name=name))[:1]
        )
    return ", ".join(found)


def _environment() -> str:
    chosen = (name for name in sorted(os.environ) if name.startswith(_VARIABLES))
    return " ".join(f"{name}={os.environ[name]}" for name in chosen) or "nothing is set"


def _self_test() -> str:
    import torch

    def layer(x: torch.Tensor) -> torch.Tensor:
        return (x @ x).relu()

    # Small integers, whose products are exact even in TF32.
    x = (torch.arange(64.0) % 7 - 3).view(8, 8)
    options: dict[str, Any] = {"require_full_compilation": True, "gpu": "vitrify"}
    options["gpu_kernels"] = "vitrify"
    compiled = torch.compile(layer, backend="vitrify", options=options)
    cards = _core.find_cards() if torch.cuda.is_available() and not torch.version.hip else []
    usable = [f"cuda:{ordinal}" for ordinal, card in enumerate(cards) if not card.obstacle][:1]
    for device in ("cpu", *usable):
        runs = _core.completed_runs()
        torch.testing.assert_close(compiled(x.to(device)).cpu(), layer(x))
        if _core.completed_runs() == runs:
            raise RuntimeError("torch.compile ran the function in eager")
    return "a compiled function gave eager's answer" + "".join(f", on {d} too" for d in usable)
