"""Has PyTorch's operations on lists of tensors take the mark off each storage that they write to.

On a GPU, fused optimisers and the `_foreach` operations write through pointers that they took for
reading, so neither copy-on-write nor, through `.data`, a version would show it.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch._library.utils import lookup_op

from vitrify._torch import module_calls

_PREFIXES = ("aten::_foreach_", "aten::_fused_", "aten::_amp_foreach_")
_KEY = torch._C.DispatchKey.BackendSelect
"""Every call passes it last, also under inference mode, and these have no kernel there."""


@functools.cache
def install() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
        if name.startswith(_PREFIXES):
            operation = lookup_op(name)
            if written := _written_lists(operation):
                kernel = functools.partial(_write, operation, written)
                library.impl(operation, kernel, _KEY.name, with_keyset=True)
    return library


def _written_lists(operation: Any) -> list[int]:
    return [
        position
        for position, argument in enumerate(operation._schema.arguments)
        if argument.is_write and isinstance(argument.type, torch.ListType)
        if not argument.kwarg_only
    ]


@module_calls.never_traced_alone
def _write(operation: Any, written: list[int], keys: Any, *args: Any, **kwargs: Any) -> Any:
    for position in written:
        for tensor in args[position]:
            if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided:
                tensor.data_ptr()
    return operation.redispatch(keys.remove(_KEY), *args, **kwargs)
