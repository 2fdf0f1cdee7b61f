"""Has one trace of a transformers model serve padded prompts and others.

`generate` drops a mask that hides nothing, and the model then makes no mask for its attention. Here
the function that makes it is given one in either case. The model's own Python still gets what was
passed. Most models only hand that on, and Dynamo guards on it for any that looks at it. They must
only hand on what is made of it too, or the trace starts again without all this.
"""

import contextlib
import inspect
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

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
from torch._dynamo.variables.lazy import LazyCache

from vitrify._torch import around

IS_UNPADDED = "is_unpadded"
"""The variable of `call` that the graph must take as an input."""

_MAKING = [
    ("transformers.masking_utils", f"create_{kind}causal_mask")
    for kind in ("", "sliding_window_", "chunked_")
]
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


def _does_without(
    mask: Tensor, module: nn.Module, query: Tensor, key: Tensor, is_causal: bool | None
) -> bool:
    """This is traced: whether attention, given no mask, hides the later keys as this one does."""
    if mask.shape[2] != query.shape[2] or mask.shape[3] != key.shape[2]:
        return False
    return bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)


class _Sealed(LazyCache):
    """A mask where eager may have none. Only transformers' attention may look at it."""

    def __init__(self, mask: Any, give_up: Callable[[], NoReturn]) -> None:
        super().__init__(mask.as_proxy().node.meta["example_value"], LocalSource("mask"))
        self.mask, self._give_up = mask, give_up

    def realize(self) -> None:
        self._give_up()


class _Trace:
    def __init__(self) -> None:
        self._stand_ins = 0
        self._has_given_up = False

    def inline(
        self, usual: Callable[..., Any], tx: Any, callee: Any, args: Any, kwargs: Any, **rest: Any
    ) -> Any:
        def trace(function: Any, *arguments: Any) -> Any:
            return usual(tx, UserFunctionVariable(function), list(arguments), {})

        function: Any = callee.fn if type(callee) is UserFunctionVariable else None
        name, earlier = (
            function and _name_of(function.__globals__, function.__code__),
            self._stand_ins,
        )
        if name == _PREPARING and self._may_stand_in(tx, function, args):
            config, embedded, _, cache, _, layer = args[: len(_ITS_PARAMETERS)]
            seen, is_unpadded = (
                VariableBuilder(tx, LocalSource(x, is_input=True))(tx.output.root_tx.f_locals[x])
                for x in ("seen", IS_UNPADDED)
            )
            mask = trace(_stand_in, seen, is_unpadded, config, embedded, cache, layer)
            if mask.is_tensor():
                self._stand_ins, args = earlier + 1, [config, embedded, mask, *args[3:]]
        elif name == _ATTENDING:
            bound = inspect.signature(function).bind(*args, **kwargs)
            given = bound.arguments
            if (mask := _sealed_in(given.get("attention_mask"))) is not None:
                is_causal = given.get("is_causal", ConstantVariable.create(None))
                facts = given["module"], given["query"], given["key"], is_causal
                if not trace(_does_without, mask, *facts).as_python_constant():
                    self._give_up()
                given["attention_mask"] = mask
                args, kwargs = list(bound.args), bound.kwargs
        result = usual(tx, callee, args, kwargs, **rest)
        # For any attention but PyTorch's, eager makes the same mask, and of floats.
        if name in _MAKING and self._stand_ins > earlier and _is_boolean(result):
            return LazyVariableTracker(_Sealed(result, self._give_up))
        return result

    def _may_stand_in(self, tx: Any, function: Any, args: Any) -> bool:
        count = len(_ITS_PARAMETERS)
        is_known = function.__code__.co_varnames[:count] == _ITS_PARAMETERS and len(args) >= count
        is_causal = _name_of(tx.f_globals, tx.f_code) in _MAKING
        return is_known and is_causal and not self._has_given_up and _is_unread_mask(args[2])

    def _give_up(self) -> NoReturn:
        self._has_given_up = True
        raise UnspecializeRestartAnalysis(restart_reason="the model may need to get no mask")


def _name_of(scope: Mapping[str, Any], code: types.CodeType) -> tuple[object, str]:
    return scope.get("__name__"), code.co_name


def _is_boolean(variable: Any) -> bool:
    return variable.is_tensor() and variable.dtype is torch.bool


def _sealed_in(variable: Any) -> Any:
    is_sealed = type(variable) is LazyVariableTracker and type(variable._cache) is _Sealed
    return variable._cache.mask if is_sealed else None


def _is_unread_mask(variable: Any) -> bool:
    is_unread = type(variable) is LazyVariableTracker and not variable.is_realized()
    return is_unread and getattr(variable.source, "name", "") == "L['attention_mask']"


def _call_builtin(usual: Callable[..., Any], callee: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Many models ask whether the mask is a dictionary of masks, which it is in neither case."""
    asks = callee.fn is isinstance and len(args) == 2 and _is_unread_mask(args[0])
    if asks and args[1].is_python_constant() and args[1].as_python_constant() is dict:
        return ConstantVariable.create(False)
    return usual(callee, tx, args, kwargs)


def _as_constant(usual: Callable[..., Any], keywords: Any) -> Any:
    """Dynamo tries whether a dictionary is constant. Any other value that is not ends that."""
    values = keywords.items.values()
    others = [x for x in values if not _is_unread_mask(x) and _sealed_in(x) is None]
    for value in others if len(others) < len(values) else ():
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
