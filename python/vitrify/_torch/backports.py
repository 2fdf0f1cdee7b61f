"""What the newest PyTorch does by itself, for the older ones. Each goes when its release does."""

import functools
import operator
from typing import Any

import torch
import torch._meta_registrations
from torch import Tensor, fx
from torch._dynamo import trace_rules
from torch._dynamo.variables import SkipFunctionVariable
from torch._subclasses import fake_impls

_ENCODER_LAYER = "aten::_transformer_encoder_layer_fwd"
_UNPACK = "torch.nn.utils.rnn.pad_packed_sequence"


def _install() -> None:
    # Without a fake, each `nn.TransformerEncoderLayer` breaks the graph and runs in eager.
    if not torch._C._dispatch_has_kernel_for_dispatch_key(_ENCODER_LAYER, "Meta"):
        torch.library.register_fake(_ENCODER_LAYER, _like_the_first)
    # Tracing it raises, instead of breaking the graph.
    if _UNPACK not in trace_rules.manual_torch_name_rule_map:
        trace_rules.manual_torch_name_rule_map[_UNPACK] = SkipFunctionVariable
        trace_rules.get_torch_obj_rule_map.cache_clear()
    # The same quotient, without the test of its remainder that ties a pooling to even or odd sizes.
    if torch.__version__ < "2.16":
        vars(torch._meta_registrations)["div_rtn"] = operator.floordiv
        # The fakes of the places and the counts would have the values' dtype.
        vars(fake_impls)["_unique"] = functools.partial(_with_integer_counts, fake_impls._unique)


def _with_integer_counts(unique: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    values, *others = unique(*args, **kwargs)
    return values, *(each.new_empty(each.shape, dtype=torch.int64) for each in others)


def _like_the_first(source: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return source.new_empty(source.shape)


def keep_checks(module: fx.GraphModule) -> None:
    """Turns each `torch._check` in a branch or a loop into an assertion, which tracing keeps."""
    assertion = torch.ops.aten._assert_scalar.default
    for part in module.modules():
        if part is module or not isinstance(part, fx.GraphModule):
            continue
        checks = part.graph.find_nodes(op="call_function", target=torch._check)
        if checks and not part.graph.find_nodes(op="call_function", target=assertion):
            for check in checks:
                condition = check.args[0] if check.args else check.kwargs["cond"]
                check.target, check.args, check.kwargs = assertion, (condition, "check failed"), {}
            part.recompile()


_install()
