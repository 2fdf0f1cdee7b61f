"""One model under one engine, on a GPU. Each trial has a process of its own."""

import functools
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import catalog, full_size

Engine = Callable[[nn.Module], Callable[..., Tensor]]


def _vitrify(model: nn.Module, **options: Any) -> Callable[..., Tensor]:
    import vitrify

    return vitrify.compile(model, require_full_compilation=True, **options)


def _inductor(model: nn.Module, mode: str) -> Callable[..., Tensor]:
    from torch._inductor import config

    compiled = torch.compile(model.to(memory_format=torch.channels_last), mode=mode)
    frozen: Callable[..., Tensor] = config.patch(freezing=True)(compiled)
    return frozen


SCHEMES = ("int8dq", "fp8dq", "int8wo", "fp8wo", "fp6", "int4wo")
OURS: dict[str, Engine] = {
    "vitrify": _vitrify,
    "own-kernels": functools.partial(_vitrify, gpu_kernels="vitrify"),
    **{scheme: functools.partial(_vitrify, quantization=scheme) for scheme in SCHEMES},
}
MODES = ("default", "reduce-overhead", "max-autotune")
ENGINES: dict[str, Engine] = {
    "eager": lambda model: model,
    **OURS,
    **{mode: functools.partial(_inductor, mode=mode) for mode in MODES},
}
WORKLOADS = (
    full_size.WORKLOADS
    | full_size.DIFFUSION
    | full_size.LARGE
    | {"two_layers": catalog.MODELS["two_layers"]}
)

WARM_CALLS = 4
"""Both compilers record their CUDA graphs within so many."""
TIMED_SECONDS = 0.25
MOST_CALLS = 200


def _seconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


class Trial:
    """Making one builds the model in float16, compiles it and checks its answer against eager's."""

    def __init__(self, workload: str, engine: str) -> None:
        torch.set_grad_enabled(False)
        torch.manual_seed(0)
        # Models of several trials share the card, which has no room for them in float32.
        torch.set_default_dtype(torch.float16)
        with torch.device("cuda"):
            model, given = WORKLOADS[workload]()
        torch.set_default_dtype(torch.float32)
        model = model.to("cuda", torch.float16)
        inputs = [(x.half() if x.is_floating_point() else x).cuda() for x in given]
        expected = model(*inputs).float()
        torch.cuda.empty_cache()

        self._is_ours = engine in OURS
        self._call = functools.partial(ENGINES[engine](model), *inputs)
        self._first_call_seconds = _seconds(self._call)
        torch.cuda.empty_cache()
        for _ in range(WARM_CALLS):
            self._call()
        self._error = float((self._call().float() - expected).norm() / expected.norm())

    def measure(self) -> dict[str, Any]:
        """Each call is timed by itself, until the card has finished it."""
        times = [_seconds(self._call)]
        while sum(times) < TIMED_SECONDS and len(times) < MOST_CALLS:
            times.append(_seconds(self._call))
        return {
            "first_call_seconds": self._first_call_seconds,
            "seconds": statistics.median(times),
            "calls": len(times),
            "relative_error": self._error,
        }

    def profile(self) -> dict[str, Any]:
        """What each distinct kernel adds to one call, and the outcomes of Vitrify's races."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
            _seconds(self._call)
        events = [x for x in trace.events() if x.device_type.name == "CUDA"]
        events.sort(key=lambda event: event.time_range.start)
        texts, races = self._describe_ours() if self._is_ours else ([], [])
        kernels: dict[str, dict[str, float]] = {}
        end = 0.0
        for event in events:
            name = texts.pop(0) if texts and event.name == "kernel" else event.name
            entry = kernels.setdefault(name, {"launches": 0, "seconds": 0.0})
            entry["launches"] += 1
            # A kernel may start before the last has ended.
            entry["seconds"] += (event.time_range.end - max(event.time_range.start, end)) / 1e6
            end = event.time_range.end
        return {"kernels": kernels, "races": races}

    def _describe_ours(self) -> tuple[list[str], list[dict[str, Any]]]:
        import vitrify
        from vitrify import _core

        steps = _core.time_steps(self._call)
        segments = [each for record in vitrify.statistics().records for each in record.segments]
        return (
            [text for text, tasks, *_ in steps if tasks > 0 and not text.startswith("library")],
            [asdict(race) for segment in segments for race in segment.races],
        )
