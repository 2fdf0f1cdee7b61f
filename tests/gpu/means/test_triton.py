"""Triton compiles for a named card without one, and shares no mistake with the interpreter."""

import re

import pytest
import torch
from driver_api import DriverError, Kernel

pytestmark = [pytest.mark.standin, pytest.mark.usefixtures("revived")]

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def run(name, grid, *arguments, capability=80, edit=str, **constants):
    """Runs a kernel whose integers are multiples of 16, and returns its PTX."""
    import triton_kernels

    types = [int if isinstance(a, int) else a.dtype for a in arguments]
    compiled = triton_kernels.compile_for(capability, name, types, constants, warps=4, stages=3)
    ptx = edit(compiled.asm["ptx"])
    # Triton appends pointers to scratch memory, which these kernels do not use.
    scratch = [0] * (ptx.count(".param .") - len(arguments))
    kernel = Kernel(ptx, name)
    kernel.allow_shared_bytes(compiled.metadata.shared)
    kernel.run(*arguments, *scratch, grid=grid, threads=128, shared_bytes=compiled.metadata.shared)
    return ptx


def linear(dtype, capability, step, doubles=False, edit=str):
    """The PTX, and whether it gives the exact product."""
    torch.manual_seed(0)
    a, b = (torch.randint(-8, 9, (rows, 384)).float() for rows in (80, 96))
    c = torch.empty(
        80, 96, dtype=torch.int32 if dtype == torch.int8 else torch.float32, device="cuda"
    )
    sides = a.to(dtype).cuda(), b.to(dtype).cuda()
    tile = {"height": 64, "width": 64, "step": step, "doubles": doubles}
    ptx = run("linear", (2, 2), *sides, c, 80, 96, 384, capability=capability, edit=edit, **tile)
    return ptx, torch.equal(c.cpu().float(), a @ b.T * (1 + doubles))


@pytest.mark.parametrize(
    ("dtype", "capability", "step", "instruction"),
    [
        (torch.int8, 80, 64, "m16n8k32.row.col.satfinite.s32.s8.s8"),
        (torch.float8_e4m3fn, 89, 64, "m16n8k32.row.col.f32.e4m3.e4m3"),
        (torch.float16, 90, 64, "m64n64k16.f32.f16.f16"),
        (torch.bfloat16, 90, 32, "m64n64k16.f32.bf16.bf16"),
        (torch.int8, 90, 64, "m64n64k32.s32.s8.s8"),
        (torch.float8_e4m3fn, 90, 128, "m64n64k32.f32.e4m3.e4m3"),
    ],
    ids=str,
)
def test_each_matrix_instruction(dtype, capability, step, instruction):
    ptx, is_exact = linear(dtype, capability, step)
    assert instruction in ptx and is_exact


def test_wgmma_from_registers():
    ptx, is_exact = linear(torch.float16, 90, 64, doubles=True)
    assert re.search(r"wgmma.mma_async[^;]*\}, \{", ptx) and is_exact


@pytest.mark.parametrize("width", [64, 128])
def test_wgmma_of_a_transposed_right_side(width):
    a, b = torch.randint(-8, 9, (80, 128)).float(), torch.randint(-8, 9, (128, 144)).float()
    c = torch.empty(80, 144, device="cuda")
    sides = a.half().cuda(), b.half().cuda()
    ptx = run("matmul", (2, 3), *sides, c, 80, 144, 128, capability=90, width=width)
    assert re.search(rf"wgmma.mma_async[^;]*m64n{width}k16[^;]*, 0, 1;", ptx)
    assert torch.equal(c.cpu(), a @ b)


def test_a_tile_that_is_overwritten_before_its_wgmma_is_waited_for_is_a_race():
    with pytest.raises(DriverError, match=r"race|in flight"):
        linear(
            torch.float16,
            90,
            64,
            edit=lambda x: x.replace("wait_group.sync.aligned 1", "wait_group.sync.aligned 3"),
        )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_matmul(dtype: torch.dtype) -> None:
    torch.manual_seed(0)
    a, b = torch.randint(-8, 9, (80, 112)).float(), torch.randint(-8, 9, (112, 96)).float()
    c = torch.empty(80, 96, device="cuda")
    ptx = run("matmul", (2, 2), a.to("cuda", dtype), b.to("cuda", dtype), c, 80, 96, 112, width=64)
    assert "mma.sync" in ptx and "cp.async" in ptx
    assert torch.equal(c.cpu(), a @ b)


def test_softmax() -> None:
    torch.manual_seed(0)
    x, y = torch.randn(5, 784) * 4, torch.empty(5, 784, device="cuda")
    assert "shfl.sync" in run("softmax", (5,), x.cuda(), y, 784)
    torch.testing.assert_close(y.cpu(), x.softmax(1), rtol=1e-5, atol=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 1e-3), (torch.bfloat16, 8e-3)])
def test_attention(dtype: torch.dtype, tolerance: float) -> None:
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 192, 32).to(dtype)
    output = torch.empty(192, 32, device="cuda")
    assert ".trans" in run("attention", (3,), q.cuda(), k.cuda(), v.cuda(), output, 192)
    expected = (q.float() @ k.float().T * 0.25).softmax(1) @ v.float()
    torch.testing.assert_close(output.cpu(), expected, rtol=0, atol=tolerance)
