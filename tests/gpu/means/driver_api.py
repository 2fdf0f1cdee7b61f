"""Loads and launches PTX through CUDA's driver interface, on a card or on the stand-in."""

from __future__ import annotations

import ctypes
import functools
from ctypes import byref, c_char_p, c_int, c_void_p

import numpy as np
import torch

HEADER = ".version 7.0\n.target sm_80\n.address_size 64\n"
_ERROR_LOG, _ERROR_LOG_SIZE = 5, 6
_MOST_DYNAMIC_SHARED_BYTES = 8


class DriverError(RuntimeError):
    pass


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call(symbol: str, *arguments: object) -> None:
    if status := getattr(_library(), symbol)(*arguments):
        name, text = c_char_p(), c_char_p()
        _library().cuGetErrorName(status, byref(name))
        _library().cuGetErrorString(status, byref(text))
        raise DriverError(f"{symbol}: {name.value.decode()}: {text.value.decode()}")


def current_stream() -> c_void_p:
    return c_void_p(torch.cuda.current_stream().cuda_stream)


class Kernel:
    """A kernel in the context of PyTorch's current device."""

    def __init__(self, text: str, name: str = "kernel") -> None:
        call("cuInit", 0)
        context, module, self.function = c_void_p(), c_void_p(), c_void_p()
        call("cuDevicePrimaryCtxRetain", byref(context), torch.cuda.current_device())
        call("cuCtxSetCurrent", context)
        log = ctypes.create_string_buffer(4096)
        options = (c_int * 2)(_ERROR_LOG, _ERROR_LOG_SIZE)
        values = (c_void_p * 2)(ctypes.addressof(log), len(log))
        try:
            call("cuModuleLoadDataEx", byref(module), text.encode(), 2, options, values)
        except DriverError as error:
            raise DriverError(f"{error}\nlog: {log.value.decode()}") from None
        call("cuModuleGetFunction", byref(self.function), module, name.encode())

    def allow_shared_bytes(self, size: int) -> None:
        call("cuFuncSetAttribute", self.function, _MOST_DYNAMIC_SHARED_BYTES, size)

    def launch(
        self,
        *arguments: torch.Tensor | int,
        grid: tuple[int, ...] = (1,),
        threads: int = 32,
        shared_bytes: int = 0,
    ) -> None:
        """Queues the kernel on the current stream. An integer may fill 32 or 64 bits."""
        values = [c_void_p(a if isinstance(a, int) else a.data_ptr()) for a in arguments]
        pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
        shape = (*(*grid, 1, 1)[:3], threads, 1, 1)
        call(
            "cuLaunchKernel", self.function, *shape, shared_bytes, current_stream(), pointers, None
        )

    def run(self, *arguments: torch.Tensor | int, **shape: object) -> None:
        self.launch(*arguments, **shape)
        call("cuStreamSynchronize", current_stream())


def upload(array: np.ndarray) -> torch.Tensor:
    """The bytes of an array, on the current device."""
    return torch.from_numpy(np.frombuffer(array.tobytes(), np.uint8).copy()).cuda()


def download(tensor: torch.Tensor, dtype: type) -> np.ndarray:
    return tensor.cpu().numpy().view(dtype)
