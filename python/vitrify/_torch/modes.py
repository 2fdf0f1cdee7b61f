"""The state of a thread, and the settings of the process, on which a trace depends."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.fx.experimental._config
from torch._C._dynamo.guards import GlobalStateGuard
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes


def are_plain() -> bool:
    """Whether no mode or transform stands between Python and the operations."""
    return not (
        torch._C._len_torch_function_stack()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._functorch.peek_interpreter_stack()
        or torch.autograd.forward_ad._current_level >= 0
    )


def dispatch_keys() -> tuple[int, int]:
    """Those that this thread adds to every tensor's, and those that it takes away."""
    return (
        torch._C._dispatch_tls_local_include_set().raw_repr(),
        torch._C._dispatch_tls_local_exclude_set().raw_repr(),
    )


def describe() -> str:
    cuda = torch.backends.cuda
    attention: tuple[Callable[[], bool], ...] = (
        cuda.flash_sdp_enabled,
        cuda.mem_efficient_sdp_enabled,
        cuda.math_sdp_enabled,
        cuda.cudnn_sdp_enabled,
    )
    facts = (
        torch.__version__,
        torch.version.git_version,
        GlobalStateGuard().__getstate__(),
        dispatch_keys(),
        [is_enabled() for is_enabled in attention],
        torch.backends.mkldnn.enabled,
        torch.backends.cudnn.enabled,
        [
            _settings(each)
            for each in (
                torch._dynamo.config,
                torch.compiler.config,
                torch.fx.experimental._config,
                torch._functorch.config,
            )
        ],
    )
    return repr(facts)


def _settings(config: object) -> list[object]:
    """Folders are left out, and of a collection only the size is taken."""
    entries = vars(config)["_config"].items()
    names = (name for name, x in entries if not (x.alias or getattr(x, "deprecated", False)))
    values = (getattr(config, name) for name in sorted(names))
    return [
        len(value) if isinstance(value, list | set | dict) else value
        for value in values
        if isinstance(value, bool | int | float | list | set | dict)
        or (isinstance(value, str) and os.sep not in value)
    ]


class DispatchMode(TorchDispatchMode):
    """One that also sees branches and loops, and may pass them on."""

    supports_higher_order_operators = True


def unobserved() -> AbstractContextManager[Any]:
    """Within a trace, has operations on real tensors compute, and leave no record."""
    return _disable_current_modes()
