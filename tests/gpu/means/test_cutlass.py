"""NVIDIA's own kernels give the right product only if the interpreter reads PTX as NVIDIA does."""

import hashlib
import subprocess
from pathlib import Path

import assembler
import pytest
import standin_control
import torch
from driver_api import Kernel
from torch.sparse._semi_structured_conversions import sparse_semi_structured_from_dense_cutlass

pytestmark = [pytest.mark.standin, pytest.mark.slow, pytest.mark.usefixtures("revived")]


@pytest.fixture(scope="module")
def ptx() -> str:
    source = Path(__file__).with_name("cutlass_products.cu")
    nvcc = assembler.find_in_package("nvidia", "*/bin/nvcc")
    headers = assembler.find_in_package("cutlass_library", "source/include")
    assert nvcc and headers, "install nvidia-cuda-nvcc and nvidia-cutlass"
    inputs = source.read_bytes() + (headers / "cutlass/version.h").read_bytes()
    key = hashlib.sha256(inputs + subprocess.check_output([nvcc, "--version"])).hexdigest()[:16]
    cached = assembler.CACHE.with_name("oracles") / f"cutlass-{key}.ptx"
    if not cached.exists():
        cached.parent.mkdir(parents=True, exist_ok=True)
        draft = cached.with_suffix(".draft")
        options = ["-ptx", "-arch=sm_80", "-std=c++17", "-DNDEBUG", "--expt-relaxed-constexpr"]
        subprocess.run([nvcc, *options, f"-I{headers}", source, "-o", draft], check=True)
        draft.replace(cached)
    return cached.read_text()


def multiply(ptx: str, name: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The kernel's product and the exact one, which small integers make equal."""
    dtype, layout = name.split("_")
    rows, columns, depth = 200, 136, 168
    generator = torch.Generator().manual_seed(0)
    a, b = (
        torch.randint(-8, 9, shape, generator=generator).to(getattr(torch, dtype))
        for shape in ((rows, depth), (depth, columns))
    )
    stored = b.T.contiguous() if layout == "columns" else b
    c = torch.empty(rows, columns, device="cuda")
    arguments = a.cuda(), stored.cuda(), c, rows, columns, depth
    # CUTLASS multiplies whatever shared memory holds for rows beyond the edge, and drops the sums.
    with standin_control.allowing_unwritten_reads():
        Kernel(ptx, name).run(*arguments, grid=(2, 2), threads=128, shared_bytes=49152)
    return c.cpu(), a.float() @ b.float()


@pytest.mark.parametrize(
    "name",
    ["float16_columns", "float16_rows", "bfloat16_columns", "float32_columns", "float32_rows"],
)
def test_a_product_is_exact(ptx: str, name: str) -> None:
    standin_control.reset_counters()
    assert torch.equal(*multiply(ptx, name))
    assert standin_control.counters().matrix_instructions > 0


def test_the_oracle_depends_on_how_matrices_are_loaded(ptx: str) -> None:
    assert not torch.equal(*multiply(ptx.replace(".trans", ""), "float16_rows"))


@pytest.mark.parametrize(("dtype", "sums"), [("float16", torch.float32), ("int8", torch.int32)])
def test_a_sparse_product_is_exact(ptx: str, dtype: str, sums: torch.dtype) -> None:
    """PyTorch lays out the places, so no part of this is ours but the interpreter."""
    torch.manual_seed(0)
    a, b = torch.randint(1, 9, (128, 256)), torch.randint(-8, 9, (128, 256))
    a *= torch.rand(128, 64, 4).argsort(-1).lt(2).flatten(1)
    kept, places = sparse_semi_structured_from_dense_cutlass(a.to(getattr(torch, dtype)))
    c = torch.empty(128, 128, dtype=sums, device="cuda")
    arguments = kept.cuda(), b.to(kept.dtype).cuda(), c, places.cuda(), 128, 128, 256
    kernel = Kernel(ptx, f"sparse_{dtype}")
    kernel.allow_shared_bytes(96 << 10)
    with standin_control.allowing_unwritten_reads():
        kernel.run(*arguments, threads=128, shared_bytes=96 << 10)
    assert torch.equal(c.cpu().long(), a @ b.T)
