"""The operations that are written in others, on the GPU."""

import pytest
import torch
from agreement import compiled
from gpu_checks import GPU
from torch.nn import functional
from torchvision import ops


def boxes(x):
    return torch.cat([x[:, :2], x[:, :2] + x[:, 2:4].abs() + 1], 1)


def bags(x):
    rows = torch.arange(8, device=x.device)
    return functional.embedding_bag(rows * 3 % 8, x, rows[:3] ** 2)


def experts(x):
    ends = torch.arange(1, 3, device=x.device, dtype=torch.int32) * 5 - 2
    signs = x.sign().bfloat16()
    return torch._grouped_mm(signs, torch.stack([signs, -signs]).mT, offs=ends)


def regions(x):
    regions = functional.pad(boxes(x), (1, 0))
    return ops.roi_align(x.view(1, 2, 4, 8), regions, 2, 1.0, 2)


FUNCTIONS = {
    "mask": lambda x: x[x > 0] * 2,
    "unique": lambda x: x.round().unique(return_counts=True),
    "nms": lambda x: ops.nms(boxes(x), x[:, 4], 0.2),
    "roi_align": regions,
    "complex": lambda x: torch.fft.irfft(torch.fft.rfft(x) * torch.polar(x[:, :5].abs(), x[:, 3:])),
    "solve": lambda x: torch.linalg.solve_ex(x @ x.T + torch.eye(8, device=x.device), x).result,
    "special": lambda x: (x.lgamma(), x.i0()),
    "bags": bags,
    "experts": experts,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_compiles_whole_and_agrees_with_the_cpu(name):
    function, x = FUNCTIONS[name], torch.randn(8, 8)
    actual = compiled(function)(x.to(GPU))
    torch.testing.assert_close(actual, function(x), check_device=False, rtol=1e-4, atol=1e-5)
