"""Triton compiles for a named card without one, and shares no mistake with the interpreter."""

import pytest
import torch
from driver_api import Kernel

pytestmark = [pytest.mark.standin, pytest.mark.usefixtures("revived")]

TYPES = {torch.float16: "*fp16", torch.bfloat16: "*bf16", torch.float32: "*fp32"}


def run(name: str, grid: tuple[int, ...], *arguments: torch.Tensor | int) -> str:
    """Runs a kernel whose integers are multiples of 16, and returns its PTX."""
    import triton
    import triton_kernels
    from triton.backends.compiler import GPUTarget

    function = getattr(triton_kernels, name)
    types = ["i32" if isinstance(a, int) else TYPES[a.dtype] for a in arguments]
    source = triton.compiler.ASTSource(
        function,
        dict(zip(function.arg_names, types, strict=True)),
        attrs={(index,): [["tt.divisibility", 16]] for index in range(len(arguments))},
    )
    compiled = triton.compile(source, GPUTarget("cuda", 80, 32), {"num_warps": 4, "num_stages": 3})
    ptx = compiled.asm["ptx"]
    # Triton appends pointers to scratch memory, which these kernels do not use.
    scratch = [0] * (ptx.count(".param .") - len(arguments))
    Kernel(ptx, name).run(
        *arguments, *scratch, grid=grid, threads=128, shared_bytes=compiled.metadata.shared
    )
    return ptx


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_matmul(dtype: torch.dtype) -> None:
    torch.manual_seed(0)
    a, b = torch.randint(-8, 9, (80, 112)).float(), torch.randint(-8, 9, (112, 96)).float()
    c = torch.empty(80, 96, device="cuda")
    ptx = run("matmul", (2, 2), a.to("cuda", dtype), b.to("cuda", dtype), c, 80, 96, 112)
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
