"""Runs a function in eager PyTorch and compiled, and holds the two to the same results."""

import contextlib
import copy

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

TOLERANCES = {
    torch.float64: (1e-11, 1e-11),
    torch.float32: (1e-5, 1e-5),
    torch.float16: (2e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
}
"""Relative and absolute. For 16-bit floats that is two units in the last place."""

ERROR_RATIO = 4
"""Sums that cancel miss any fixed tolerance, in eager too. Our error may be this many times its."""


def compiled(function, *, full=True, fullgraph=True, dynamic=False):
    torch._dynamo.reset()
    options = {"require_full_compilation": full, "gpu": "vitrify", "gpu_kernels": "vitrify"}
    return torch.compile(
        function, backend="vitrify", fullgraph=fullgraph, dynamic=dynamic, options=options
    )


def run(function, inputs):
    """The results, and then the inputs as the call left them, with random numbers repeatable."""
    inputs = copy.deepcopy(inputs)
    torch.default_generator.manual_seed(0)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(0)
    with torch.no_grad():
        return tree_leaves((function(*inputs), inputs))


def in_double(value):
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
    return value.double() if is_float else value


def assert_agrees(function, optimized, inputs, *, exact=False):
    expected, actual = run(function, inputs), run(optimized, inputs)
    assert len(actual) == len(expected)
    for position, (ours, eager) in enumerate(zip(actual, expected, strict=True)):
        try:
            _assert_close(ours, eager, exact)
        except AssertionError as mismatch:
            if exact or not _is_as_accurate(ours, eager, _reference(function, inputs, position)):
                raise AssertionError(f"result {position}: {mismatch}") from None


def check(function, *inputs, exact=False, dynamic=False):
    """All of `function` compiles, and gives eager's results."""
    assert_agrees(function, compiled(function, dynamic=dynamic), list(inputs), exact=exact)


def _assert_close(ours, eager, exact):
    if not isinstance(eager, torch.Tensor | float | complex):
        assert ours == eager
        return
    dtype = eager.dtype.to_real() if isinstance(eager, torch.Tensor) else torch.float32
    rtol, atol = (0, 0) if exact else TOLERANCES.get(dtype, (0, 0))
    torch.testing.assert_close(ours, eager, rtol=rtol, atol=atol, equal_nan=True)


class _NamingDouble(TorchFunctionMode):
    """A call that names its inputs' own 16-bit dtype gets float64 there too."""

    def __init__(self, dtype):
        super().__init__()
        self.dtype = dtype

    def __torch_function__(self, function, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(
            torch.dtype, lambda x: torch.float64 if x == self.dtype else x, (args, kwargs or {})
        )
        return function(*args, **kwargs)


def _reference(function, inputs, position):
    dtypes = {x.dtype for x in inputs if torch.is_tensor(x) and x.is_floating_point()}
    is_half = dtypes in ({torch.float16}, {torch.bfloat16})
    try:
        with _NamingDouble(*dtypes) if is_half else contextlib.nullcontext():
            return run(function, [in_double(value) for value in inputs])[position]
    except RuntimeError:  # The function names a dtype that its inputs must have.
        return None


def _is_as_accurate(ours, eager, reference):
    if not isinstance(reference, torch.Tensor) or not reference.is_floating_point():
        return False
    if (ours.dtype, ours.shape) != (eager.dtype, eager.shape):
        return False
    rtol, atol = TOLERANCES[eager.dtype]
    eager_error = (eager.double() - reference).abs().nan_to_num(0, 0, 0).max()
    is_same = torch.isclose(ours, eager, rtol, atol, equal_nan=True)
    is_near = torch.isclose(
        ours.double(), reference.double(), rtol, atol + ERROR_RATIO * eager_error
    )
    is_rounded = ours == reference.to(ours.dtype)  # It may overflow.
    return bool((is_same | is_near | is_rounded).all())
