"""The stand-in refuses, or gets wrong, whatever a card might."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from ctypes import byref, c_int, c_size_t, c_void_p
from pathlib import Path
from unittest import mock

import probe
import pytest
import standin_control
import torch
from driver_api import HEADER, DriverError, Kernel, call, current_stream

pytestmark = [pytest.mark.standin, pytest.mark.caching, pytest.mark.usefixtures("revived")]

INCREMENT = HEADER + probe.entry(
    "kernel", "ld.global.u32 r1, [in]; add.u32 r1, r1, 1; st.global.u32 [out], r1;"
)


def cell(value: int = 0, device: str = "cuda") -> torch.Tensor:
    return torch.full((1,), value, dtype=torch.int32, device=device)


def increment(source: torch.Tensor | int, target: torch.Tensor | int) -> None:
    Kernel(INCREMENT).launch(source, target, threads=1)


def in_new_process(code: str, **environment: str) -> subprocess.CompletedProcess[str]:
    """Runs code that has the stand-in as `cuda`, with a context, and does not need PyTorch."""
    prelude = f"""from ctypes import *
cuda, context, value, handle = CDLL("libcuda.so.1"), c_void_p(), c_int(), c_void_p()
assert cuda.cuDeviceGetCount(byref(value)) == 3
cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(byref(context), 0), cuda.cuCtxPushCurrent_v2(context)
def load(): return cuda.cuModuleLoadDataEx(byref(handle), {INCREMENT.encode()}, 0, None, None)
"""
    command = [sys.executable, "-S", "-c", prelude + code]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_the_host_faults_on_device_memory() -> None:
    code = "assert cuda.cudaMalloc(byref(handle), c_size_t(40 << 30)) == 0; string_at(handle, 1)"
    assert in_new_process(code).returncode == -signal.SIGSEGV


def test_a_forked_child_cannot_use_the_driver() -> None:
    code = "import os\nif os.fork() == 0: print(load())\nelse: os.wait(); print(load())"
    assert in_new_process(code).stdout.split() == ["3", "0"]


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"STANDIN_CARD": "rtx5090"}, "12 0"),
        ({"STANDIN_CARD": "t4"}, "7 218"),
        ({"STANDIN_CARD": "a100", "STANDIN_DRIVER": "10020"}, "8 222"),
    ],
)
def test_the_environment_chooses_card_and_driver(
    environment: dict[str, str], expected: str
) -> None:
    code = "cuda.cuDeviceGetAttribute(byref(value), 75, 0); print(value.value, load())"
    assert in_new_process(code, **environment).stdout.strip() == expected


def test_loaded_modules_are_saved_once(tmp_path: Path) -> None:
    in_new_process("load(); load()", STANDIN_MODULES=str(tmp_path))
    assert [path.read_text() for path in tmp_path.iterdir()] == [INCREMENT]


def test_work_runs_only_when_a_wait_forces_it() -> None:
    x, y, done = cell(1), cell(), torch.cuda.Event()
    standin_control.reset_counters()
    increment(x, y)
    done.record()
    assert not done.query() and standin_control.pending() > 0
    assert standin_control.host_view(y).item() == 0 and standin_control.counters().waits == 0
    done.synchronize()
    assert standin_control.host_view(y).item() == 2 and standin_control.counters().waits == 1
    (launch,) = standin_control.launches()
    assert launch[:7] == (0, mock.ANY, 0, (1, 1, 1), (1, 1, 1), 0, "kernel")
    assert launch.slots[:2] == (x.data_ptr(), y.data_ptr())


def test_polling_ends_and_events_measure_time() -> None:
    x, start, end = cell(), *(torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    increment(x, x)
    end.record()
    while not end.query():
        pass
    assert start.elapsed_time(end) > 0


@pytest.mark.parametrize("waits", [False, True])
def test_a_stream_sees_another_only_through_an_event(waits: bool) -> None:
    x, y, z, side = cell(10), cell(), cell(), torch.cuda.Stream()
    increment(x, y)
    if waits:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        increment(y, z)
        assert z.item() == (12 if waits else 1)
    torch.cuda.synchronize()


def test_a_call_needs_a_context() -> None:
    kernel, x, errors = Kernel(INCREMENT), cell(), []

    def launch() -> None:
        with pytest.raises(DriverError, match="INVALID_CONTEXT") as caught:
            kernel.launch(x, x, threads=1)
        errors.append(caught)

    thread = threading.Thread(target=launch)
    thread.start()
    thread.join()
    assert errors


def test_handles_and_pointers_belong_to_one_device() -> None:
    kernel, x, stream, event = Kernel(INCREMENT), cell(), torch.cuda.Stream(), c_void_p()
    call("cuEventCreate", byref(event), 0)
    with torch.cuda.device(1):
        y = cell()
        with pytest.raises(DriverError, match="module belongs to another"):
            kernel.launch(y, y, threads=1)
        with pytest.raises(DriverError, match="stream belongs to another"):
            call("cuStreamSynchronize", c_void_p(stream.cuda_stream))
        with pytest.raises(DriverError, match="event belongs to another"):
            call("cuEventRecord", event, None)
        with pytest.raises(DriverError, match="memory belongs to another"):
            call("cuMemsetD8Async", c_void_p(x.data_ptr()), 0, c_size_t(4), None)
        with pytest.raises(DriverError, match="no allocation of this device"):
            Kernel(INCREMENT).run(x, y, threads=1)


def test_calls_are_counted_by_device() -> None:
    standin_control.reset_counters()
    with torch.cuda.device(2):
        x = cell()
        increment(x, x)
        assert x.item() == 1
    assert [count > 0 for count in standin_control.counters().calls] == [False, False, True, False]


def test_a_fault_is_sticky_on_its_device() -> None:
    x = cell()
    increment(0, x)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="out of bounds"):
            torch.cuda.synchronize()
    assert "out of bounds" in standin_control.last_fault()
    assert cell(3, "cuda:1").item() == 3


def test_the_shape_of_a_launch_is_checked() -> None:
    kernel, x = Kernel(INCREMENT), cell()
    for shape in ({"grid": (0,)}, {"grid": (1, 65536)}, {"threads": 1025}, {"shared_bytes": 49153}):
        with pytest.raises(DriverError, match="INVALID_VALUE"):
            kernel.launch(x, x, **shape)
    with pytest.raises(DriverError, match="INVALID_VALUE"):
        kernel.allow_shared_bytes(228 * 1024)
    kernel.allow_shared_bytes(49153)
    kernel.run(x, x, threads=1, shared_bytes=49153)


def test_kernels_and_copies_reach_mapped_host_memory() -> None:
    x, y, address = cell(), cell(), c_void_p()
    call("cuMemHostAlloc", byref(address), c_size_t(8), 3)
    words, four = (c_int * 2).from_address(address.value), c_size_t(4)
    call("cuMemsetD32Async", c_void_p(x.data_ptr()), 1000, c_size_t(1), None)
    call("cuMemcpyDtoDAsync_v2", c_void_p(y.data_ptr()), c_void_p(x.data_ptr()), four, None)
    call("cuMemcpyDtoHAsync_v2", c_void_p(address.value + 4), c_void_p(y.data_ptr()), four, None)
    increment(y, ctypes.addressof(words))
    assert list(words) == [0, 0]
    call("cuStreamSynchronize", current_stream())
    assert list(words) == [1001, 1000]


def test_a_graph_replays_kernels_and_eager_operations() -> None:
    x, y, graph = cell(), cell(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        increment(x, y)
        z = (y * 10).add_(1)
    assert y.item() == 0
    for value in (1, 5):
        x.fill_(value)
        graph.replay()
        assert z.item() == (value + 1) * 10 + 1


def leave_a_stream_unjoined(x: torch.Tensor) -> None:
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        increment(x, x)


FORBIDDEN: dict[str, Callable[[torch.Tensor], object]] = {
    "wait": lambda _: call("cuStreamSynchronize", current_stream()),
    "wait for another stream": lambda _: call("cuStreamSynchronize", None),
    "allocate": lambda _: call("cuMemHostAlloc", byref(c_void_p()), c_size_t(8), 3),
    "copy to the host": lambda x: x.cpu(),
    "wait for uncaptured work": lambda _: torch.cuda.default_stream().record_event().wait(),
    "leave a stream unjoined": leave_a_stream_unjoined,
}


@pytest.mark.parametrize("name", FORBIDDEN)
def test_a_capture_refuses(name: str) -> None:
    # Not torch.cuda.graph, which a failed capture leaves unusable.
    x, graph, process = cell(), c_void_p(), ctypes.CDLL(None)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert process.cudaStreamBeginCapture(current_stream(), 0) == 0
        try:
            FORBIDDEN[name](x)
        except RuntimeError as error:
            assert "captur" in str(error)
        finally:
            status = process.cudaStreamEndCapture(current_stream(), byref(graph))
    assert status == (904 if "unjoined" in name else 901)


def test_a_relaxed_thread_may_allocate_during_a_capture() -> None:
    x, mode, graph = cell(), c_int(2), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call("cuThreadExchangeStreamCaptureMode", byref(mode))
        FORBIDDEN["allocate"](x)
        call("cuThreadExchangeStreamCaptureMode", byref(mode))
        increment(x, x)
    graph.replay()
    assert x.item() == 1


def test_failures_can_be_injected() -> None:
    x = cell()
    with standin_control.failing("cuLaunchKernel", "CUDA_ERROR_OUT_OF_MEMORY", after=1):
        increment(x, x)
        with pytest.raises(DriverError, match="OUT_OF_MEMORY"):
            increment(x, x)
    with standin_control.memory_limit(1 << 20), pytest.raises(torch.OutOfMemoryError):
        torch.empty(1 << 33, device="cuda")
    with standin_control.skipping_kernels():
        increment(x, x)
    increment(x, x)
    assert x.item() == 2
