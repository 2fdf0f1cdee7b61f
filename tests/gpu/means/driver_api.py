"""Loads and launches PTX through CUDA's driver interface, on a card or on the stand-in."""

from __future__ import annotations

import ctypes
import functools
from ctypes import byref, c_char_p, c_int, c_uint64, c_void_p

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


def _as_parameter(argument: torch.Tensor | int | bytes) -> c_void_p | ctypes.Array:
    if isinstance(argument, bytes):
        return ctypes.create_string_buffer(argument)
    return c_void_p(argument if isinstance(argument, int) else argument.data_ptr())


def tensor_map(
    tensor: torch.Tensor, box: list[int], windows: list[tuple[int, int, int]] = ()
) -> bytes:
    """Of 16-bit elements, swizzled. All lists have the innermost axis first.

    With `windows`, each a lower corner, an upper corner and a step, `box` is channels and pixels.
    """

    def array(kind: type, numbers: list[int]) -> ctypes.Array:
        return (kind * 5)(*numbers)

    memory = ctypes.create_string_buffer(192)
    start = -ctypes.addressof(memory) % 64
    strides = [2 * stride for stride in tensor.stride()[-2::-1]]
    layout = array(c_uint64, tensor.shape[::-1]), array(c_uint64, strides)
    head = byref(memory, start), 1, tensor.dim(), c_void_p(tensor.data_ptr()), *layout
    tail = array(c_int, [1, *(step for *_, step in windows), 1, 1, 1, 1][:5]), 0, 3, 0, 0
    if windows:
        corners = (array(c_int, [window[i] for window in windows]) for i in (0, 1))
        call("cuTensorMapEncodeIm2col", *head, *corners, *box, *tail)
    else:
        call("cuTensorMapEncodeTiled", *head, array(c_int, box), *tail)
    return memory.raw[start : start + 128]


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
        *arguments: torch.Tensor | int | bytes,
        grid: tuple[int, ...] = (1,),
        threads: int = 32,
        shared_bytes: int = 0,
    ) -> None:
        """Queues the kernel on the current stream. An integer may fill 32 or 64 bits."""
        values = list(map(_as_parameter, arguments))
        pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
        shape = (*(*grid, 1, 1)[:3], threads, 1, 1)
        call(
            "cuLaunchKernel", self.function, *shape, shared_bytes, current_stream(), pointers, None
        )

    def run(self, *arguments: torch.Tensor | int | bytes, **shape: object) -> None:
        self.launch(*arguments, **shape)
        call("cuStreamSynchronize", current_stream())


class _KernelNode(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        ("shape", c_int * 7),
        ("arguments", c_void_p),
        ("unused", c_void_p * 3),
    )


def run_overlapping(first: tuple, second: tuple, threads: int, shared_bytes: int) -> None:
    """Each is a kernel and its arguments. The second starts before the first has ended."""
    graph, executable, nodes = c_void_p(), c_void_p(), (c_void_p(), c_void_p())
    call("cuGraphCreate", byref(graph), 0)
    for node, (kernel, *arguments) in zip(nodes, (first, second), strict=True):
        values = list(map(_as_parameter, arguments))
        pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
        shape = 1, 1, 1, threads, 1, 1, shared_bytes
        launch = _KernelNode(kernel.function, shape, ctypes.addressof(pointers))
        call("cuGraphAddKernelNode_v2", byref(node), graph, None, c_uint64(0), byref(launch))
    programmatic = c_uint64(0x010001)
    call("cuGraphAddDependencies_v2", graph, *map(byref, (*nodes, programmatic)), c_uint64(1))
    call("cuGraphInstantiateWithFlags", byref(executable), graph, c_uint64(0))
    try:
        call("cuGraphLaunch", executable, current_stream())
        call("cuStreamSynchronize", current_stream())
    finally:
        _library().cuGraphExecDestroy(executable)
        _library().cuGraphDestroy(graph)


def upload(array: np.ndarray) -> torch.Tensor:
    """The bytes of an array, on the current device."""
    return torch.from_numpy(np.frombuffer(array.tobytes(), np.uint8).copy()).cuda()


def download(tensor: torch.Tensor, dtype: type) -> np.ndarray:
    return tensor.cpu().numpy().view(dtype)
