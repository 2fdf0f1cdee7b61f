"""The engines that trade precision for speed: Vitrify's variants, and the peers' own."""

import copy
import functools
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar

from numpy.typing import ArrayLike

from benchmarks.engines import (
    ONNX_MODEL,
    Case,
    Eager,
    Engine,
    Inductor,
    OnnxRuntime,
    OpenVino,
)
from benchmarks.results import SUBJECT

if TYPE_CHECKING:
    from benchmarks.workloads import Workload

# Random weights say little of accuracy, so an answer is wrong only if zeros would be no worse.
LOSSY_TOLERANCE = 1.0


def variant(name: str) -> str:
    return f"{SUBJECT}-{name}"


@functools.lru_cache(maxsize=1)
def _shared_workload(case: Case) -> "Workload":
    import torch

    torch.compiler.reset()  # Lets go of the last one.
    return case.build()


class Variant(Eager):
    """Vitrify with other options, or on the model in another dtype."""

    tolerance = LOSSY_TOLERANCE
    settles_at_once = True
    shares_process = True

    options: ClassVar[dict[str, Any]] = {}
    is_calibrated: ClassVar[bool] = False
    dtype: ClassVar[str] = "float32"
    autocast: ClassVar[bool] = False

    def build(self) -> "Workload":
        import torch

        model, inputs = _shared_workload(self.case)
        if (dtype := getattr(torch, self.dtype)) == torch.float32:
            return model, inputs
        inputs = tuple(x.to(dtype) if x.is_floating_point() else x for x in inputs)
        return copy.deepcopy(model).to(dtype), inputs

    def compile(self) -> None:
        import torch

        options = {"require_full_compilation": True, **self.options}
        if self.is_calibrated:
            options["calibration"] = [self.inputs]
        if names := options.get("enabled_precisions"):
            options["enabled_precisions"] = {getattr(torch, name) for name in names}
        for x in self.inputs if self.case.symbolic else ():
            torch._dynamo.mark_dynamic(x, 0)
        self.model = self.wrap(self.model, options)

    def wrap(self, model: Any, options: dict[str, Any]) -> Any:
        import torch

        return torch.compile(model, backend=SUBJECT, fullgraph=True, options=options)

    def run(self) -> ArrayLike:
        import torch

        with torch.autocast("cpu", torch.bfloat16, enabled=self.autocast):
            return super().run()


class InPlace(Variant):
    """Under `vitrify.compile`, which needs the model to itself."""

    shares_process = False

    def wrap(self, model: Any, options: dict[str, Any]) -> Any:
        import vitrify

        return vitrify.compile(model, fullgraph=True, **options)


class Offloaded(Variant):
    """It has its process to itself, so that all of the memory there is its own."""

    shares_process = False

    def resident_weight_bytes(self) -> int:
        import vitrify
        from vitrify.execution.offload import resident_bytes

        originals = sum(map(resident_bytes, self.model.parameters()))
        return originals + vitrify.statistics().prepared_bytes


def _variant(name: str, base: type[Variant] = Variant, **settings: Any) -> type[Engine]:
    return type(variant(name), (base,), {"__module__": __name__, "name": variant(name), **settings})


_SCHEMES = ("int8wo", "int4wo", "fp8wo", "fp6", "int8dq", "int4dq", "int8sq", "fp8dq", "fp8sq")

_SINGLE = [
    *(_variant(s, options={"quantization": s}, is_calibrated=s.endswith("sq")) for s in _SCHEMES),
    _variant("sparse", options={"sparsify": True}),
    *(
        _variant(f"sparse-{scheme}", options={"quantization": scheme, "sparsify": True})
        for scheme in ("int8wo", "int8dq")
    ),
]
_HALF = [
    _variant("bfloat16", dtype="bfloat16"),
    _variant("float16", dtype="float16"),
    _variant("autocast", autocast=True),
    _variant("bf16-enabled", options={"enabled_precisions": ["bfloat16"]}),
]
_OFFLOADED = [
    _variant(f"{s}-offloaded", Offloaded, options={"quantization": s, "offload_weights": True})
    for s in ("int8wo", "int4wo")
]
_WHOLE = [
    _variant(
        f"{scheme}-whole",
        InPlace,
        options={"quantization": scheme, "quantize_attention": True},
        is_calibrated=scheme == "int8sq",
    )
    for scheme in ("int8dq", "int8sq")
]
_AUTOQUANT = _variant("autoquant", options={"quantization": "autoquant"}, times_kernels=True)

SINGLE_SCHEMES = tuple(engine.name for engine in _SINGLE)
HALF_PRECISION = tuple(engine.name for engine in _HALF)
OFFLOADED = tuple(engine.name for engine in _OFFLOADED)
WHOLE_INT8 = tuple(engine.name for engine in _WHOLE)
AUTOQUANT = _AUTOQUANT.name


class TorchaoInductor(Inductor):
    name = "torchao-int8"
    tolerance = LOSSY_TOLERANCE

    def compile(self) -> None:
        from torchao import quantization

        # Its other settings for Inductor are for GPUs.
        scheme = quantization.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False)
        quantization.quantize_(self.model, scheme)
        super().compile()


class InductorBfloat16(Inductor):
    name = "inductor-bf16"
    tolerance = LOSSY_TOLERANCE

    def run(self) -> ArrayLike:
        import torch

        with torch.autocast("cpu", torch.bfloat16):
            return super().run()


class OnnxRuntimeInt8(OnnxRuntime):
    name = "onnxruntime-int8"
    tolerance = LOSSY_TOLERANCE

    def model_file(self) -> Path:
        import onnx

        model, file = onnx.load(self.folder / ONNX_MODEL), self.folder / f"{self.name}.onnx"
        # The quantizer transposes weights, and then finds these shapes of the exporter's wrong.
        del model.graph.value_info[:]
        self.quantize(model, file)
        return file

    def quantize(self, model: Any, file: Path) -> None:
        from onnxruntime.quantization import quantize_dynamic

        # Its integer convolution is slower than its float one. Without VNNI its sums saturate,
        # unless the weights have 7 bits, which costs no time.
        quantize_dynamic(
            model, file, op_types_to_quantize=["MatMul"], per_channel=True, reduce_range=True
        )


class OnnxRuntimeStatic(OnnxRuntimeInt8):
    name = "onnxruntime-static"

    def quantize(self, model: Any, file: Path) -> None:
        from onnxruntime.quantization import QuantType, quantize_static

        names = (argument.name for argument in model.graph.input)
        samples = iter([dict(zip(names, self.inputs, strict=True))])
        reader = SimpleNamespace(get_next=lambda: next(samples, None))
        quantize_static(model, file, reader, per_channel=True, activation_type=QuantType.QUInt8)


class OpenVinoStatic(OpenVino):
    name = "openvino-static"
    tolerance = LOSSY_TOLERANCE

    def read(self, core: Any) -> Any:
        import nncf

        model = super().read(core)
        has_attention = any(node.get_type_name() == "Softmax" for node in model.get_ops())
        kind = nncf.ModelType.TRANSFORMER if has_attention else None
        return nncf.quantize(model, nncf.Dataset([self.inputs]), model_type=kind, subset_size=1)


class OpenVinoBfloat16(OpenVino):
    """On a processor without bfloat16, it stays in float32."""

    name = "openvino-bf16"
    tolerance = LOSSY_TOLERANCE
    precision = "bf16"


DYNAMIC_PEERS = (OnnxRuntimeInt8.name, TorchaoInductor.name)
STATIC_PEERS = (OnnxRuntimeStatic.name, OpenVinoStatic.name)
BFLOAT16_PEERS = (InductorBfloat16.name, OpenVinoBfloat16.name)

_PEERS: list[type[Engine]] = [
    *(OnnxRuntimeInt8, TorchaoInductor, OnnxRuntimeStatic, OpenVinoStatic),
    *(InductorBfloat16, OpenVinoBfloat16),
]
ENGINES = {e.name: e for e in (*_SINGLE, *_HALF, *_OFFLOADED, *_WHOLE, _AUTOQUANT, *_PEERS)}


def __getattr__(name: str) -> type[Engine]:
    """A class reaches its worker as its module and its name."""
    if name not in ENGINES:
        raise AttributeError(name)
    return ENGINES[name]
