"""Tensors of any library that speaks DLPack, such as CuPy and JAX."""

import contextlib
import sys
from typing import Any

from vitrify import _core
from vitrify.errors import InputError

_CPU, _CUDA = 1, 2
_HOST_KINDS = (_CPU, 3)
"""DLPack's kinds of device. 3 is the host's pinned memory."""

_DEFAULT_STREAM = 1
"""As DLPack numbers CUDA's. A call on such tensors runs there, and waits for its own end."""


def speaks(value: object) -> bool:
    return hasattr(value, "__dlpack__") and hasattr(value, "__dlpack_device__")


def device_of(value: Any, label: str) -> str:
    kind, ordinal = value.__dlpack_device__()
    if kind not in (*_HOST_KINDS, _CUDA):
        raise InputError(f"{label} is on a device that is neither the CPU nor an NVIDIA GPU")
    return f"cuda:{ordinal}" if kind == _CUDA else "cpu"


def borrow(value: Any, label: str, is_written: bool) -> _core.Borrowed:
    """Its library has the default stream wait for whatever is still computing it."""
    stream = None if device_of(value, label) == "cpu" else _DEFAULT_STREAM
    try:
        try:
            capsule = value.__dlpack__(stream=stream, max_version=(1, 0))
        except TypeError:  # The protocol's way to find that a library predates versions.
            capsule = value.__dlpack__(stream=stream)
    except BufferError as error:
        raise InputError(f"{label} cannot be shared by DLPack: {error}") from None
    if not is_written:
        return _core.Borrowed(capsule)
    # JAX's arrays never change, and its capsules do not say so.
    if not type(value).__module__.startswith("jax"):
        with contextlib.suppress(TypeError):
            return _core.Borrowed.for_writing(capsule)
    raise InputError(f"the program writes to {label}, which is read-only")


class Result:
    """A finished output, for any library's `from_dlpack`."""

    def __init__(self, array: _core.Array, device: str) -> None:
        self._array = array
        self._ordinal = None if device == "cpu" else int(device.partition(":")[2])

    def __dlpack_device__(self) -> tuple[int, int]:
        return (_CPU, 0) if self._ordinal is None else (_CUDA, self._ordinal)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: Any = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a program's output is only shared where it lies")
        return _core.to_capsule(self._array, self._ordinal)


def like(model: Any, result: Result) -> Any:
    """As a tensor of `model`'s library, if that says how to make one."""
    if hasattr(model, "__array_namespace__"):
        library = model.__array_namespace__()
    else:
        library = sys.modules.get(type(model).__module__.partition(".")[0])
    return getattr(library, "from_dlpack", lambda x: x)(result)
