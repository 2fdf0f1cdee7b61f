"""Holds compiled code on the GPU to eager's answer on the CPU."""

import copy

import assembler
import torch
from checks import compile_fully
from programs import moved
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import vitrify
from vitrify import _core

GPU = "cuda:0"
FLOATS = (torch.float32, torch.float16, torch.bfloat16)

TOLERANCES = {torch.float64: 1e-13, torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
"""For the largest error, over the largest element. That is four roundings of a 16-bit float."""
TF32_TOLERANCE = 2e-3


def on_gpu(value, device=GPU):
    if isinstance(value, nn.Module):
        return copy.deepcopy(value).to(device)
    return tree_map_only(torch.Tensor, lambda tensor: moved(tensor, device), value)


def in_dtype(value, dtype):
    if isinstance(value, nn.Module):
        return copy.deepcopy(value).to(dtype)
    return tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, value)


def compile_on_gpu(model, dynamic=None, **options):
    return compile_fully(model, dynamic, **{"gpu_kernels": "vitrify"} | options)


def error_of(actual, expected):
    actual, expected = actual.cpu().double(), expected.cpu().double()
    assert actual.shape == expected.shape
    is_finite = expected.isfinite()
    torch.testing.assert_close(actual[~is_finite], expected[~is_finite], equal_nan=True)
    if not is_finite.any():
        return 0.0
    difference = (actual - expected)[is_finite].abs().max()
    return float(difference / expected[is_finite].abs().max().clamp(min=1e-30))


def assert_near(actual, expected, tolerance=None):
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert ours.is_cuda
        if ours.is_floating_point():
            assert error_of(ours, theirs) <= (tolerance or TOLERANCES[ours.dtype])
        else:
            assert torch.equal(ours.cpu(), theirs.cpu())


@torch.no_grad()
def check(model, *calls, dtype=torch.float32, dynamic=None, tolerance=None, **options):
    """Each call is a tuple of inputs. The reference is float64, on the same rounded numbers."""
    model = in_dtype(model, dtype)
    compiled = compile_on_gpu(on_gpu(model), dynamic, **options)
    for inputs in calls:
        inputs = in_dtype(inputs, dtype)
        runs = vitrify.statistics().runs
        actual = compiled(*on_gpu(inputs))
        assert vitrify.statistics().runs > runs
        reference = in_dtype(model, torch.float64)(*in_dtype(inputs, torch.float64))
        assert_near(actual, reference, tolerance)
    return compiled


@torch.no_grad()
def assemble(compiled, *inputs):
    """Raises if ptxas objects to any kernel of the call."""
    compiled(*inputs)
    ((plan, _, ran),) = _core.time_runs(lambda: compiled(*inputs))
    for number, *_ in ran:
        assembler.check(plan.assembly(number))


@torch.no_grad()
def kernels_of(compiled, *inputs):
    """The text of each kernel that a call launches, but for those that prepare weights."""
    return [text for text, *_ in _core.time_steps(lambda: compiled(*inputs))]
