"""PyTorch's operator samples: no wrong answer, and a list of those that compile whole."""

import re
from pathlib import Path

import pytest
import torch
from sweep import ENTRIES, QUICK, QUICK_SAMPLES, UNTESTED, accepted_errors, check_entry

pytestmark = pytest.mark.sweep

SAMPLES = {torch.float32: 12, torch.bfloat16: 3, torch.int32: 3, torch.bool: 3}
"""How many of an entry's samples the whole sweep takes, for each dtype."""

PAGE = Path(__file__).parents[3] / "docs/operations.md"


def listed(heading):
    """The entries in a section of the manual. `make operations` writes the lists anew."""
    section = PAGE.read_text().partition(f"## Entries that {heading}")[2].partition("\n## ")[0]
    return re.findall(r"`(.+?)`", section)


def skip_unless_the_manual_has_this_release():
    if f"PyTorch {torch.__version__.partition('+')[0]} " not in PAGE.read_text():
        pytest.skip("the list is that of another release of PyTorch")


def left_to_torch(name, dtype, limit, dynamic=False):
    reason = check_entry(name, dtype, limit, dynamic)
    if reason in UNTESTED:
        pytest.skip(reason)
    return reason


def names(dtype):
    return [name for name, entry in ENTRIES.items() if dtype in entry.supported_dtypes("cpu")]


@pytest.mark.parametrize("name", QUICK.split())
def test_common_operations_compile_whole_and_agree(name):
    dtype = torch.float32 if name in names(torch.float32) else torch.int32
    assert check_entry(name, dtype, QUICK_SAMPLES) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"), [(name, dtype) for dtype in SAMPLES for name in names(dtype)], ids=str
)
def test_no_answer_is_wrong(name, dtype, record_property):
    record_property("left_to_torch", left_to_torch(name, dtype, SAMPLES[dtype]) or "")


@pytest.mark.slow
@pytest.mark.parametrize("name", listed("compile fully"))
def test_no_answer_is_wrong_with_symbolic_sizes(name, record_property):
    reason = left_to_torch(name, torch.float32, QUICK_SAMPLES, dynamic=True)
    record_property("left_to_torch", reason or "")


@pytest.mark.slow
@pytest.mark.parametrize("name", listed("compile fully"))
def test_what_the_manual_lists_compiles_whole(name):
    skip_unless_the_manual_has_this_release()
    assert check_entry(name, torch.float32, SAMPLES[torch.float32], False) is None
    reason = check_entry(name, torch.float32, QUICK_SAMPLES, True)
    assert (reason is not None) == (name in listed("need fixed sizes")), reason


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in ENTRIES if ENTRIES[name].error_inputs_func])
def test_what_eager_refuses_is_refused(name):
    assert accepted_errors(name) == []
