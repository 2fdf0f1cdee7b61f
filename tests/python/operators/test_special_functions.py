"""Special functions in float64, over their whole domains, and at the edges."""

import math

import pytest
import torch
from agreement import check, compiled
from torch import special

EDGES = [0.0, -0.0, 1.0, 2.0, -1.0, -3.0, 0.5, math.inf, -math.inf, math.nan]

UNARY = """
    airy_ai bessel_j0 bessel_j1 bessel_y0 bessel_y1 digamma erfcx erfinv gammaln i0 i0e i1 i1e
    log_ndtr modified_bessel_k0 modified_bessel_k1 ndtri scaled_modified_bessel_k0
    scaled_modified_bessel_k1 spherical_bessel_j0
"""


def numbers(count=500, largest=2.8):
    sizes = torch.cat([torch.logspace(-20, -1, 40), torch.logspace(-1, largest, count)]).double()
    near_one = 1 - torch.logspace(-15, -1, 30, dtype=torch.float64)
    return torch.cat([sizes, -sizes, near_one, -near_one, torch.tensor(EDGES).double()])


def assert_close(function, *inputs, rtol=1e-10, atol=1e-11):
    actual, expected = compiled(function)(*inputs), function(*inputs)
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)


@pytest.mark.parametrize("name", UNARY.split())
def test_a_function_of_one_number(name):
    assert_close(lambda x: getattr(special, name)(x), numbers())


def test_tails_keep_their_digits():
    def tails(x):
        return special.airy_ai(x / 8), special.modified_bessel_k0(x), special.ndtri((-x).exp())

    assert_close(tails, torch.linspace(1, 700, 999, dtype=torch.float64), atol=0)


def test_hurwitzs_zeta():
    powers = torch.tensor([0.5, 1, 1.001, 1.5, 2, 3, 7, 40, math.nan], dtype=torch.float64)
    starts = torch.tensor([-30.25, -2, -0.5, 0, 1e-3, 1, 2.5, 30, 1e6], dtype=torch.float64)
    assert_close(
        lambda s, q: (special.zeta(s, q), special.polygamma(3, q)), powers[:, None], starts
    )


def test_the_incomplete_gamma_function():
    shapes = torch.tensor([*EDGES, 1e-5, 0.1, 7.5, 300, 2e4, 3e6, 1e12], dtype=torch.float64)
    steps = torch.linspace(-4, 4, 17, dtype=torch.float64)[:, None] * shapes.abs().sqrt()
    points = torch.cat([shapes[:, None].expand(-1, len(shapes)), shapes + steps])
    # At a shape of 300, eager is 2e-10 from the true value.
    assert_close(lambda a, x: (a.igamma(x), a.igammac(x)), shapes, points, rtol=1e-9)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_the_last_place(dtype):
    info = torch.finfo(dtype)
    ends = [info.max, info.tiny, info.tiny * info.eps, info.tiny / 2, 8 - 4 * info.eps, 3.7]
    x = torch.tensor([*EDGES, *ends, *(-end for end in ends)], dtype=dtype)
    check(lambda x: (x[:, None].nextafter(x), *x.frexp()), x, exact=True)


@pytest.mark.parametrize("name", ["hann", "hamming", "blackman", "bartlett", "kaiser"])
def test_windows(name):
    window = getattr(torch, f"{name}_window")
    cases = [(length, periodic) for length in (1, 2, 9) for periodic in (False, True)]
    check(lambda x: [window(*case) * x for case in cases], torch.ones(()))
