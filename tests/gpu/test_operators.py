"""PyTorch's operator samples: no wrong answer, and whatever compiles for the CPU compiles here."""

import pytest
import standin_control
import torch
from gpu_checks import GPU
from sweep import ENTRIES, QUICK, QUICK_SAMPLES, UNTESTED, check_entry

SAMPLES = {torch.float32: 4, torch.float16: 2, torch.bfloat16: 2}


def names(dtype):
    """The jiterator's entries are CUDA C++ of the test's own, and no operation."""
    supported = (name for name, entry in ENTRIES.items() if dtype in entry.supported_dtypes("cuda"))
    return [name for name in supported if not name.startswith("jiterator")]


@pytest.mark.parametrize("name", QUICK.split())
def test_common_operations_compile_whole_and_agree(name):
    dtype = torch.float32 if name in names(torch.float32) else torch.int32
    assert check_entry(name, dtype, QUICK_SAMPLES // 2, device=GPU) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"), [(name, dtype) for dtype in SAMPLES for name in names(dtype)], ids=str
)
def test_no_answer_is_wrong(name, dtype, record_property):
    if name.startswith("sparse.") and standin_control.is_active():
        pytest.skip("the stand-in cannot hold the sparse tensors of its samples")
    left = check_entry(name, dtype, SAMPLES[dtype], device=GPU)
    record_property("left_to_torch", left or "")
    if left in UNTESTED:
        pytest.skip(left)
    has_no_counterpart = left and "on several devices" in left
    if left and not has_no_counterpart and dtype in ENTRIES[name].supported_dtypes("cpu"):
        assert check_entry(name, dtype, SAMPLES[dtype]), f"it compiles for the CPU, but {left}"
