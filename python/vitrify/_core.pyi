"""The C++ core, as src/bindings defines it."""

import enum
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

class Error(RuntimeError): ...
class Unsupported(Error): ...
class IndexOutOfRange(Error, IndexError): ...
class DivisionByZero(Error, ZeroDivisionError): ...
class InternalError(Error): ...

class DType(enum.Enum):
    bool = ...
    uint8 = ...
    int8 = ...
    int16 = ...
    int32 = ...
    int64 = ...
    float16 = ...
    bfloat16 = ...
    float32 = ...
    float64 = ...

class Extent:
    """An integer that may be unknown until a call."""

    def __init__(self, constant: int, /) -> None: ...
    def __add__(self, other: Extent, /) -> Extent: ...
    def __mul__(self, other: Extent, /) -> Extent: ...
    def __floordiv__(self, other: Extent, /) -> Extent: ...
    def __mod__(self, other: Extent, /) -> Extent: ...
    def __neg__(self) -> Extent: ...
    def max(self, other: Extent, /) -> Extent: ...
    def min(self, other: Extent, /) -> Extent: ...
    def with_symbols(self, values: Mapping[int, int], /) -> Extent: ...
    def bounds(self) -> tuple[int, int]:
        """An interval that holds all its values. The ends of int64 stand for the infinities."""

class Value:
    """A node's result, which has a meaning only in its own graph."""

Shape: TypeAlias = Sequence[Extent | int]
Type: TypeAlias = tuple[DType, Shape]
Argument: TypeAlias = Value | bool | int | Extent | float | DType | str | list[Argument] | None

class Graph:
    """A pure computation. Graphs with equal text are equal."""

    def add_symbol(self, low: int, high: int, hint: int, /) -> Extent: ...
    def add_input(self, type: Type, strides: Shape, is_weight: bool, /) -> Value: ...
    def row_major_strides(self, value: Value, /) -> Shape: ...
    def add_output(self, value: Value, strides: Shape, /) -> None: ...
    def add_update(self, value: Value, position: int, /) -> None:
        """Adds an output that overwrites an input. A call returns that input in its place."""
    def require_less_equal(self, a: Extent, b: Extent, what: str, /) -> None:
        """What cannot be proved is checked on entry to each call, and its failure names `what`."""
    def parameter(self, type: Type, /) -> Value: ...
    def branch(
        self,
        condition: Value,
        operands: Sequence[Value],
        then: Sequence[Value],
        otherwise: Sequence[Value],
        /,
    ) -> list[Value]:
        """As src/graph/regions.h describes it, like `parameter` and `loop`."""
    def loop(
        self,
        parameters: Sequence[Value],
        initial: Sequence[Value],
        operands: Sequence[Value],
        next: Sequence[Value],
        /,
    ) -> list[Value]: ...
    def cast(self, value: Value, dtype: DType, /) -> Value: ...
    def size(self) -> int:
        """How many nodes it has."""
    def lower(
        self, name: str, arguments: list[Argument], results: Sequence[Type | None], /
    ) -> list[Value | None]:
        """Adds an ATen call, as src/aten/lower.h describes it, or raises `Unsupported`."""

class CompileReport:
    @property
    def steps(self) -> int: ...
    @property
    def kernels(self) -> int: ...
    @property
    def kernels_emitted(self) -> int: ...
    @property
    def kernels_compiled(self) -> int: ...
    @property
    def alternatives_timed(self) -> int: ...
    @property
    def prepared_weights(self) -> int: ...
    @property
    def arena_bytes(self) -> int: ...
    @property
    def seconds(self) -> float: ...
    @property
    def rewriting_seconds(self) -> float: ...
    @property
    def generating_seconds(self) -> float: ...

class StepDescription:
    """As src/compiler/description.h describes it, like `PlanDescription`."""

    algorithm: str
    precision: str
    result: str
    provenance: list[int]
    lead: list[int]
    remarks: list[str]
    flops: int
    bytes: int
    weight_bytes: int

class PlanDescription:
    def describe(self, sizes: Sequence[int], /) -> list[StepDescription]: ...
    def ir(self, kernel: int, /) -> str: ...
    def llvm_ir(self, kernel: int, /) -> str: ...
    def assembly(self, kernel: int, /) -> str: ...

class Compiled:
    @property
    def report(self) -> CompileReport: ...

class Runner:
    """Calls a compiled graph on PyTorch's tensors.

    `allocate(shape, strides, dtype)` makes an output. `conform(tensor, shape, strides, dtype, gpu)`
    replaces an input that lies otherwise than the graph declares. `watch(tensor)` hears of each
    weight from which something was prepared.
    """

    def __init__(
        self,
        graph: Graph,
        compiled: Compiled,
        dtypes: dict[DType, Any],
        allocate: Callable[..., Any],
        conform: Callable[..., Any],
        count_threads: Callable[[], int],
        watch: Callable[[Any], None],
    ) -> None: ...
    def run(self, *sizes_then_inputs: Any) -> list[Any]: ...

class DeviceError(RuntimeError):
    """A GPU, or its driver, is missing, too old or has failed. Running in PyTorch is no cure."""

class CudaTarget:
    """As src/cuda/arch.h describes it."""

    multiprocessors: int
    shared_bytes: int
    capability: int
    driver: int
    pinned_tile: int | None
    pinned_parts: int | None

    def __init__(
        self,
        multiprocessors: int,
        shared_bytes: int,
        tf32_matmul: bool = False,
        tf32_convolution: bool = True,
        ordinal: int | None = None,
        capability: int = 80,
        driver: int = 12000,
    ) -> None: ...

class Contest:
    """As src/cuda/select/contests.h describes it."""

    name: str
    ours: Graph
    theirs: Graph
    is_charged: bool
    count: int

class PinnedMemory:
    """Memory of the host's, which any card can reach at the same address."""

    address: int

    def __init__(self, ordinal: int, size: int) -> None: ...

def input_layouts(graph: Graph, /) -> list[tuple[DType, tuple[int, ...], tuple[int, ...]]]:
    """The dtype, the shape and the strides of each, at the typical sizes."""

class CardFacts:
    name: str
    target: CudaTarget
    hertz: float
    bytes_per_second: float
    obstacle: str
    """Why Vitrify cannot use it, or nothing."""

class CudaRunner:
    """Calls a graph on PyTorch's tensors, on one GPU. The inputs at `on_host` are on the CPU.

    `host` is an `execution.gpu.host.Host`. `specialize(precision, leads)` gives the code for what
    `host.precision()` says, and for weights that lie as `with_unaligned_inputs` has it.
    """

    def __init__(
        self,
        graph: Graph,
        ordinal: int,
        on_host: Sequence[int],
        dtypes: dict[DType, Any],
        host: object,
        specialize: Callable[[int, Mapping[int, int]], Compiled],
    ) -> None: ...
    def run(self, *sizes_then_inputs: Any) -> list[Any]: ...

class StorageHooks:
    """As src/bindings/storage.cpp describes it."""

    def __init__(
        self, storage_of: Callable[[Any], int], hook_offset: int, check_offset: int
    ) -> None: ...
    def is_unwritten(self, tensor: Any, /) -> bool: ...
    def mark_unwritten(self, tensor: Any, /) -> None: ...

class Snapshot:
    """As src/bindings/snapshot.h describes it."""

    def watch_fields(self, value: object, /) -> bool: ...
    def watch_class_of(self, value: object, /) -> None: ...
    def watch_dict_of(self, value: object, /) -> bool: ...
    def watch_class(self, kind: type, /) -> bool: ...
    def watch_items(self, container: object, /) -> bool: ...
    def watch_tensor(self, tensor: Any, /) -> bool: ...
    def watch_contents(self, tensor: Any, /) -> None: ...
    def remember(self, objects: tuple[Any, ...], /) -> None: ...
    def recall(self) -> tuple[Any, ...] | None: ...
    def first_change(self) -> int: ...
    def __len__(self) -> int: ...

def describe_tensors(
    impl: int, impl_size: int, rank: int, autograd_size: int, storage_size: int, /
) -> None:
    """Lets snapshots watch tensors. src/bindings/snapshot.cpp says what the numbers are."""

def find_cards() -> list[CardFacts]: ...
def driver_version() -> int: ...
def open_card(ordinal: int, /) -> CudaTarget: ...
def has_serial_work(graph: Graph, /) -> bool:
    """Whether it has a long sort or scatter, which a GPU would do in one block or one thread."""

def with_unaligned_inputs(graph: Graph, leads: Mapping[int, int], /) -> Graph: ...
def isolate_buffers(isolates: bool, /) -> None:
    """Gives each temporary on a GPU an allocation of its own, for a checker of bounds."""

class Scheme:
    """A row of the table in src/passes/schemes.cpp."""

    name: str
    group: int
    is_static: bool
    allows_sparsity: bool
    covers_convolutions: bool

class Layer:
    """As src/passes/layers.h describes it."""

    source: int
    family: int
    is_convolution: bool
    is_thin: bool
    is_depthwise: bool
    is_table: bool
    can_be_observed: bool
    can_be_adjusted: bool
    is_nested: bool
    channels: int
    rows: int
    depth: int
    columns: int

Choice: TypeAlias = tuple[str | None, bool, bool]
"""A scheme's name, whether to prune, and whether the codes are adjusted."""

class Quantizer:
    """A graph and its layers. src/passes/quantize.h describes the graphs that it makes."""

    def __init__(
        self, graph: Graph, fold_scales: bool, with_tables: bool = False, for_gpu: bool = False
    ) -> None: ...
    def layers(self) -> list[Layer]: ...
    def origin(self, layer: Layer, /) -> int:
        """The node of the given graph that is the layer, or the branch or loop around it."""
    def quantize(self, choices: Sequence[Choice], /) -> Graph: ...
    def observe(self, with_activations: bool, /) -> Graph: ...
    def describe_rounding(self, layer: int, scheme: str, /) -> Graph: ...
    def check_pruning(self) -> Graph: ...
    def variants(self, family: int, choices: Sequence[Choice], /) -> list[Graph]:
        """A family of layers alone, under each choice."""
    def time(
        self, family: int, choices: Sequence[Choice], threads: int, allow_bfloat16: bool, /
    ) -> list[float]:
        """The seconds that a family of layers takes under each choice. They are kept on disk."""

def schemes() -> list[Scheme]: ...
def remember(key: str, data: bytes, /) -> None:
    """Keeps bytes in the cache on disk, for `recall`."""

def recall(key: str, /) -> bytes | None: ...
def compile(
    graph: Graph,
    freeze: bool,
    extra_weight_memory: int | None,
    disabled_passes: Sequence[str],
    tuning_threads: int,
    allow_bfloat16: bool,
    quantize_attention: bool,
    observer: Callable[[str, str], None] | None,
    card: CudaTarget | None = None,
    identity: str | None = None,
    referee: Callable[[list[Contest]], list[bool]] | None = None,
) -> Compiled:
    """Generates code for this processor, or for `card`. src/compiler/compile.h has the options."""

def host_isa() -> str: ...
def host_instructions() -> dict[str, str]:
    """For "int8" and "bfloat16", the matrix instruction that a large product takes, if any."""

def optional_passes() -> list[str]: ...
def supported_operations() -> list[str]: ...
def forget_weights(begin: int, size: int, /) -> None: ...
def unbind_weights() -> None: ...
def hash_contents(begin: int, size: int, maps_file: bool, /) -> int: ...
def offload(begin: int, size: int, file: int, /) -> int: ...
def unmap_files(begin: int, size: int, /) -> None: ...
def is_held_in_memory(file: int, /) -> bool: ...
def time_steps(function: Callable[[], object]) -> list[tuple[str, int, int, float, bool]]:
    """Each launch's kernel, tasks, multiply-adds, seconds, and if it joins the last's phase."""

def time_runs(
    function: Callable[[], object],
) -> list[tuple[PlanDescription, list[int], list[tuple[int, float, float]]]]:
    """Each run of a program in this thread: its sizes, and each launch's kernel, start and length.

    Times are in seconds, on the clock of `time.monotonic`.
    """

def measure_peak_flops(threads: int, /) -> float: ...
def measure_bandwidth(threads: int, size: int, /) -> float: ...
def cache_folder() -> tuple[str, bool] | None:
    """Where kernels are cached, and whether that folder is private enough to be used."""

def cache_capacity() -> int: ...
def cache_usage() -> tuple[int, int]:
    """How many entries the cache holds, and the bytes that it takes."""

def clear_cache() -> None: ...
def threads_beside_pytorch(count: int, /) -> int:
    """How many threads to use when PyTorch uses `count`, which may ignore a container's quota."""

def llvm_version() -> str: ...
def prepared_bytes() -> int: ...
def completed_runs() -> int: ...

class BadFile(Error, ValueError):
    """A file is damaged, of another kind, from a newer release, or past a limit of the format."""

class View:
    """A tensor in somebody else's memory, which `owner` keeps alive. Strides are in bytes."""

    shape: list[int]
    strides: list[int]

    def __init__(
        self,
        dtype: DType,
        shape: Sequence[int],
        strides: Sequence[int],
        address: int,
        owner: object,
    ) -> None: ...

class Array:
    """A read-only, row-major tensor."""

    @property
    def dtype(self) -> DType: ...
    @property
    def shape(self) -> list[int]: ...
    def tobytes(self) -> bytes: ...
    def view(self) -> View: ...
    def copy_to(self, to: View) -> None:
        """`to` has its dtype and shape."""

class Borrowed:
    """Another library's tensor, from its DLPack capsule."""

    def __init__(self, capsule: object) -> None: ...
    @staticmethod
    def for_writing(capsule: object) -> Borrowed:
        """Raises `TypeError` if it is read-only."""
    def view(self) -> View | None:
        """It lasts as long as this does. None if no program takes its dtype."""

def to_capsule(array: Array, ordinal: int | None) -> object: ...
def allocate_on_host(dtype: DType, shape: Sequence[int], /) -> Array: ...

class Port:
    @property
    def name(self) -> str: ...
    @property
    def dtype(self) -> DType: ...
    @property
    def min_shape(self) -> list[int]: ...
    @property
    def opt_shape(self) -> list[int]: ...
    @property
    def max_shape(self) -> list[int]: ...
    @property
    def dimensions(self) -> list[str]: ...
    @property
    def is_written(self) -> bool: ...

class Archive:
    """What a file holds."""

    def __init__(
        self,
        graph: Graph,
        *,
        symbols: Sequence[str],
        inputs: Sequence[str],
        outputs: Sequence[str],
        tensors: Mapping[str, View],
        aliases: Mapping[str, str],
        structure: str,
        freeze: bool,
        extra_weight_memory: int | None,
        disabled_passes: Sequence[str],
        max_autotune: bool,
        allow_bfloat16: bool,
        quantize_attention: bool = False,
        measured: Sequence[int] = (),
        random: str | None = None,
    ) -> None:
        """Copies the tensors that are needed, and encodes those that the graph quantizes."""

    @staticmethod
    def open(path: str | os.PathLike[str]) -> Archive: ...
    @staticmethod
    def from_bytes(data: bytes) -> Archive: ...
    def save(self, path: str | os.PathLike[str]) -> None: ...
    def to_bytes(self) -> bytes: ...
    def only(self, entry: int, name: str, sizes: Mapping[str, int]) -> Archive:
        """With that entry alone, under this name, and with some of its sizes fixed."""

    def with_file(self, name: str, data: bytes) -> Archive: ...
    @staticmethod
    def combine(parts: Sequence[Archive]) -> Archive: ...

def describe_suitable(given: int, low: int, high: int, suits: Callable[[int], bool]) -> str | None:
    """What a size must be, such as "a multiple of 32, such as 192 or 224"."""

class Model:
    """An archive, compiled. Where `threads` is 0, it uses as many as the process may."""

    def __init__(
        self, archive: Archive, threads: int, device: str = "cpu", is_lazy: bool = False
    ) -> None: ...
    @property
    def device(self) -> str: ...
    def allocate(self, dtype: DType, shape: Sequence[int], /) -> Array:
        """On its device."""

    def session(self) -> Model: ...
    @property
    def entries(self) -> list[str]: ...
    @property
    def files(self) -> dict[str, Array]: ...
    def find_entry(self, name: str) -> int: ...
    def structure(self, entry: int) -> str: ...
    def inputs(self, entry: int) -> list[Port]: ...
    def outputs(self, entry: int) -> list[Port]: ...
    def keeps_rows_apart(self, entry: int) -> bool:
        """Whether each row of the outputs provably depends on that row of the inputs alone."""

    @property
    def report(self) -> CompileReport: ...
    @property
    def prepared_bytes(self) -> int: ...
    def output_shapes(self, entry: int, inputs: Sequence[View]) -> list[list[int]] | None:
        """None if they depend on data."""

    def run(
        self,
        entry: int,
        inputs: Sequence[View],
        outputs: Sequence[View],
        threads: int,
        stream: int,
        waits: bool,
        /,
    ) -> None: ...
    def call(
        self,
        entry: int,
        inputs: Sequence[View],
        threads: int,
        stream: int,
        keeps_outputs_there: bool,
        /,
    ) -> list[Array]: ...
    def seed(self, seed: int) -> None: ...
    def refittable(self) -> dict[str, tuple[DType, list[int]]]: ...
    def refit(self, tensors: Mapping[str, View], threads: int) -> None: ...
    def state(self) -> dict[str, Array]: ...
    def reset_state(self) -> None: ...
    def archive(self) -> Archive: ...

# Applications, which src/apps/ documents

class Tokenizer:
    def __init__(self, json: str) -> None: ...
    def encode(self, text: str, is_framed: bool) -> list[int]: ...
    def decode(self, tokens: Sequence[int]) -> str: ...

class Application:
    def __init__(self, model: Model) -> None: ...
    @property
    def text_names(self) -> list[str]: ...
    @property
    def generates(self) -> bool: ...
    def tokenize(self, texts: Mapping[str, Sequence[str]]) -> dict[str, Array]: ...

class Request:
    prompts: Sequence[str]
    samples: View | None
    chat: bool
    language: str | None
    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    repetition_penalty: float | None
    seed: int | None
    stop: Sequence[str]
    threads: int

class Piece:
    @property
    def row(self) -> int: ...
    @property
    def token(self) -> int: ...
    @property
    def text(self) -> str: ...
    @property
    def end(self) -> int: ...

class Generation:
    def __init__(self, model: Model, application: Application, request: Request) -> None: ...
    def time_kernels(self) -> float:
        """Of the next token, which it then skips."""
    def next(self) -> list[Piece]: ...
