"""Who asks about a symbolic size during a trace, and so what may depend on the answer."""

import enum
import functools
import traceback
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import _prims_common
from torch.fx.experimental import sym_node, symbolic_shapes

from vitrify import _torch

_GO_BETWEENS = (torch.__file__, sym_node.__file__, symbolic_shapes.__file__)
"""The files between code that asks about a symbolic number, and the answer."""

_OPERATIONS_FOLDERS = (_torch.TORCH_FOLDER, f"{Path(__file__).parent}/")

_ONLY_CHOOSE_LAYOUTS = frozenset(
    [
        *("view", "_unsafe_view", "view_as", "reshape", "reshape_as", "flatten", "unflatten"),
        *("contiguous", "is_contiguous", "sym_is_contiguous", "clone", "to", "_to_copy"),
        *("copy", "copy_", "empty", "empty_like", "empty_permuted", "empty_strided", "cat"),
        *("matmul", "linear", "einsum", "mm", "bmm", "addmm", "baddbmm", "where", "index"),
        *("convolution", "_convolution", "conv1d", "conv2d", "conv3d"),
        *("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
        *("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d"),
        *("batch_norm", "layer_norm", "group_norm", "instance_norm"),
        *("scaled_dot_product_attention", "_scaled_dot_product_flash_attention_for_cpu"),
        *("multi_head_attention_forward", "lstm", "gru", "lstm_cell", "gru_cell"),
    ]
)
"""Like pointwise operations, these compute one function whichever way they go, and the core checks
their shapes for itself."""

_SPELLINGS = {
    "iadd": "add_",
    "isub": "sub_",
    "imul": "mul_",
    "itruediv": "div_",
    "truediv": "div",
    "and_": "bitwise_and",
    "or_": "bitwise_or",
    **dict.fromkeys(("float", "double", "half", "bfloat16", "bool", "long", "type_as"), "to"),
    **dict.fromkeys(("expand", "expand_as"), "view"),
}
"""Python's operators and methods, by an operation that asks what they ask."""


@functools.cache
def only_chooses_layouts(name: str) -> bool:
    """Whether that is all that a function, a method or an operator does with a size's answer."""
    name = _SPELLINGS.get(name, name)
    packet = getattr(torch.ops.aten, name, None)
    overload = getattr(packet, "Tensor", None) or getattr(packet, "default", None)
    return name in _ONLY_CHOOSE_LAYOUTS or torch.Tag.pointwise in getattr(overload, "tags", ())


class Asker(enum.IntEnum):
    """From the one whose questions matter most."""

    MODEL = enum.auto()
    OPERATION = enum.auto()
    """One of PyTorch's, which may give another shape or other values for another answer."""
    LAYOUT = enum.auto()
    """An operation that only chooses strides or a kernel, or takes its most general course."""


def identify(frame: FrameType, offers_a_fallback: bool, is_general: bool) -> Asker:
    """`frame` is the one that needs an answer. That `is_general` if it is what PyTorch would assume
    of a size that it does not know, or only says that two sizes differ."""
    frames = (each for each, _ in traceback.walk_stack(frame))
    asker = next(each for each in frames if each.f_code.co_filename not in _GO_BETWEENS)
    file = asker.f_code.co_filename
    if not (file.startswith(_OPERATIONS_FOLDERS) or offers_a_fallback):
        return Asker.MODEL
    operation = _running_operation(asker)
    name = getattr(operation, "__name__", "").partition(".")[0]
    if name.startswith("squeeze"):
        return Asker.OPERATION
    is_harmless = (
        is_general
        or file == _prims_common.__file__
        or asker.f_code.co_name == "_scatter_meta_output"
        or name in _ONLY_CHOOSE_LAYOUTS
        or torch.Tag.pointwise in getattr(operation, "tags", ())
    )
    return Asker.LAYOUT if is_harmless else Asker.OPERATION


def _running_operation(frame: FrameType) -> Any:
    for each, _ in traceback.walk_stack(frame):
        if each.f_code.co_name in ("__torch_dispatch__", "__torch_function__"):
            operation = each.f_locals.get("func")
            if getattr(operation, "namespace", None) != "prims":
                return operation
    return None
