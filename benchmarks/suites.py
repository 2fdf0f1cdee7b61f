"""Each question that the benchmark answers: on which models, against what, and in which tables."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from benchmarks import engines, exported, lossy, lossy_tables, tables
from benchmarks.architectures import ARCHITECTURES
from benchmarks.engines import Engine, SerialVitrify, SymbolicVitrify, Vitrify
from benchmarks.lossy import variant
from benchmarks.results import SUBJECT
from benchmarks.tables import Table
from benchmarks.workloads import MOBILE, WORKLOADS

ENGINES = engines.ENGINES | lossy.ENGINES | {exported.Loaded.name: exported.Loaded}
EVERYONE = ("eager", "inductor", "onnxruntime", "openvino", SUBJECT)

TARGETS = {
    "resnet50": 1.25,
    "convmixer": 1.1,
    "mobilenet_v3": 1.1,
    "vit": 1.1,
    "bert": 1.1,
    "sd_unet": 1.35,
    "sd_vae": 2.2,
    "pixart": 1.1,
    "doctr_db": 1.4,
    "doctr_crnn": 2.0,
    "llm_token": 1.1,
    "branchy": 1.6,
}
"""The fastest correct peer's time over Vitrify's."""


@dataclass(frozen=True)
class Suite:
    name: str
    purpose: str
    workloads: tuple[str, ...]
    engines: tuple[str, ...]
    tables: tuple[Table, ...]
    targets: Mapping[str, float] = field(default_factory=dict)
    batch: int = 1
    warm_start: bool = False
    keeps_processes: bool = False
    """Whether each engine takes all the models in one process."""
    subject: type[Engine] = Vitrify
    is_lossy: bool = False
    """Whether the reference is Vitrify in float32, and not eager. Such a suite has many engines,
    so they share processes, compile side by side, and take few rounds if their calls are long."""


def _lossy(name: str, purpose: str, workloads: tuple[str, ...], *engines: str) -> Suite:
    return Suite(name, purpose, workloads, (SUBJECT, *engines), lossy_tables.TABLES, is_lossy=True)


_SUITES = (
    Suite(
        "speed",
        "every workload beside every peer: time, cold first call, memory and task counts",
        tuple(WORKLOADS),
        EVERYONE,
        (
            tables.times,
            tables.summary,
            tables.bandwidth,
            tables.variants,
            tables.first_calls,
            tables.own_share,
            tables.memory,
            tables.tasks,
            tables.errors,
        ),
        TARGETS,
        subject=engines.InPlaceSubject,
    ),
    Suite(
        "mobile",
        "six mobile networks at two sizes, under vitrify.compile, beside every peer",
        tuple(MOBILE),
        EVERYONE,
        (tables.times, tables.summary, tables.tasks, tables.errors),
        dict.fromkeys(MOBILE, 1.1),
        keeps_processes=True,
        subject=engines.InPlaceSubject,
    ),
    Suite(
        "batch",
        "batch 8 beside every peer, and a symbolic batch size beside a static one",
        ("resnet50", "bert"),
        (*EVERYONE, SymbolicVitrify.name),
        (tables.times, tables.variants, tables.errors),
        TARGETS,
        batch=8,
    ),
    Suite(
        "exported",
        "a saved program, in a process without PyTorch, beside torch.compile",
        tuple(WORKLOADS),
        (SUBJECT, exported.Loaded.name),
        (tables.times, tables.variants, tables.errors),
        keeps_processes=True,
        subject=exported.Exporting,
    ),
    Suite(
        "architectures",
        "small models from timm and transformers beside eager",
        tuple(ARCHITECTURES),
        ("eager", SUBJECT),
        (tables.times, tables.summary),
        dict.fromkeys(ARCHITECTURES, 1.0),
        keeps_processes=True,
    ),
    Suite(
        "overhead",
        "the cost of a call, on a graph of three small operations",
        ("three_operations",),
        ("inductor", SUBJECT),
        (tables.times,),
        {"three_operations": 1.0},
    ),
    Suite(
        "start",
        "the first call, with empty caches and with full ones, and a call's time outside kernels",
        ("resnet50", "mobilenet_v3", "bert", "llm_token"),
        ("inductor", "dynamo", SUBJECT, engines.InPlaceVitrify.name),
        (
            tables.first_calls,
            tables.own_share,
            tables.warm_first_calls,
            tables.start_ratios,
            tables.overheads,
        ),
        warm_start=True,
    ),
    Suite(
        "depth",
        "how the first call grows with ten times the layers",
        ("thin_bert_12", "thin_bert_120"),
        (SUBJECT,),
        (tables.first_calls, tables.own_share),
    ),
    Suite(
        "threads",
        "all threads beside one on the heavy workloads, and task counts",
        ("resnet50", "convmixer", "vit", "bert", "sd_unet", "sd_vae", "pixart", "doctr_db"),
        (SUBJECT, SerialVitrify.name),
        (tables.times, tables.variants, tables.tasks),
    ),
    _lossy(
        "token",
        "compressed and 16-bit weights on one token, autoquant, and offloaded memory",
        ("llm_token",),
        *map(variant, ("int8wo", "int4wo", "fp8wo", "fp6", "int8dq", "int4dq")),
        *map(variant, ("bfloat16", "float16")),
        lossy.AUTOQUANT,
        *lossy.OFFLOADED,
    ),
    _lossy(
        "schemes",
        "every scheme, sparsity and autoquant beside float32",
        ("bert", "pixart"),
        *lossy.SINGLE_SCHEMES,
        lossy.AUTOQUANT,
    ),
    _lossy(
        "schemes-batch",
        "every scheme and sparsity beside float32, at batch 4 and 8",
        ("bert@4", "bert@8", "pixart@4", "pixart@8"),
        *lossy.SINGLE_SCHEMES,
    ),
    _lossy(
        "int8",
        "int8dq beside ONNX Runtime's dynamic int8, and torchao's under Inductor",
        ("bert", "vit", "pixart"),
        *lossy.DYNAMIC_PEERS,
        variant("int8dq"),
    ),
    _lossy(
        "int8-whole",
        "layers and attention in int8, beside ONNX Runtime's and OpenVINO's calibrated int8",
        ("resnet50", "mobilenet_v3", "mobilenet_v2-256", "bert"),
        lossy.OnnxRuntimeInt8.name,
        *lossy.STATIC_PEERS,
        *lossy.WHOLE_INT8,
    ),
    _lossy(
        "half",
        "16-bit models and autocast beside float32, and the peers' bfloat16",
        ("bert",),
        *lossy.BFLOAT16_PEERS,
        *lossy.HALF_PRECISION,
    ),
)

SUITES = {suite.name: suite for suite in _SUITES}
