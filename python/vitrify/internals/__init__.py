"""Every use of PyTorch's private API. A new release of PyTorch should break only this."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import sympy
import torch
from torch import Tensor, fx, nn

from vitrify import releases

with releases.importing(torch.__version__):
    import torch._decomp
    import torch._dynamo
    from torch._decomp.decompositions import upsample_compute_output_size
    from torch._dynamo import convert_frame
    from torch._dynamo.exc import RestartAnalysis, ShortenTraceback, SkipFrame
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._functorch.aot_autograd import aot_module_simplified
    from torch._guards import TracingContext, detect_fake_mode
    from torch._inductor import config as inductor_config
    from torch._subclasses import FakeTensor
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
    from torch.utils._python_dispatch import is_traceable_wrapper_subclass
    from torch.utils._sympy.printers import PythonPrinter

    from vitrify.internals import analysis, backports

    backports.install()

Operation: TypeAlias = torch._ops.OpOverload
Symbolic: TypeAlias = torch.SymInt | torch.SymFloat | torch.SymBool

DYNAMO_SIGNALS = (RestartAnalysis, SkipFrame)
"""Exceptions that steer Dynamo, and that a backend must let pass."""

COMPILE_LOCK = convert_frame.compile_lock
"""Dynamo holds this for the whole of a compile, the backend's part included."""

THREADS_SHARE_THE_TRACING_FLAG = not hasattr(fx._symbolic_trace, "_is_fx_tracing_tls")

allocate: Callable[[Sequence[int], Sequence[int], torch.dtype], Tensor] = (
    torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
)
"""`torch.empty_strided` on the CPU, without the cost of the dispatcher."""

READ_NUMBER = torch.ops.aten._local_scalar_dense.default
"""What `Tensor.item` is traced as."""

_COMPOSITE_KEYS = (torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd)
"""Where the Python kernels lie that take an operation apart while it is traced."""


# Dynamo


class OutOfMemory(ShortenTraceback, MemoryError):
    """Reaches the user from a backend as it is, where Dynamo would wrap a plain `MemoryError`."""

    def __init__(self, message: str) -> None:
        super().__init__(message, first_useful_frame=None)


def set_dynamo_defaults(settings: Mapping[str, object]) -> None:
    """Changes defaults, since they reach all threads and yield to whatever the user sets."""
    entries = torch._dynamo.config._config  # type: ignore[attr-defined]
    for name in settings.keys() & entries.keys():
        entries[name].default = settings[name]


def is_profiling() -> bool:
    """Whether `torch.profiler` is recording."""
    return torch.autograd.profiler._is_profiler_enabled


def current_model() -> object | None:
    """An object that is the same for all the graphs of one call of `torch.compile`."""
    try:
        return InstructionTranslator.current_tx().output.compiler_fn
    except AttributeError:  # The backend was called by something other than Dynamo.
        return None


is_exporting = contextvars.ContextVar("is_exporting", default=False)
"""Whether `vitrify.export` is tracing."""


def is_tracing_for_vitrify() -> bool:
    return is_exporting.get() or getattr(current_model(), "_compiler_name", None) == "vitrify"


def override_while_tracing(operation: Operation, kernel: Callable[..., Any]) -> None:
    """Puts `kernel` ahead of a composite operation's own, while a graph is traced for Vitrify.

    It may return `NotImplemented`. Eager PyTorch and other backends are not affected.
    """

    def dispatch(original: Callable[..., Any], *args: Any) -> Any:
        result = kernel(*args) if is_tracing_for_vitrify() else NotImplemented
        return original(*args) if result is NotImplemented else result

    for key in _COMPOSITE_KEYS:
        operation.py_kernels[key] = functools.partial(dispatch, operation.py_kernels[key])
    operation._dispatch_cache.clear()


def compile_with_inductor(
    module: fx.GraphModule, inputs: Sequence[Any], mode: str | None
) -> Callable[..., Any]:
    compiled: Callable[..., Any] = torch._TorchCompileInductorWrapper(mode, None, None)(
        module, inputs
    )
    return compiled


def unmark_static(placeholder: fx.Node) -> None:
    """Keeps an input of Dynamo's graph out of `Capture.static_inputs`."""
    placeholder.meta["tensor_dict"] = {
        **placeholder.meta.get("tensor_dict", {}),
        "_dynamo_static_input_type": None,
    }


def detached_examples(inputs: Sequence[Any]) -> list[Any]:
    """Stand-ins that need no gradient, with the symbolic sizes that Dynamo gave the inputs."""
    context = TracingContext.get()
    examples = list(inputs)
    for position, example in enumerate(inputs):
        if isinstance(example, Tensor) and example.requires_grad:
            sizes = context.tensor_to_context.get(example)
            source = sizes.tensor_source if sizes else None
            mode = detect_fake_mode(inputs)
            assert mode is not None
            fake = mode.from_tensor(example, symbolic_context=sizes, source=source)
            with mode:
                examples[position] = fake.detach()
    return examples


# Calls of modules

_Function = TypeVar("_Function", bound=Callable[..., Any])

guard_hooks: Callable[[], Callable[[], None]] = torch._dynamo.config._make_closure_patcher(
    skip_nnmodule_hook_guards=False
)
"""Makes this thread's new graphs notice hooks that come later, until its result is called."""


def never_traced_alone(function: _Function) -> _Function:
    """Dynamo may inline the function, but starts no graph at it."""
    torch._dynamo.eval_frame.skip_code(function.__code__)
    return function


@never_traced_alone
def is_tracing() -> bool:
    """Whether this thread is being traced, or is between the graphs of a compiled function."""
    return (
        torch.compiler.is_dynamo_compiling()
        or torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None
        or torch.compiler.is_exporting()
        or torch._C._is_tracing()
    )


def follow_compiles(start: Callable[[Any], None], end: Callable[[Any], None]) -> None:
    """Has Dynamo call these around each compile. `torch.compiler.reset` makes it forget them."""
    handler = torch._dynamo.callback.callback_handler
    if start not in handler.start_callbacks:
        handler.register_start_callback(start)
        handler.register_end_callback(end)


def call_override(module: nn.Module) -> object | None:
    """What a call of the module runs instead of its hooks and `forward`. Dynamo looks past it."""
    return vars(module).get("_compiled_call_impl")


def set_call_override(module: nn.Module, override: Callable[..., Any] | None) -> None:
    if override is None:
        vars(module).pop("_compiled_call_impl", None)
    else:
        vars(module)["_compiled_call_impl"] = override


@never_traced_alone
def call_with_hooks(module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return module._call_impl(*args, **kwargs)


def forward_hooks(module: nn.Module) -> Sequence[Mapping[int, object]]:
    return module._forward_pre_hooks, module._forward_hooks


def global_hooks() -> tuple[int, ...]:
    """The keys of the forward hooks that are on all modules."""
    home = nn.modules.module
    return *home._global_forward_pre_hooks, *home._global_forward_hooks


def other_compiler(module: nn.Module) -> str | None:
    """What has compiled this module already, if that is not `vitrify.compile`."""
    if isinstance(module, torch.jit.ScriptModule):
        return "TorchScript"
    is_wrapped = isinstance(module, torch._dynamo.OptimizedModule)
    is_compiled = hasattr(call_override(module), "_torchdynamo_orig_callable")
    return "torch.compile" if is_wrapped or is_compiled else None


# AOTAutograd


@dataclass(frozen=True)
class Capture:
    """A graph of ATen operations. It is pure, but for the writes to its inputs that end it."""

    module: fx.GraphModule
    static_inputs: frozenset[int]
    """The positions of the inputs that are attributes of modules."""
    has_side_effects: bool
    written_inputs: Sequence[int]
    """Positions among the inputs of Dynamo's graph. All that are written to are among them."""


@dataclass(frozen=True)
class Inference:
    """What runs a `Capture`."""

    function: Callable[..., Sequence[Any]]
    calls_torch: bool
    """Whether it runs operations that heed the modes of gradients and autocast."""


def capture(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    compile_inference: Callable[[Capture], Inference],
    refuse_training: Callable[..., Any],
    replacements: dict[Operation, Callable[..., Any]],
) -> Callable[..., Any]:
    """Traces Dynamo's graph with AOTAutograd, and wraps what `compile_inference` makes of it."""
    unwrapped = None

    def inference_compiler(traced: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        nonlocal unwrapped
        facts = TracingContext.get().fw_metadata
        assert facts is not None
        mutates = any(info.mutates_data or info.mutates_metadata for info in facts.input_info)
        has_side_effects = mutates or bool(facts.tokens)
        written = [i for i, info in enumerate(facts.input_info) if info.mutates_data]
        if written and (len(facts.input_info) != len(inputs) or _has_subclasses(module)):
            written = list(range(len(inputs)))
        inference = compile_inference(
            Capture(traced, frozenset(facts.static_input_indices), has_side_effects, written)
        )
        function = inference.function
        # AOTAutograd's wrapper is a third of a small call's time, even with nothing to do.
        if not (
            inference.calls_torch
            or has_side_effects
            or len(examples) != len(inputs)
            or facts.num_outputs_aliased
            or facts.dynamic_outputs
            or facts.grad_enabled_mutation is not None
            or _has_subclasses(module)
        ):
            unwrapped = function

        def boxed(arguments: list[Any]) -> Sequence[Any]:
            return function(*arguments)

        boxed._boxed_call = True  # type: ignore[attr-defined]
        return boxed

    # Inlining nested regions loses nothing: equal kernels are compiled once anyway.
    with contextlib.suppress(ImportError):
        from torch._higher_order_ops.passes.inline_invoke_subgraph import inline_invoke_subgraph

        module = inline_invoke_subgraph(module)
    _touch_operands_of_control_flow(module)
    backports.keep_checks(module)
    trace = functools.partial(
        aot_module_simplified,
        module,
        inputs,
        fw_compiler=refuse_training,
        inference_compiler=inference_compiler,  # type: ignore[arg-type]
        decompositions=replacements,
        keep_inference_input_mutations=True,
    )
    # The flag keeps random numbers that nothing reads, without which the later ones would differ.
    with whole_interpolation(), inductor_config.patch(fallback_random=True):
        wrapped = analysis.skipped_if_pure(module, inputs, trace)
    return unwrapped or wrapped


def _touch_operands_of_control_flow(module: fx.GraphModule) -> None:
    """Has an ordinary operation read each operand of a branch or a loop first.

    That brings a view of an updated tensor up to date. Control flow would do so untraced, and leave
    a fake tensor in the graph as a constant.
    """
    for part in module.modules():
        if not isinstance(part, fx.GraphModule):
            continue
        calls = [node for node in part.graph.nodes if is_higher_order(node.target)]
        for call in calls:
            for operand in call.all_input_nodes:
                if isinstance(operand.meta.get("example_value"), Tensor):
                    with part.graph.inserting_before(call):
                        part.graph.call_method("detach", (operand,))
        if calls:
            part.recompile()


def _has_subclasses(module: fx.GraphModule) -> bool:
    values = (node.meta.get("example_value") for node in module.graph.nodes)
    return any(isinstance(value, Tensor) and not isinstance(value, FakeTensor) for value in values)


_INTERPOLATIONS = (
    *(f"{kind}{n}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for n in (1, 2, 3)),
    "upsample_linear1d",
    "upsample_bilinear2d",
    "upsample_trilinear3d",
    "upsample_bicubic2d",
)


def _interpolate(operation: Operation, x: Tensor, size: Any, *rest: Any) -> Any:
    *align_corners, factors = rest
    size = upsample_compute_output_size(x.shape, size, factors)
    if type(x.size(0)) is int and x.size(0) == 0:  # PyTorch cannot trace this whole.
        return x.new_empty(*x.shape[:2], *size)
    return operation(x, size, *align_corners, *(factors or ()))


@contextlib.contextmanager
def whole_interpolation() -> Iterator[None]:
    """Sets aside the Python kernels that would shred `interpolate` into index arithmetic.

    Only tracing consults them, and Dynamo traces on one thread at a time.
    """

    def install(operation: Operation, kernels: Mapping[Any, Any]) -> None:
        operation.py_kernels.clear()
        operation.py_kernels.update(kernels)
        operation._dispatch_cache.clear()

    with contextlib.ExitStack() as restore:
        for name in _INTERPOLATIONS:
            overloads = getattr(torch.ops.aten, name)
            whole, by_factors = overloads.default, overloads.vec
            for operation in (whole, by_factors):
                restore.callback(install, operation, dict(operation.py_kernels))
            install(whole, {k: f for k, f in whole.py_kernels.items() if k not in _COMPOSITE_KEYS})
            forward = dict.fromkeys(_COMPOSITE_KEYS, functools.partial(_interpolate, whole))
            install(by_factors, by_factors.py_kernels | forward)
        yield


def builtin_decomposition(operation: Operation) -> Callable[..., Any] | None:
    return torch._decomp.decomposition_table.get(operation)


def trace(function: Callable[..., Any], examples: Sequence[Any]) -> fx.GraphModule:
    """Traces on the fake tensors of the graph that is being compiled, and removes mutation."""
    mode = detect_fake_mode(examples)
    assert mode is not None and mode.shape_env is not None
    with mode, mode.shape_env.ignore_fresh_unbacked_symbols(), torch.no_grad():
        traced: fx.GraphModule = make_fx(function)(*examples)
        if any(mutates(node.target) for node in traced.graph.nodes):
            traced = make_fx(torch.func.functionalize(traced))(*examples)
    return traced


# Operations


def is_operation(target: object) -> bool:
    """Whether this is one overload of an entry of `torch.ops`."""
    return isinstance(target, torch._ops.OpOverload)


def is_higher_order(target: object) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def operation_name(target: Any) -> str:
    """For example "aten.add.Tensor", or "aten.add" for all the overloads."""
    target = getattr(target, "_opoverload", target)
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return str(target)
    if is_higher_order(target):
        return f"higher_order.{target.name()}"
    return str(getattr(target, "__name__", target))


def operation_names() -> set[str]:
    """Every registered operation, with and without its overload."""
    names = set()
    for qualified in torch._C._dispatch_get_all_op_names():
        name, _, overload = qualified.partition(".")
        name = name.replace("::", ".")
        names |= {name, f"{name}.{overload or 'default'}"}
    return names


def operation_exists(name: str) -> bool:
    try:
        found = functools.reduce(getattr, name.split("."), torch.ops)
    except (AttributeError, RuntimeError):
        return False
    return isinstance(found, torch._ops.OperatorBase | torch._ops.OpOverloadPacket)


def mutates(target: Any) -> bool:
    return is_operation(target) and bool(target._schema.is_mutable)


@functools.cache
def _parameters(operation: Operation) -> list[tuple[str, Any, bool]]:
    """Each parameter's name and default, and whether it is a dtype."""
    return [
        (parameter.name, parameter.default_value, "ScalarType" in str(parameter.real_type))
        for parameter in operation._schema.arguments
    ]


_DTYPES_BY_CODE = {3: torch.int32, 4: torch.int64}
"""A schema gives the default of a dtype as a number. These are all that ATen's schemas use."""


def all_arguments(
    operation: Operation, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Any]:
    """A call's arguments in the order of the schema, with the defaults filled in."""
    arguments = list(args)
    for name, default, is_dtype in _parameters(operation)[len(args) :]:
        if is_dtype and default is not None:
            default = _DTYPES_BY_CODE[default]
        arguments.append(kwargs.get(name, default))
    return arguments


# Tensors


def is_plain(tensor: Tensor) -> bool:
    """Whether the elements are simply what the strides find in memory."""
    return tensor.layout == torch.strided and not (
        tensor.is_neg()
        or tensor.is_conj()
        or tensor.is_nested
        or tensor._is_zerotensor()
        or is_traceable_wrapper_subclass(tensor)
    )


def nearest_memory_format(tensor: Tensor) -> torch.memory_format:
    return torch._prims_common.suggest_memory_format(tensor)


def swap_memory(a: torch.UntypedStorage, b: torch.UntypedStorage) -> None:
    """Exchanges the allocations of two storages of one size, each with its way of being freed."""
    if not hasattr(a, "_swap_data_ptr_"):
        raise OSError(f"PyTorch {torch.__version__} cannot hand over a tensor's memory")
    a._swap_data_ptr_(b)


def inner_tensors(tensor: Tensor) -> list[Tensor]:
    """The plain tensors of which a subclass is made, or else the tensor itself."""
    if not is_traceable_wrapper_subclass(tensor):
        return [tensor]
    parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [inner for part in parts if isinstance(part, Tensor) for inner in inner_tensors(part)]


# Symbolic sizes. Nothing here adds a guard.


def expression(number: Symbolic | int) -> sympy.Expr:
    return number.node.expr if isinstance(number, Symbolic) else sympy.sympify(number)


def bounds(expr: sympy.Expr, among: torch.SymInt) -> tuple[int | None, int | None]:
    """The least and the greatest value of an expression in the symbols of `among`, if finite."""
    sizes: Any = among.node.shape_env
    found = sizes.bound_sympy(expr)
    low, high = (int(end) if end.is_Integer else None for end in (found.lower, found.upper))
    return low, high


def hint(expr: sympy.Expr, among: torch.SymInt) -> int | None:
    """The value in the call that was traced, unless that depends on data."""
    sizes: Any = among.node.shape_env
    known = sizes.backed_var_to_val if hasattr(sizes, "backed_var_to_val") else sizes.var_to_val
    value = expr.xreplace(known)
    return int(value) if value.is_number else None


def is_from_data(number: Symbolic) -> bool:
    return bool(free_unbacked_symbols(expression(number)))


def python_source(expr: sympy.Expr) -> str:
    """Python that computes an expression, given its symbols and the modules `math` and `torch`."""
    return str(PythonPrinter().doprint(expr))
