"""Times a new process to its first answer, beside ONNX Runtime, and weighs a loaded program.

python -m benchmarks.startup resnet50
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import vitrify
from benchmarks import machine
from benchmarks.catalog import MODELS
from vitrify.tools.sweep.rounds import sample

RUNNER = Path(__file__).parents[1] / "build/vitrify-run"
TOLERANCE = 1e-4

# Python's own start is no part of ONNX Runtime, so the script also prints the time without it.
ONNX_RUNTIME = """
import sys, time, numpy as np, onnxruntime
onnxruntime.disable_telemetry_events()
start = time.perf_counter()
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(sys.argv[1])
session = onnxruntime.InferenceSession("model.onnx", options, providers=["CPUExecutionProvider"])
feed = {port.name: np.load(path) for port, path in zip(session.get_inputs(), sys.argv[2:])}
np.save("answer.npy", session.run(None, feed)[0])
print(time.perf_counter() - start)
"""


class Trial:
    """A model's files, and processes that must give eager's answer from them."""

    def __init__(self, name: str, folder: Path, threads: int, with_onnx: bool) -> None:
        self.folder, self.threads = folder, str(threads)
        model, inputs = MODELS[name]()
        with torch.no_grad():
            self.expected = model(*inputs).numpy()
        vitrify.export(model, inputs).save(folder / "model.vitrify")
        if with_onnx:
            torch.onnx.export(
                model, inputs, folder / "model.onnx", external_data=True, verbose=False
            )
        self.inputs = [f"input{position}.npy" for position in range(len(inputs))]
        for path, tensor in zip(self.inputs, inputs, strict=True):
            np.save(folder / path, tensor.numpy())
        os.sync()  # Otherwise the first output to be flushed would wait for these files.

    def vitrify(self, cache: str) -> float:
        command = [str(RUNNER), "run", "model.vitrify", *self.inputs, "-o", "answer.npy"]
        return self._time([*command, "--threads", self.threads], cache)[0]

    def onnx_runtime(self) -> tuple[float, float]:
        """The seconds that the process took, and those after its imports."""
        command = [sys.executable, "-c", ONNX_RUNTIME, self.threads, *self.inputs]
        seconds, printed = self._time(command)
        return seconds, float(printed)

    def memory(self, cache: str) -> dict[str, int]:
        command = [str(RUNNER), "bench", "model.vitrify", *self.inputs, "--calls", "1", "--json"]
        figures: dict[str, int] = json.loads(self._run([*command, "-t", self.threads], cache))
        return figures

    def _run(self, command: list[str], cache: str) -> str:
        environment = os.environ | {"VITRIFY_CACHE_DIR": str(self.folder / cache)}
        return subprocess.check_output(command, cwd=self.folder, env=environment, text=True)

    def _time(self, command: list[str], cache: str = "") -> tuple[float, str]:
        answer = self.folder / "answer.npy"
        answer.unlink(missing_ok=True)
        start = time.perf_counter()
        printed = self._run(command, cache)
        seconds = time.perf_counter() - start
        error = np.linalg.norm(np.load(answer) - self.expected) / np.linalg.norm(self.expected)
        if not error <= TOLERANCE:
            raise SystemExit(f"{command[0]} is off by {error:.1e}")
        return seconds, printed


def report_times(trial: Trial, rounds: int, with_onnx: bool) -> None:
    def vitrify_run() -> tuple[float, float]:
        cache = tempfile.mkdtemp(dir=trial.folder)
        return trial.vitrify(cache), trial.vitrify(cache)

    labels = {vitrify_run: ("vitrify-run, cold cache", "vitrify-run, warm cache")}
    if with_onnx:
        labels[trial.onnx_runtime] = "ONNX Runtime, with Python", "ONNX Runtime, after imports"
    # The first round only fills the page cache.
    for engine, (_, *pairs) in sample(labels, 1 + rounds, lambda engine: engine()).items():
        for label, seconds in zip(labels[engine], zip(*pairs, strict=True), strict=True):
            spread = f"{min(seconds):.3f} to {max(seconds):.3f}"
            print(f"  {label:28} {statistics.median(seconds):6.3f} s ({spread})")


def report_memory(trial: Trial) -> None:
    for label in ["cold", "warm"]:
        figures = trial.memory("weighing")
        needed = figures["prepared_bytes"] + figures["arena_bytes"]
        for moment in ["load", "first_call"]:
            resident = figures[f"resident_bytes_after_{moment}"]
            print(
                f"  {label} cache, after the {moment.replace('_', ' ')}: "
                f"{resident / 2**20:.1f} MiB resident, {resident / max(needed, 1):.2f} times the "
                f"{needed / 2**20:.1f} MiB of prepared weights and arena"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="resnet50", choices=MODELS, metavar="MODEL")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--no-onnx", dest="onnx", action="store_false", help="time Vitrify alone")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be positive")
    if not RUNNER.exists():
        parser.error(f"{RUNNER} is missing: run `make build`")

    with tempfile.TemporaryDirectory() as folder:
        trial = Trial(arguments.model, Path(folder), arguments.threads, arguments.onnx)
        print(f"{arguments.model} on {arguments.threads} threads of {machine.processor()}")
        report_times(trial, arguments.rounds, arguments.onnx)
        report_memory(trial)


if __name__ == "__main__":
    main()
