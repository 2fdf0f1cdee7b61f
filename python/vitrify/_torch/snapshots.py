"""Finds where PyTorch keeps a tensor's fields, so that `_core.Snapshot` can watch them.

If they are not as expected, no tensor is watched, and each call asks about each weight instead.
"""

import ctypes

import torch
from torch import Tensor

from vitrify import _core, releases
from vitrify._torch import storage

_WORD = 8
_STORAGE, _AUTOGRAD, _VERSION = 2, 3, 5
"""Fields of a `TensorImpl`, as src/bindings/snapshot.cpp has them."""
_MOST_WORDS = 32
"""No field that is looked for lies further in."""


def _word(address: int, number: int) -> int:
    return ctypes.c_uint64.from_address(address + number * _WORD).value


def _find(address: int, value: int) -> int:
    return next(number for number in range(_MOST_WORDS) if _word(address, number) == value)


def _autograd_size(tensor: Tensor) -> int:
    def differs(number: int) -> bool:
        states = (tensor.requires_grad_(flag)._cdata for flag in (True, False))
        return len({_word(_word(impl, _AUTOGRAD), number) for impl in states}) > 1

    return next(filter(differs, range(_MOST_WORDS))) + 1


def _describe() -> None:
    probe = torch.empty(7, 11, device="cpu")
    impl = probe._cdata
    if _word(impl, _STORAGE) != probe.untyped_storage()._cdata or _word(impl, _AUTOGRAD):
        return
    if not (_word(probe.requires_grad_()._cdata, _AUTOGRAD) and _word(impl, _VERSION)):
        return
    autograd_size = _autograd_size(probe)
    torch.autograd.graph.increment_version(probe)
    if _word(_word(impl, _VERSION), 2) & 0xFFFFFFFF != probe._version:
        return
    _core.describe_tensors(
        _find(id(probe), impl),
        _find(impl, torch._C._dispatch_keys(probe).raw_repr()) + 1,
        _find(impl, 7) - 1,
        autograd_size,
        storage.SEARCHED_BYTES // _WORD,
    )


if releases.is_known(torch.__version__):
    # The backend may be loaded while a model is being traced, or under `inference_mode`.
    with (
        torch.utils._python_dispatch._disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch.inference_mode(False),
    ):
        _describe()
