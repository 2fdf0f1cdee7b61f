"""Each of the benchmark's models gives eager's answer, whatever is left to PyTorch."""

import pytest
import torch
from checks import relative_error

import vitrify
from benchmarks import workloads

TOLERANCE = 1e-4

HEAVY = {"sd_unet", "pixart", "llm_token", "convmixer", "resnet50", "bert", "vit"}
"""The last three run by default in test_pretrained.py, with their real weights."""


@pytest.mark.filterwarnings("ignore::vitrify.FallbackWarning")
@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.slow] * (n in HEAVY)) for n in workloads.WORKLOADS],
)
@torch.no_grad()
def test_a_workload_gives_eagers_answer(name):
    model, inputs = workloads.build(name)
    before = vitrify.statistics()
    actual = torch.compile(model, backend="vitrify")(*inputs)
    after = vitrify.statistics()
    assert after.runs > before.runs
    assert not any(record.declined for record in after.records[before.graphs :])
    assert relative_error(actual, model(*inputs)) <= TOLERANCE
