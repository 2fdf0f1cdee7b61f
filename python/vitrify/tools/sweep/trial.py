"""What lives in each worker of a sweep: the model, compiled under one setting."""

import contextlib
import dataclasses
import math
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import vitrify
from vitrify._torch import tracing
from vitrify.execution.comparison import leaves
from vitrify.frontend.inplace import inplace, walk
from vitrify.tools.cli import UsageError, drawing, models
from vitrify.tools.reports.study import map_leaves
from vitrify.tools.sweep import devices
from vitrify.tools.sweep.rows import Conditions, Measurement, Row, Setting, Subject

_HALVES = (torch.bfloat16, torch.float16)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    """Dynamo wraps the error that explains a failure in one that does not."""
    try:
        yield
    except Exception as error:
        raise tracing.backends_error(error) or error from None


class Trial:
    _example: models.Example

    def __init__(self, subject: Subject, setting: Setting) -> None:
        self._subject, self._setting = subject, setting

    @_explained()
    def write_reference(self, path: Path) -> Conditions | UsageError:
        """Saves the model's answer in float32. A `UsageError` is one that no setting would help."""
        try:
            self._load()
        except UsageError as error:
            return error
        self._device.keep_float32()
        self._example = _in_float32(self._example)
        output, _ = self._call()
        torch.save(_flatten(output), path)
        return Conditions(self._device.name, drawing.describe(self._example, output))

    @_explained()
    def start(self, reference: Path) -> Row:
        """Compiles, and then checks a second call, which might have compiled again."""
        self._load()
        setting, example, start = self._setting, self._example, time.perf_counter()
        if setting.compile:
            options = setting.options(self._subject.options)
            if setting.is_calibrated:
                options["calibration"] = lambda model: model(*example.args, **example.kwargs)
            compiled = vitrify.compile(example.model, **options)
            self._example = dataclasses.replace(example, model=compiled)
        self._call()
        first_call_time = time.perf_counter() - start

        self._device.forget_peak()
        output, seconds = self._call()
        memory = self._device.peak_bytes() / 1e9
        counts = vitrify.statistics()
        if setting.compile and not counts.runs:
            return Row(setting, note="none of the model was compiled")
        error = _error(_flatten(output), torch.load(reference)) if reference.exists() else None
        note = f"fallbacks to PyTorch: {counts.fallbacks}" if counts.fallbacks else ""
        return Row(setting, Measurement(memory, seconds, first_call_time, error), note)

    @_explained()
    def repeat(self, seconds: float) -> tuple[float, float]:
        """Calls for so long, and at least once. Gives the median time, and the peak gigabytes."""
        self._device.forget_peak()
        times = [self._call()[1]]
        total = times[0]
        while total < seconds:
            times.append(self._call()[1])
            total += times[-1]
        return statistics.median(times), self._device.peak_bytes() / 1e9

    def has_room(self) -> bool:
        return self._device.has_room()

    def _load(self) -> None:
        subject, batch = self._subject, self._setting.batch_size
        self._device = devices.find(subject.device)
        example = drawing.apply(subject.drawing, models.load(subject.model, batch), batch)
        self._example = self._device.place(example)

    def _call(self) -> tuple[Any, float]:
        example = self._example
        torch.manual_seed(0)  # A pipeline then draws the same noise in every run.
        with torch.no_grad():
            self._device.synchronize()
            start = time.perf_counter()
            output = example.model(*example.args, **example.kwargs)
            self._device.synchronize()
            return output, time.perf_counter() - start


def _in_float32(example: models.Example) -> models.Example:
    """Widens a model of 16-bit floats, in place."""
    modules = walk.modules(inplace.owner(example.model)).values()
    if not any(p.dtype in _HALVES for module in modules for p in module.parameters(recurse=False)):
        return example

    def widen(value: Any) -> Any:
        return value.float() if isinstance(value, Tensor) and value.dtype in _HALVES else value

    for module in modules:
        module.float()
    args, kwargs = map_leaves((example.args, example.kwargs), widen)
    return dataclasses.replace(example, args=args, kwargs=kwargs)


def _flatten(output: Any) -> Tensor:
    """All the floats in an output, or if it has none, all its other numbers."""
    tensors = [x.cpu() for x in leaves(output) if isinstance(x, Tensor) and not x.is_complex()]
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
