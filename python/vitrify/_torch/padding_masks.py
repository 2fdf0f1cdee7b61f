"""Has one trace of a transformers model serve padded prompts and others.

`generate` drops a mask that hides nothing, and the model then makes no mask for its attention. Here
the function that makes it is given one in either case. The model's own Python still gets what was
passed. Most models only hand that on, and Dynamo guards on it for any that looks at it.
"""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.exc import UnspecializeRestartAnalysis
from torch._dynamo.source import LocalSource
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import (
    BuiltinVariable,
    ConstantVariable,
    ConstDictVariable,
    LazyVariableTracker,
    UserFunctionVariable,
)
from torch._dynamo.variables.builder import VariableBuilder

from vitrify._torch import around

IS_UNPADDED = "is_unpadded"
"""The variable of `call` that the graph must take as an input."""

_PREPARING = "transformers.masking_utils", "_preprocess_mask_arguments"
_ITS_PARAMETERS = "config", "inputs_embeds", "attention_mask", "cache", "position_ids", "layer_idx"
_ATTENDING = "transformers.integrations.sdpa_attention", "sdpa_attention_forward"


def call(
    forward: Callable[..., Any],
    module: nn.Module,
    seen: Tensor,
    is_unpadded: int,
    attention_mask: Tensor | None,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """What is compiled. `seen` is the mask as booleans, and all true if there is none."""
    return forward(module, *args, attention_mask=attention_mask, **kwargs)


def _stand_in(
    seen: Tensor, is_unpadded: int, config: Any, embedded: Tensor, cache: Any, layer: int
) -> Tensor | None:
    """This is traced. Kernels that take `is_unpadded` for 1 find that they need no mask."""
    if cache is None or config._attn_implementation not in ("sdpa", "eager"):
        return None
    keys, dropped = cache.get_mask_sizes(embedded.shape[1], layer)
    if seen.shape[0] != embedded.shape[0] or seen.shape[1] != keys + dropped:
        return None
    return seen | (torch.full((), is_unpadded, device=seen.device) > 0)


def _needs_no_mask(module: nn.Module, is_causal: bool | None) -> bool:
    """This is traced: whether attention hides the later keys by itself, as the mask would."""
    return bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)


class _Trace:
    def __init__(self) -> None:
        self._has_stood_in = self._has_given_up = False

    def inline(
        self, usual: Callable[..., Any], tx: Any, callee: Any, args: Any, kwargs: Any, **rest: Any
    ) -> Any:
        def trace(function: Any, *arguments: Any) -> Any:
            return usual(tx, UserFunctionVariable(function), list(arguments), {})

        function: Any = callee.fn if type(callee) is UserFunctionVariable else None
        name = function and (function.__globals__.get("__name__"), function.__code__.co_name)
        if name == _PREPARING and self._may_stand_in(function, args):
            config, embedded, _, cache, _, layer = args[: len(_ITS_PARAMETERS)]
            seen, is_unpadded = (
                VariableBuilder(tx, LocalSource(x, is_input=True))(tx.output.root_tx.f_locals[x])
                for x in ("seen", IS_UNPADDED)
            )
            mask = trace(_stand_in, seen, is_unpadded, config, embedded, cache, layer)
            if mask.is_tensor():
                self._has_stood_in, args = True, [config, embedded, mask, *args[3:]]
        elif name == _ATTENDING and self._has_stood_in:
            given = inspect.signature(function).bind(*args, **kwargs).arguments
            is_causal = given.get("is_causal", ConstantVariable.create(None))
            if not trace(_needs_no_mask, given["module"], is_causal).as_python_constant():
                self._has_stood_in, self._has_given_up = False, True
                raise UnspecializeRestartAnalysis(restart_reason="attention is not causal")
        return usual(tx, callee, args, kwargs, **rest)

    def _may_stand_in(self, function: Any, args: Any) -> bool:
        count = len(_ITS_PARAMETERS)
        is_known = function.__code__.co_varnames[:count] == _ITS_PARAMETERS and len(args) >= count
        return is_known and not self._has_given_up and _is_unread_mask(args[2])


def _is_unread_mask(variable: Any) -> bool:
    is_unread = type(variable) is LazyVariableTracker and not variable.is_realized()
    return is_unread and variable.source.name == "L['attention_mask']"


def _call_builtin(usual: Callable[..., Any], callee: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Many models ask whether the mask is a dictionary of masks, which it is in neither case."""
    asks = callee.fn is isinstance and len(args) == 2 and _is_unread_mask(args[0])
    if asks and args[1].is_python_constant() and args[1].as_python_constant() is dict:
        return ConstantVariable.create(False)
    return usual(callee, tx, args, kwargs)


def _as_constant(usual: Callable[..., Any], keywords: Any) -> Any:
    """Dynamo tries whether a dictionary is constant. Any other value that is not ends that."""
    if any(map(_is_unread_mask, keywords.items.values())):
        for value in itertools.filterfalse(_is_unread_mask, keywords.items.values()):
            value.as_python_constant()
    return usual(keywords)


@contextlib.contextmanager
def standing_in() -> Iterator[None]:
    """Around a trace of `call`, under Dynamo's lock."""
    with (
        around(InstructionTranslatorBase, "inline_user_function_return", _Trace().inline),
        around(BuiltinVariable, "call_function", _call_builtin),
        around(ConstDictVariable, "as_python_constant", _as_constant),
    ):
        yield
