"""One run of a sweep: the process that loads the model, compiles it, and times it."""

import contextlib
import dataclasses
import math
import pickle
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import vitrify
from vitrify._torch import tracing
from vitrify.errors import summarise
from vitrify.execution.comparison import leaves
from vitrify.frontend.inplace import walk
from vitrify.tools.cli import UsageError, models
from vitrify.tools.sweep.processes import Request
from vitrify.tools.sweep.rows import Measurement, Row

_LEAST_CALLS = 3
"""The median of these is not moved by a second call that compiles again."""

_HALVES = (torch.bfloat16, torch.float16)


def measure(request: Request) -> Row:
    setting = request.setting
    example = models.load(request.model, setting.batch_size)
    start = time.perf_counter()
    if setting.compile:
        options = setting.options(request.options)
        if setting.is_calibrated:
            options["calibration"] = lambda model: model(*example.args, **example.kwargs)
        example = dataclasses.replace(example, model=vitrify.compile(example.model, **options))
    _call(example)
    first_call_time = time.perf_counter() - start

    _forget_peak_memory()
    times: list[float] = []
    while len(times) < _LEAST_CALLS or sum(times) < request.seconds:
        torch.manual_seed(0)  # A pipeline then draws the same noise in every run.
        start = time.perf_counter()
        output = _call(example)
        times.append(time.perf_counter() - start)
    memory = _peak_memory()

    counts = vitrify.statistics()
    if setting.compile and not counts.runs:
        return Row(setting, note="none of the model was compiled")
    answer = _flatten(output)
    if not setting.compile:
        torch.save(_in_float32(example, answer), request.reference)
    error = _error(answer, torch.load(request.reference)) if request.reference.exists() else None
    note = f"fallbacks to PyTorch: {counts.fallbacks}" if counts.fallbacks else ""
    return Row(setting, Measurement(memory, statistics.median(times), first_call_time, error), note)


def _call(example: models.Example) -> Any:
    with torch.no_grad():
        return example.model(*example.args, **example.kwargs)


def _in_float32(example: models.Example, answer: Tensor) -> Tensor:
    """The answer that a model of 16-bit floats would give if it were widened."""
    modules = walk.modules(example.model).values()
    if not any(p.dtype in _HALVES for module in modules for p in module.parameters(recurse=False)):
        return answer

    def widen(value: Any) -> Any:
        return value.float() if isinstance(value, Tensor) and value.dtype in _HALVES else value

    for module in modules:
        module.float()
    kwargs = {name: widen(value) for name, value in example.kwargs.items()}
    torch.manual_seed(0)
    return _flatten(_call(models.Example(example.model, tuple(map(widen, example.args)), kwargs)))


def _flatten(output: Any) -> Tensor:
    """All the floats in an output, or if it has none, all its other numbers."""
    tensors = [x for x in leaves(output) if isinstance(x, Tensor) and not x.is_complex()]
    tensors = [tensor for tensor in tensors if tensor.is_floating_point()] or tensors
    return torch.cat([torch.empty(0), *(tensor.flatten().float() for tensor in tensors)])


def _error(actual: Tensor, expected: Tensor) -> float | None:
    """The norm of the difference over the answer's, where that is finite."""
    if actual.shape != expected.shape:
        return math.inf
    if not (finite := expected.isfinite()).any():
        return None
    wanted = expected[finite].double()
    if (difference := (actual[finite] - wanted).norm()) == 0:
        return 0.0
    return float((difference / wanted.norm()).nan_to_num(math.inf, math.inf))


def _forget_peak_memory() -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def _peak_memory() -> float:
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields["VmHWM"].removesuffix("kB")) * 1024 / 1e9


def main(question: Path, answer: Path) -> None:
    request: Request = pickle.loads(question.read_bytes())
    outcome: Row | UsageError
    try:
        outcome = measure(request)
    except UsageError as error:
        outcome = error
    except Exception as error:
        # Dynamo wraps the error that explains a failure in one that does not.
        outcome = Row(request.setting, note=summarise(tracing.backends_error(error) or error))
    answer.write_bytes(pickle.dumps(outcome))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
