"""What the front end's tests share."""

import contextlib
import warnings

import pytest
import torch
from torch.utils._pytree import tree_leaves

import vitrify
from vitrify import _core

can_offload = pytest.mark.skipif(
    not hasattr(torch.UntypedStorage, "_swap_data_ptr_"),
    reason="this PyTorch cannot hand over a tensor's memory, and a warning says so",
)


def compile_fully(model, dynamic=None, **options):
    """A call of the result fails unless one graph holds the whole model, and all of it compiles."""
    options = {"require_full_compilation": True, **options}
    return torch.compile(model, backend="vitrify", fullgraph=True, dynamic=dynamic, options=options)


def compile_partly(model, dynamic=None, **options):
    return torch.compile(model, backend="vitrify", fullgraph=True, dynamic=dynamic, options=options)


def last_record():
    return vitrify.statistics().records[-1]


def left_to_torch():
    """The operations of the latest graph that run in PyTorch."""
    assert last_record().declined is None
    return [fallback.operation for fallback in last_record().fallbacks]


@contextlib.contextmanager
def fallback_warnings():
    """Gives a list that holds the text of each of Vitrify's warnings once the block ends."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(w.message) for w in caught if w.category is vitrify.FallbackWarning]


def assert_same(actual, expected):
    """Compares values, dtypes, shapes and every stride that is ever stepped along."""
    torch.testing.assert_close(actual, expected, equal_nan=True)
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if isinstance(theirs, torch.Tensor) and theirs.layout == torch.strided and theirs.numel():
            axes = [axis for axis, size in enumerate(theirs.shape) if size > 1]
            assert [ours.stride(axis) for axis in axes] == [theirs.stride(axis) for axis in axes]


def assert_runs_like_eager(compiled, eager, *inputs):
    """Also proves that generated code ran."""
    runs = vitrify.statistics().runs
    with torch.no_grad():
        actual = compiled(*inputs)
        assert vitrify.statistics().runs > runs
        assert_same(actual, eager(*inputs))
    return actual


def relative_error(actual, expected):
    return ((actual - expected).abs().max() / expected.abs().max()).item()


@torch.library.custom_op("vitrify_tests::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    """An operation that will never compile."""
    return x * 2 + 1


opaque.register_fake(torch.empty_like)
OPAQUE = "vitrify_tests.opaque.default"


def attention_kernels(call):
    """For each flash attention that a call runs, whether it is "causal" and has a "bias"."""
    lines = (line for kernel, *_ in _core.time_steps(call) for line in kernel.splitlines())
    return [
        {word for word in ("causal", "bias") if word in line}
        for line in lines
        if line.startswith("attention")
    ]
