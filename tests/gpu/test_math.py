"""The functions that a card has no library for, against the C library's in float64."""

import math

import pytest
import torch
from gpu_checks import compile_on_gpu, on_gpu

UNARY = "exp expm1 log log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc"
SPECIAL = [
    0.0,
    0.5,
    1.0,
    1.5,
    2.0,
    3.0,
    22.0,
    26.0,
    709.7,
    710.4,
    745.0,
    5e-324,
    math.inf,
    math.nan,
]
HARD_ANGLES = [math.pi, math.pi / 2, 2.0**30, 1e22, 6381956970095103 * 2.0**797, 1.7e308]
UNITS = {"pow": 64, "erfc": 64}
"""In the last place. The others may be off by 8."""


def arguments(dtype):
    exponents = torch.linspace(-1074, 1023, 700, dtype=torch.float64)
    spread = torch.rand(700, dtype=torch.float64).add(1) / 2 * 2**exponents
    near = torch.rand(3, 300, dtype=torch.float64) * torch.tensor([[1.0], [6], [800]])
    exact = torch.tensor(SPECIAL + HARD_ANGLES, dtype=torch.float64)
    positive = torch.cat([spread, near.flatten(), 1 + near[0] ** 20, exact])
    return torch.cat([positive, -positive]).to(dtype)


def in_c(name, *operands):
    """PyTorch's vector forms overflow early. Elements with gaps get the C library's."""
    with_gaps = (x.double().repeat_interleave(2)[::2] for x in operands)
    return getattr(torch, name)(*with_gaps).to(operands[0].dtype)


def assert_within_units(name, actual, expected):
    limits = torch.finfo(expected.dtype)
    allowed = 0 if name == "fmod" else UNITS.get(name, 8) * limits.eps
    actual = actual.cpu()
    torch.testing.assert_close(
        actual,
        expected,
        rtol=allowed,
        atol=allowed * limits.tiny,
        equal_nan=True,
        msg=lambda m: f"{name}: {m}",
    )
    is_zero = (expected == 0) & (actual == 0)
    assert torch.equal(actual[is_zero].signbit(), expected[is_zero].signbit()), name


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_functions_of_one_argument(dtype):
    x, names = arguments(dtype), UNARY.split()
    results = compile_on_gpu(lambda x: [getattr(torch, name)(x) for name in names])(on_gpu(x))
    for name, actual in zip(names, results, strict=True):
        assert_within_units(name, actual, in_c(name, x))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_functions_of_two(dtype):
    all_of_them, special = arguments(dtype), torch.tensor(SPECIAL, dtype=dtype)
    pairs = torch.cartesian_prod(*[torch.cat([special, -special])] * 2)
    x = torch.cat([all_of_them, pairs[:, 0]])
    y = torch.cat([all_of_them[torch.randperm(len(all_of_them))], pairs[:, 1]])
    names = "pow", "atan2", "fmod"
    results = compile_on_gpu(lambda x, y: [getattr(torch, name)(x, y) for name in names])(
        *on_gpu((x, y))
    )
    for name, actual in zip(names, results, strict=True):
        assert_within_units(name, actual, in_c(name, x, y))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_estimates_for_halves_give_a_neighbour_of_the_right_one(dtype):
    def functions(x):
        return x.exp(), x.sigmoid(), x.tanh(), x.erf(), x.float().exp().log().to(x.dtype)

    x = torch.arange(-(2**15), 2**15).short().view(dtype)
    limits = torch.finfo(dtype)
    results = compile_on_gpu(functions)(on_gpu(x))
    for actual, expected in zip(results[:4], functions(x.double()), strict=False):
        torch.testing.assert_close(
            actual.cpu(), expected.to(dtype), rtol=limits.eps, atol=limits.tiny, equal_nan=True
        )
    is_subnormal = (x > -95) & (x < -88)
    assert torch.equal(results[4].cpu()[is_subnormal], x[is_subnormal])
