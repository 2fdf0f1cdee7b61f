"""Rewords the calls of transformers and diffusers that would otherwise be traced once more."""

import functools
import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vitrify import releases
from vitrify._torch import padding_masks
from vitrify.frontend.dynamo import varying_sizes

_SCALING = "diffusers.utils.peft_utils"
_IS_NEWEST = releases.is_newest(torch.__version__)


class Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def run(call: Call, compile_and_run: Callable[[Call], Any]) -> Any:
    """The call is of a method, and starts with its module."""
    if (scaling := _lora_scaling(call.function)) is not None:
        return _scale_in_python(scaling, call, compile_and_run)
    return compile_and_run(_with_mask(call) or call)


# A LoRA's scale


def _lora_scaling(function: Any) -> dict[str, Any] | None:
    """The closure of diffusers' decorator, which multiplies a number in each layer for one call."""
    if getattr(function, "__globals__", {}).get("__name__") != _SCALING:
        return None
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    closure = {name: cell.cell_contents for name, cell in cells}
    return closure if closure.keys() == {"forward_fn", "kwargs_name"} else None


def _scale_in_python(
    closure: Mapping[str, Any], call: Call, compile_and_run: Callable[[Call], Any]
) -> Any:
    """The decorator goes another way for 0 and for 1, but what it decorates only multiplies."""
    forward, settings = closure["forward_fn"], closure["kwargs_name"]

    def run_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # The scale has been taken out. diffusers' own models take no settings for empty ones.
        if kwargs.get(settings) == {} and type(module).__module__.startswith("diffusers."):
            kwargs[settings] = None
        return compile_and_run(Call(forward, (module, *args), kwargs))

    code, values = call.function.__code__, {**closure, "forward_fn": run_forward}
    cells = tuple(types.CellType(values[name]) for name in code.co_freevars)
    decorator = types.FunctionType(code, call.function.__globals__, closure=cells)
    return decorator(*call.args, **call.kwargs)


# Padding


def _with_mask(call: Call) -> Call | None:
    """For a step of `generate`."""
    function, (module, *args), kwargs = call
    cached = varying_sizes.cached_tokens(kwargs.values()) if kwargs else None
    if cached is None or args or not (_IS_NEWEST and _may_go_without_mask(function)):
        return None
    tokens, mask = kwargs.get("input_ids"), kwargs.get("attention_mask")
    tokens = kwargs.get("inputs_embeds") if tokens is None else tokens
    if type(tokens) is not Tensor or tokens.dim() < 2 or tokens.is_nested:
        return None
    if mask is None:
        shape = len(tokens), cached + tokens.size(1)
        seen = torch.ones(shape, dtype=torch.bool, device=tokens.device)
    elif type(mask) is Tensor and mask.dim() == 2:
        seen = mask.to(torch.bool, copy=True, memory_format=torch.contiguous_format)
    else:
        return None
    others = {name: value for name, value in kwargs.items() if name != "attention_mask"}
    return Call(padding_masks.call, (function, module, seen, int(mask is None), mask), others)


@functools.lru_cache(maxsize=256)
def _may_go_without_mask(function: Callable[..., Any]) -> bool:
    parameter = inspect.signature(function).parameters.get("attention_mask")
    return parameter is not None and parameter.default is None
