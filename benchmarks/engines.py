"""The engines that are compared. Each is made in a worker process.

Libraries are imported only where they are used, so that no engine's memory counts another's.
"""

import statistics
import sys
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from benchmarks.results import SUBJECT, TOLERANCE, Breakdown, Compilation

if TYPE_CHECKING:
    from benchmarks.workloads import Workload

ONNX_MODEL = "model.onnx"
ONNX_INPUTS = "inputs.npz"
OVERHEAD_CALLS = 25


@dataclass(frozen=True)
class Case:
    """One workload, and how every engine is to run it."""

    workload: str
    threads: int
    batch: int = 1
    """How many times the workload's own batch is run at once."""
    symbolic: bool = False
    """Whether the engines must compile for any batch size."""

    @staticmethod
    def split(label: str) -> tuple[str, int]:
        """The workload and the batch in a label such as "bert" or "bert@4"."""
        workload, _, batch = label.partition("@")
        return workload, int(batch or 1)

    def build(self) -> "Workload":
        import torch

        from benchmarks.catalog import MODELS

        model, inputs = MODELS[self.workload]()
        # The copies differ, so that an engine which mixes up the batch's rows is wrong.
        return model, tuple(torch.cat([x.roll(i, -1) for i in range(self.batch)]) for x in inputs)


class Engine(ABC):
    """The constructor is not timed. `compile` and the first `run` are the cold first call."""

    name: ClassVar[str]
    reads_onnx: ClassVar[bool] = False
    """Whether `OnnxExport` must have filled the folder."""
    fallback: ClassVar["type[Engine] | None"] = None
    """What to measure instead if this fails."""
    tolerance: ClassVar[float] = TOLERANCE
    settles_at_once: ClassVar[bool] = False
    """Whether its second call is as fast as the later ones."""
    shares_process: ClassVar[bool] = False
    """Whether it can live beside others of its kind, and use the same model."""
    times_kernels: ClassVar[bool] = False
    """Whether it needs an idle machine while it compiles."""

    weight_bytes = 0

    def __init__(self, case: Case, folder: Path) -> None:
        self.case, self.folder = case, folder

    @abstractmethod
    def compile(self) -> None: ...

    @abstractmethod
    def run(self) -> ArrayLike: ...

    def graphs(self) -> int | None:
        """How many graphs have been compiled, for an engine that can split a model."""
        return None

    def compilation(self) -> Compilation | None:
        return None

    def breakdown(self) -> Breakdown | None:
        return None

    def overhead(self) -> float | None:
        """The seconds of a call that pass outside its kernels."""
        return None

    def resident_weight_bytes(self) -> int | None:
        return None


class Eager(Engine):
    name = "eager"

    def __init__(self, case: Case, folder: Path) -> None:
        import torch

        super().__init__(case, folder)
        torch.set_num_threads(case.threads)
        torch.set_grad_enabled(False)
        model, self.inputs = self.build()
        self.weight_bytes = sum(weight.nbytes for weight in model.parameters())
        self.model: Any = model

    def build(self) -> "Workload":
        return self.case.build()

    def compile(self) -> None:
        """There is nothing to compile."""

    def run(self) -> ArrayLike:
        output: ArrayLike = self.model(*self.inputs)
        return output


class TorchCompile(Eager):
    backend: ClassVar[str]
    options: ClassVar[dict[str, Any] | None] = None

    def compile(self) -> None:
        import torch
        from torch._dynamo.utils import counters

        if counters:  # This process has compiled another model.
            torch.compiler.reset()
            counters.clear()
        if self.case.symbolic:
            for x in self.inputs:
                torch._dynamo.mark_dynamic(x, 0)
        self.model = self.wrap(self.model)

    def wrap(self, model: Any) -> Any:
        import torch

        return torch.compile(model, backend=self.backend, options=self.options)

    def graphs(self) -> int:
        from torch._dynamo.utils import counters

        count = counters["stats"]["unique_graphs"]
        if count == 0:
            raise RuntimeError("torch.compile left the whole model to eager PyTorch")
        return count


class Inductor(TorchCompile):
    name = backend = "inductor"

    def compile(self) -> None:
        from torch._inductor import config

        # Dynamo reads this too, and would not see it among the backend's options.
        config.freezing = True
        super().compile()


class Dynamo(TorchCompile):
    """Traces, and runs the graph in eager: the least that a backend's first call can take."""

    name, backend = "dynamo", "eager"


class PartialVitrify(TorchCompile):
    name = backend = SUBJECT
    settles_at_once = True

    def compile(self) -> None:
        import vitrify

        self.earlier_graphs = vitrify.statistics().graphs
        super().compile()

    def graphs(self) -> int:
        import vitrify

        if (count := vitrify.statistics().graphs - self.earlier_graphs) == 0:
            raise RuntimeError("torch.compile left the whole model to eager PyTorch")
        return count

    def overhead(self) -> float:
        from vitrify import _core

        walls: list[float] = []

        def call() -> None:
            start = time.perf_counter()
            self.run()
            walls.append(time.perf_counter() - start)

        def outside() -> float:
            runs = [steps for _, _, steps in _core.time_runs(call)]
            return walls[-1] - sum(steps[-1][1] + steps[-1][2] - steps[0][1] for steps in runs)

        return statistics.median(outside() for _ in range(OVERHEAD_CALLS))

    def compilation(self) -> Compilation:
        import vitrify

        records = vitrify.statistics().records_since(self.earlier_graphs)
        reports = [part.report for r in records for part in r.segments if not part.reused]
        return Compilation(
            seconds=sum(record.own_seconds for record in records),
            core_seconds=sum(report.seconds for report in reports),
            kernels=sum(report.kernels for report in reports),
            kernels_compiled=sum(report.kernels_compiled for report in reports),
        )

    def breakdown(self) -> Breakdown | None:
        import vitrify
        from vitrify import _core

        vitrify.refresh(self.model)
        start = time.perf_counter()
        steps = [
            (tasks, seconds, joins) for _, tasks, _, seconds, joins in _core.time_steps(self.run)
        ]
        wall = time.perf_counter() - start
        size = vitrify.statistics().prepared_bytes
        return Breakdown.of(steps, self.case.threads, wall, size) if steps else None


class Vitrify(PartialVitrify):
    options: ClassVar = {"require_full_compilation": True}
    fallback: ClassVar[type[Engine] | None] = PartialVitrify


class InPlaceVitrify(Vitrify):
    name = f"{SUBJECT}.compile"
    fallback = None

    def wrap(self, model: Any) -> Any:
        import vitrify

        return vitrify.compile(model, **(self.options or {}))


class InPlaceSubject(InPlaceVitrify):
    name = SUBJECT


class SymbolicVitrify(Vitrify):
    name = f"{SUBJECT}-symbolic"
    fallback = None

    def __init__(self, case: Case, folder: Path) -> None:
        super().__init__(replace(case, symbolic=True), folder)


class SerialVitrify(Vitrify):
    name = f"{SUBJECT}-one-thread"
    fallback = None

    def __init__(self, case: Case, folder: Path) -> None:
        super().__init__(replace(case, threads=1), folder)


class OnnxExport(Eager):
    """Writes the files that the ONNX engines read."""

    def export(self) -> float:
        """Returns the seconds that it took."""
        import torch

        np.savez(self.folder / ONNX_INPUTS, *(x.numpy() for x in self.inputs))
        start = time.perf_counter()
        shapes: Any = torch.export.ShapesCollection()
        for x in self.inputs:
            shapes[x] = {0: torch.export.Dim.DYNAMIC}
        # Unlike a trace, this refuses a branch on the data instead of keeping one side of it.
        program = torch.export.export(
            self.model, self.inputs, dynamic_shapes=shapes if self.case.symbolic else None
        )
        torch.onnx.export(program, f=self.folder / ONNX_MODEL, external_data=True)
        return time.perf_counter() - start


class OnnxEngine(Engine):
    reads_onnx = True

    def __init__(self, case: Case, folder: Path) -> None:
        super().__init__(case, folder)
        self.inputs = list(np.load(folder / ONNX_INPUTS).values())


class OnnxRuntime(OnnxEngine):
    name = "onnxruntime"

    def model_file(self) -> Path:
        return self.folder / ONNX_MODEL

    def compile(self) -> None:
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.case.threads
        self.session = onnxruntime.InferenceSession(
            self.model_file(), options, providers=["CPUExecutionProvider"]
        )
        names = [argument.name for argument in self.session.get_inputs()]
        self.feed = dict(zip(names, self.inputs, strict=True))

    def run(self) -> ArrayLike:
        output: ArrayLike = self.session.run(None, self.feed)[0]
        return output


class OpenVino(OnnxEngine):
    name = "openvino"
    precision: ClassVar[str] = "f32"
    """Its default is bfloat16 where that is faster."""

    def compile(self) -> None:
        # OpenVINO reports its own import, unless its telemetry package cannot be imported.
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
        import openvino

        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": self.case.threads,
            "ENABLE_HYPER_THREADING": True,  # Otherwise it takes no more threads than cores.
            "INFERENCE_PRECISION_HINT": self.precision,
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        }
        core = openvino.Core()
        self.request = core.compile_model(self.read(core), "CPU", settings).create_infer_request()

    def read(self, core: Any) -> Any:
        return core.read_model(self.folder / ONNX_MODEL)

    def run(self) -> ArrayLike:
        outputs = self.request.infer(self.inputs, share_inputs=True, share_outputs=True)
        output: ArrayLike = outputs[0]
        return output


ENGINES: dict[str, type[Engine]] = {
    engine.name: engine
    for engine in (
        *(Eager, Inductor, OnnxRuntime, OpenVino, Dynamo),
        *(Vitrify, InPlaceVitrify, SymbolicVitrify, SerialVitrify),
    )
}


def environment(threads: int, caches: Path) -> dict[str, str]:
    """The same threads for all, no telemetry, and every cache in an empty folder."""
    return {
        "OMP_NUM_THREADS": str(threads),
        "MKL_NUM_THREADS": str(threads),
        "ORT_DISABLE_TELEMETRY": "1",
        "NNCF_CI": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "VITRIFY_CACHE_DIR": str(caches / "vitrify"),
        "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor"),
        "TMPDIR": str(caches),  # Inductor keeps its precompiled headers here.
    }
