"""Times docTR's models, with seeded weights, at the sizes that its predictors give them.

python -m benchmarks.ocr steady         the default models, beside eager and ONNX Runtime
python -m benchmarks.ocr first-calls    every architecture's first calls, beside Inductor's
"""

import argparse
import copy
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from doctr import models
from doctr.models.classification.zoo import ORIENTATION_ARCHS
from doctr.models.detection.fast.pytorch import reparameterize
from doctr.models.detection.zoo import ARCHS as DETECTORS
from doctr.models.recognition.zoo import ARCHS as RECOGNISERS
from torch import Tensor

import vitrify
from benchmarks.engines import environment
from benchmarks.workloads import Call, settle_batch_norms
from vitrify.tools.sweep.rounds import sample
from vitrify.tools.sweep.worker import Worker, WorkerError, WorkerHung

ARCHITECTURES = [*DETECTORS, *RECOGNISERS, *ORIENTATION_ARCHS]
DEFAULT_BATCHES = {"fast_base": 2, "crnn_vgg16_bn": 128}
"""The models of `ocr_predictor`, and the batches that it makes for them."""
FIRST_BATCHES = 3, 2
"""Small, so that a first call is mostly compilation. A batch of 1 would be a special case."""
FIRST_CALL_TARGET = 1 / 3
"""Of Inductor's time."""
TOLERANCE = 1e-4
REST_SECONDS = 0.2
"""Lets one engine's threads stop spinning before the next is timed."""


def build(name: str, **options: bool) -> Any:
    torch.manual_seed(0)
    if name in ORIENTATION_ARCHS:
        return getattr(models.classification, name)(pretrained=False).eval()
    task = models.detection if name in DETECTORS else models.recognition
    return getattr(task, name)(pretrained=False, pretrained_backbone=False, **options).eval()


def as_a_predictor_would(model: Any) -> Any:
    return reparameterize(model) if isinstance(model, models.detection.FAST) else model


def seconds(function: Callable[[Tensor], object], x: Tensor) -> float:
    start = time.perf_counter()
    function(x)
    return time.perf_counter() - start


def under_onnx_runtime(model: torch.nn.Module, x: Tensor) -> Callable[[Tensor], Tensor]:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        torch.onnx.export(model, (x,), path, input_names=["x"], external_data=False, verbose=False)
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


@torch.no_grad()
def steady(name: str, batch: int, rounds: int) -> None:
    model = build(name, exportable=True)
    x = torch.rand(batch, *model.cfg["input_shape"])
    settle_batch_norms(model, (x[:2, :, :128, :128],))
    eager = Call(as_a_predictor_would(model), lambda m, x: m(x)["logits"]).eval()
    engines: dict[str, Callable[[Tensor], Tensor]] = {
        "eager": eager,
        "onnxruntime": under_onnx_runtime(eager, x),
        "vitrify": vitrify.compile(copy.deepcopy(eager), require_full_compilation=True),
    }
    answers = {engine: function(x) for engine, function in engines.items()}

    def take(engine: str) -> float:
        time.sleep(REST_SECONDS)
        return seconds(engines[engine], x)

    times = sample(engines, rounds, take)
    for engine, samples in times.items():
        error = float((answers[engine] - answers["eager"]).norm() / answers["eager"].norm())
        median = statistics.median(samples)
        print(
            f"{name} at batch {batch}, {engine:12}{median * 1e3:8.1f} ms  "
            f"{statistics.median(times['eager']) / median:.2f}x eager  error {error:.0e}"
            f"{'' if error <= TOLERANCE else '  WRONG'}"
        )


class FirstCalls:
    """A model within its worker."""

    @torch.inference_mode()
    def __init__(self, name: str, backend: str) -> None:
        model = build(name)
        if name in DETECTORS:
            # With fresh batch norms, docTR can take longer to trace a map of noise than to compile.
            settle_batch_norms(model, (torch.rand(1, 3, 128, 128),))
        model = as_a_predictor_would(model)
        self._is_ours, self._shape = backend == "vitrify", model.cfg["input_shape"]
        options: Any = {"require_full_compilation": True} if self._is_ours else None
        self._compiled = torch.compile(model, backend=backend, options=options)

    @torch.inference_mode()
    def time(self, batch: int) -> float:
        runs = vitrify.statistics().runs
        taken = seconds(self._compiled, torch.rand(batch, *self._shape))
        if self._is_ours and vitrify.statistics().runs == runs:
            raise RuntimeError("no compiled code ran")
        return taken


def time_first_calls(name: str, backend: str, calls: int, limit: float | None) -> list[float]:
    """In a process of its own, with empty caches. Leaves out a last call that passes `limit`."""
    *earlier, last = FIRST_BATCHES[:calls]
    with tempfile.TemporaryDirectory() as folder:
        variables = environment(torch.get_num_threads(), Path(folder))
        worker = Worker(Path(folder, "log"), variables, timeout=None)
        try:
            worker.create(FirstCalls, name, backend)
            times = [worker.call("time", batch) for batch in earlier]
            worker.timeout = limit
            return [*times, worker.call("time", last)]
        except WorkerHung:
            return times
        except WorkerError as error:
            raise WorkerError(f"{backend} failed: {error}") from None
        finally:
            worker.close()


def first_calls(name: str, calls: int, is_capped: bool) -> None:
    try:
        ours = time_first_calls(name, "vitrify", calls, None)
        limit = ours[-1] / FIRST_CALL_TARGET
        theirs = time_first_calls(name, "inductor", calls, limit if is_capped else None)
    except WorkerError as error:
        print(f"{name}: {error}", flush=True)
        return
    cells = [
        f"{our:5.1f} s against {their:5.1f} s ({our / their:.2f})"
        f"{'' if our / their <= FIRST_CALL_TARGET else ' MISSED'}"
        for our, their in zip(ours, theirs, strict=False)
    ]
    if len(theirs) < len(ours):
        cells.append(
            f"{ours[-1]:5.1f} s against over {limit:.1f} s (under {FIRST_CALL_TARGET:.2f})"
        )
    labelled = (f"batch {n}: {cell}" for n, cell in zip(FIRST_BATCHES, cells, strict=False))
    print(f"{name:38}", *labelled, sep="  ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("task", choices=["steady", "first-calls"])
    parser.add_argument("names", nargs="*", metavar="architecture")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--batch", type=int, help="for steady; by default the predictor's")
    parser.add_argument(
        "--calls", type=int, choices=[1, 2], default=2, help="1 leaves out the second batch size"
    )
    parser.add_argument(
        "--cap",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="stops Inductor's last call once it has taken three times Vitrify's",
    )
    arguments = parser.parse_args()
    known = list(DEFAULT_BATCHES) if arguments.task == "steady" else ARCHITECTURES
    if unknown := set(arguments.names) - set(known):
        parser.error(f"{', '.join(sorted(unknown))} is not among {', '.join(known)}")
    for name in arguments.names or known:
        if arguments.task == "steady":
            steady(name, arguments.batch or DEFAULT_BATCHES[name], arguments.rounds)
        else:
            first_calls(name, arguments.calls, arguments.cap)


if __name__ == "__main__":
    from benchmarks import ocr  # Workers find `FirstCalls` by its module's name.

    ocr.main()
