"""What a backend needs of Dynamo."""

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._dynamo
from torch import Tensor, fx
from torch._dynamo import convert_frame
from torch._dynamo.exc import RestartAnalysis, ShortenTraceback, SkipFrame
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import TracingContext, detect_fake_mode

from vitrify._torch import COMPOSITE_KEYS, Operation

SIGNALS = (RestartAnalysis, SkipFrame)
"""Exceptions that steer Dynamo, and that a backend must let pass."""

COMPILE_LOCK = convert_frame.compile_lock
"""Dynamo holds this for the whole of a compile, the backend's part included."""

is_exporting = contextvars.ContextVar("is_exporting", default=False)
"""Whether `vitrify.export` is tracing."""

loading_for: contextvars.ContextVar[object] = contextvars.ContextVar("loading_for", default=None)
"""What `current_model` gives while a frame is loaded, and not traced."""

_is_in_inductor = contextvars.ContextVar("is_in_inductor", default=False)


class OutOfMemory(ShortenTraceback, MemoryError):
    """Reaches the user from a backend as it is, where Dynamo would wrap a plain `MemoryError`."""

    def __init__(self, message: str) -> None:
        super().__init__(message, first_useful_frame=None)


def current_model() -> object | None:
    """An object that is the same for all the graphs of one call of `torch.compile`."""
    if (loading := loading_for.get()) is not None:
        return loading
    try:
        return InstructionTranslator.current_tx().output.compiler_fn
    except AttributeError:  # The backend was called by something other than Dynamo.
        return None


def is_tracing_for_vitrify() -> bool:
    if _is_in_inductor.get():
        return False
    return is_exporting.get() or getattr(current_model(), "_compiler_name", None) == "vitrify"


def override_while_tracing(operation: Operation, kernel: Callable[..., Any]) -> None:
    """Puts `kernel` ahead of a composite operation's own, while a graph is traced for Vitrify.

    It may return `NotImplemented`. Eager PyTorch and other backends are not affected.
    """

    def dispatch(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = kernel(*args) if not kwargs and is_tracing_for_vitrify() else NotImplemented
        return original(*args, **kwargs) if result is NotImplemented else result

    for key in operation.py_kernels.keys() & COMPOSITE_KEYS:
        operation.py_kernels[key] = functools.partial(dispatch, operation.py_kernels[key])
    operation._dispatch_cache.clear()


def compile_with_inductor(
    module: fx.GraphModule, inputs: Sequence[Any], mode: str | None, max_autotune: bool
) -> Callable[..., Any]:
    settings: dict[str, Any] = {"max_autotune": True} if max_autotune else {}
    token = _is_in_inductor.set(True)
    try:
        compiled: Callable[..., Any] = torch._TorchCompileInductorWrapper(mode, settings, None)(
            module, inputs
        )
    finally:
        _is_in_inductor.reset(token)
    return compiled


def is_static(placeholder: fx.Node) -> bool:
    """Whether an input of Dynamo's graph is an attribute of a module."""
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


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
