"""A probe is a small kernel, its input, and what the PTX manual says that it must give."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np
from driver_api import HEADER, Kernel, download, upload

THREADS = 64
# Each thread has this many bytes of the input and of the output.
SLOT = 64


@dataclasses.dataclass(frozen=True)
class Case:
    """Arrays with a row for each thread. Floats agree within `relative` and `absolute`."""

    inputs: np.ndarray
    outputs: np.ndarray
    relative: float = 0.0
    absolute: float = 0.0


@dataclasses.dataclass(frozen=True)
class Probe:
    name: str
    # It reads at `in` and writes at `out`, and may use what `entry` declares.
    body: str
    case: Callable[[np.random.Generator], Case]


def entry(name: str, body: str) -> str:
    return f"""
.visible .entry {name}(.param .u64 inputs, .param .u64 outputs) {{
  .reg .pred p<4>; .reg .b16 h<8>; .reg .b32 r<16>, thread, lane; .reg .b64 d<4>, in, out;
  .shared .align 16 .b8 tile[{THREADS * SLOT}];
  mov.u32 thread, %tid.x; mov.u32 lane, %laneid; mov.u32 r0, %ctaid.x;
  mad.lo.u32 r0, r0, {THREADS}, thread; mul.wide.u32 d0, r0, {SLOT};
  ld.param.u64 in, [inputs]; cvta.to.global.u64 in, in; add.u64 in, in, d0;
  ld.param.u64 out, [outputs]; cvta.to.global.u64 out, out; add.u64 out, out, d0;
  {body}
  ret;
}}"""


def run(body: str, case: Case) -> np.ndarray:
    """The outputs, in the shape and type of the case's."""
    count = len(case.inputs)
    blocks = -(-count // THREADS)
    slots = np.zeros((blocks * THREADS, SLOT), np.uint8)
    outputs = upload(slots)
    given = np.ascontiguousarray(case.inputs).reshape(count, -1).view(np.uint8)
    slots[:count, : given.shape[1]] = given
    Kernel(HEADER + entry("kernel", body)).run(
        upload(slots), outputs, grid=(blocks,), threads=THREADS
    )
    rows = download(outputs, case.outputs.dtype).reshape(len(slots), -1)
    return rows[:count, : case.outputs.size // count].reshape(case.outputs.shape)


def compare(actual: np.ndarray, case: Case) -> None:
    """Any NaN matches any other. Without a tolerance, zeros must have the same sign."""
    expected = case.outputs
    if expected.dtype.kind != "f":
        same = actual == expected
    else:
        same = np.isclose(actual, expected, case.relative, case.absolute, equal_nan=True)
        if not case.relative and not case.absolute:
            same &= (np.signbit(actual) == np.signbit(expected)) | np.isnan(expected)
    wrong = np.flatnonzero(~same.reshape(len(same), -1).all(1))
    lines = [
        f"thread {i}: {[hex(word) for word in case.inputs[i].view(f'u{case.inputs.itemsize}')]}"
        f" gave {actual[i]}, not {expected[i]}"
        for i in wrong[:5]
    ]
    assert not lines, f"{len(wrong)} threads differ\n" + "\n".join(lines)
