"""Shows NumPy's arrays, PyTorch's tensors and DLPack's to the core, without importing PyTorch.

NumPy has no bfloat16. float32 stands in for it, unless the caller brings that of `ml_dtypes`.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from vitrify import _core
from vitrify._core import DType
from vitrify.errors import InputError
from vitrify.runtime import dlpack

NumPyArray: TypeAlias = NDArray[Any]

_NUMPY_DTYPES = {d: np.dtype(np.uint16 if d is DType.bfloat16 else d.name) for d in DType}
_FROM_NUMPY: dict[np.dtype[Any], DType] = {
    dtype: d for d, dtype in _NUMPY_DTYPES.items() if d is not DType.bfloat16
}
_BFLOAT16_NAN = 0x7FC0


def loaded_torch() -> Any:
    """The module `torch`, if the process has imported it, or else None."""
    torch = sys.modules.get("torch")
    return torch if hasattr(torch, "autograd") else None


def is_tensor(value: object) -> bool:
    torch = loaded_torch()
    return torch is not None and isinstance(value, torch.Tensor)


class Operand:
    """Something that the core reads, or writes if `is_written`. `label` names it in errors."""

    __slots__ = (
        "_borrowed",
        "_copy",
        "_label",
        "_value",
        "device",
        "is_foreign",
        "is_tensor",
        "view",
    )

    def __init__(self, value: Any, dtype: DType, label: str, is_written: bool = False) -> None:
        self._value, self._label = value, label
        self._copy: NumPyArray | None = None
        self.is_tensor = self.is_foreign = False
        self.device = "cpu"
        if isinstance(value, np.ndarray):
            if is_written:
                _require_writable(value.flags.writeable, value.shape, value.strides, label)
            self.view = self._view_array(value, dtype, label)
        elif is_tensor(value):
            self.is_tensor = True
            if value.is_cuda:
                self.device = str(value.device)
            # On a GPU, PyTorch follows strides far sooner than the core, which visits the host.
            self.view = _view_tensor(value, label, makes_dense=value.is_cuda and not is_written)
            if is_written:
                _require_writable(not value.is_neg(), value.shape, value.stride(), label)
        elif isinstance(value, np.generic | int | float) and not is_written:
            self.view = self._view_array(_scalar(value, dtype, label), dtype, label)
        elif dlpack.speaks(value):
            self.is_foreign, self.device = True, dlpack.device_of(value, label)
            self._borrowed = dlpack.borrow(value, label, is_written)
            if (view := self._borrowed.view()) is None:
                raise InputError(f"{label} has a dtype that no program takes")
            self.view = view
            if is_written:
                _require_writable(True, view.shape, view.strides, label)
        else:
            raise InputError(
                f"{label} must be a NumPy array, a PyTorch tensor or another with __dlpack__, not "
                f"{type(value).__name__}"
            )

    def require_reach_of(self, device: str) -> None:
        """A program on a GPU takes the host's memory too."""
        if self.device not in ("cpu", device):
            raise InputError(
                f"{self._label} is on {self.device}, and the program on {device}; move the tensor, "
                f"or the program with to({self.device!r})"
            )

    def _view_array(self, array: NumPyArray, wanted: DType, label: str) -> _core.View:
        if not array.dtype.isnative:
            array = self._copy = array.astype(array.dtype.newbyteorder("="))
        dtype = _FROM_NUMPY.get(array.dtype)
        if dtype is DType.float32 and wanted is DType.bfloat16:
            array = self._copy = _narrow(array)
            dtype = wanted
        elif dtype is None:
            if array.dtype.name != "bfloat16":
                raise InputError(f"{label} must be {wanted.name}, not {array.dtype.name}")
            dtype = DType.bfloat16
        return _core.View(dtype, array.shape, array.strides, array.ctypes.data, array)

    def require_apart_from(self, others: Sequence[Operand]) -> None:
        """The core checks this too, but is shown only the copy of an array that was converted."""
        for other in others:
            is_hidden = other is not self and not (self._copy is None and other._copy is None)
            are_arrays = all(isinstance(x._value, np.ndarray) for x in (self, other))
            if is_hidden and are_arrays and np.shares_memory(self._value, other._value):
                raise InputError(
                    f"the program writes to {self._label}, which shares memory with "
                    f"{other._label}; pass a copy"
                )

    def finish_writing(self) -> None:
        if self.is_tensor:
            loaded_torch().autograd.graph.increment_version(self._value)
        elif self._copy is not None:
            is_narrowed = self._copy.dtype == np.uint16
            self._value[...] = _widen(self._copy) if is_narrowed else self._copy


def empty_array(dtype: DType, shape: Sequence[int]) -> tuple[NumPyArray, _core.View]:
    """bfloat16 is left as bits, for `read_bfloat16`."""
    array = np.empty(shape, _NUMPY_DTYPES[dtype])
    return array, _core.View(dtype, shape, array.strides, array.ctypes.data, array)


def empty_tensor(dtype: DType, shape: Sequence[int], device: str = "cpu") -> tuple[Any, _core.View]:
    torch = loaded_torch()
    try:
        tensor = torch.empty(shape, dtype=getattr(torch, dtype.name), device=device)
    except RuntimeError as error:  # The shape is valid, so this is PyTorch's allocator.
        raise MemoryError(str(error)) from None
    return tensor, _core.View(dtype, shape, (), tensor.data_ptr(), tensor)


def read_bfloat16(bits: NumPyArray, given: Sequence[Any] = ()) -> NumPyArray:
    """As float32, unless one of the arrays that were `given` has a bfloat16 of its own."""
    for value in given:
        if isinstance(value, np.ndarray) and value.dtype.name == "bfloat16":
            return np.asarray(bits.view(value.dtype.newbyteorder("=")))
    return _widen(bits)


def to_numpy(array: _core.Array) -> NumPyArray:
    values: NumPyArray = np.frombuffer(array.tobytes(), _NUMPY_DTYPES[array.dtype])
    values = values.reshape(array.shape)
    return read_bfloat16(values) if array.dtype is DType.bfloat16 else values.copy()


@functools.cache
def _torch_dtypes() -> dict[Any, DType]:
    return {getattr(loaded_torch(), dtype.name): dtype for dtype in DType}


def _view_tensor(tensor: Any, label: str, makes_dense: bool) -> _core.View:
    if not (tensor.is_cpu or tensor.is_cuda):
        raise InputError(f"{label} must be on the CPU or an NVIDIA GPU, not on {tensor.device}")
    dtype = _torch_dtypes().get(tensor.dtype)
    if dtype is None:
        raise InputError(f"{label} is {tensor.dtype}, which no program takes")
    try:
        tensor = tensor.resolve_neg() if tensor.is_neg() else tensor
        tensor = tensor.contiguous() if makes_dense else tensor
        address, shape, strides = tensor.data_ptr(), tensor.shape, tensor.stride()
        size = tensor.element_size()
        has_memory = address != tensor.storage_offset() * size or 0 in shape
    except RuntimeError:
        has_memory = False
    if not has_memory:
        raise InputError(f"{label} must be a plain, dense tensor whose elements are in memory")
    return _core.View(dtype, shape, [stride * size for stride in strides], address, tensor)


def _require_writable(
    is_writable: bool, shape: Sequence[int], strides: Sequence[int], label: str
) -> None:
    is_broadcast = any(size > 1 and not step for size, step in zip(shape, strides, strict=True))
    if not is_writable or (is_broadcast and 0 not in shape):
        raise InputError(f"the program writes to {label}, which is read-only or broadcast")


def _scalar(value: Any, dtype: DType, label: str) -> NumPyArray:
    """Python's own numbers take the dtype that is wanted, if that is of their kind."""
    if isinstance(value, np.generic):
        return np.asarray(value)
    wanted = np.dtype(np.float32) if dtype is DType.bfloat16 else _NUMPY_DTYPES[dtype]
    with np.errstate(over="ignore"):
        if wanted.kind == "f" or (wanted.kind == "b" and isinstance(value, bool)):
            return np.asarray(value, wanted)
    if wanted.kind in "iu" and isinstance(value, int):
        limits = np.iinfo(wanted.name)
        if limits.min <= value <= limits.max:
            return np.asarray(value, wanted)
    raise InputError(f"{label} must be {dtype.name}, which {value!r} is not")


def _narrow(values: NumPyArray) -> NumPyArray:
    """Rounds float32 to the nearest bfloat16, and ties to even."""
    bits = values.view(np.uint32).astype(np.uint64)
    rounded = (bits + np.uint64(0x7FFF) + (bits >> np.uint64(16) & np.uint64(1))) >> np.uint64(16)
    return np.where(np.isnan(values), _BFLOAT16_NAN, rounded).astype(np.uint16)


def _widen(bits: NumPyArray) -> NumPyArray:
    wide = bits.astype(np.uint32)
    wide <<= np.uint32(16)
    return wide.view(np.float32)
