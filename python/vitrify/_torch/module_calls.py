"""How a module is called, and what Dynamo sees of that."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch._dynamo
from torch import nn
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import AttrSource
from torch._dynamo.variables.builder import VariableBuilder

from vitrify._torch import replaced

_Function = TypeVar("_Function", bound=Callable[..., Any])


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


class Transparent:
    """While it traces for Vitrify, Dynamo takes one of these for what it wraps."""

    __wrapped__: Callable[..., Any]


@contextlib.contextmanager
def seeing_through() -> Iterator[None]:
    """Around a trace, under Dynamo's lock."""
    usual = VariableBuilder._wrap

    def wrap(builder: VariableBuilder, value: Any) -> Any:
        if not issubclass(type(value), Transparent):
            return usual(builder, value)
        builder.install_guards(GuardBuilder.TYPE_MATCH)
        inner = VariableBuilder(builder.tx, AttrSource(builder.source, "__wrapped__"))
        return inner(value.__wrapped__)

    with replaced(VariableBuilder, "_wrap", wrap):
        yield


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
    _set_attribute(module, "_compiled_call_impl", override)


def _set_attribute(module: nn.Module, name: str, value: object | None) -> None:
    if value is None:
        vars(module).pop(name, None)
    else:
        vars(module)[name] = value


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


def set_replicator(module: nn.Module, replicate: Callable[[], nn.Module] | None) -> None:
    """What `DataParallel` calls for a shallow copy of the module, instead of `replicate`."""
    _set_attribute(module, "_replicate_for_data_parallel", replicate)


def replicate(module: nn.Module) -> nn.Module:
    replica: nn.Module = type(module)._replicate_for_data_parallel(module)
    return replica
