"""The numbers at the edges, where a formula that is right on paper parts from eager."""

import itertools
import math

import pytest
import torch
from agreement import check, compiled
from checks import assert_runs_like_eager, compile_fully
from torch.nn import functional

INF, NAN = math.inf, math.nan
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DTYPES = [torch.bool, *INTEGERS, *FLOATS]
SPECIAL = [NAN, INF, -INF, 0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, -7.0, 1e-3, 30.0, -30.0, 200.0]


def pairs(values, dtype):
    return [
        torch.tensor(side, dtype=dtype)
        for side in zip(*itertools.product(values, values), strict=True)
    ]


def extremes(dtype):
    info = torch.iinfo(dtype)
    small = [1, 2, 3, 7] + ([-2, -3, -7] if info.min < 0 else [])
    return [value for value in (info.min, info.min + 1, info.max - 1, info.max, *small) if value]


def each(*functions):
    return lambda *inputs: [function(*inputs) for function in functions]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_activations_pass_nan_and_infinity_as_eager_does(dtype):
    names = (
        "relu relu6 leaky_relu elu selu celu hardtanh hardsigmoid hardswish hardshrink softshrink "
        "sigmoid tanh silu mish softplus softsign logsigmoid tanhshrink"
    )
    activations = each(
        *(getattr(functional, name) for name in names.split()),
        lambda x: functional.gelu(x, approximate="tanh"),
        lambda x: functional.threshold(x, 0.5, 9.0),
    )
    check(activations, torch.tensor(SPECIAL, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_elementary_functions_agree_at_the_ends_of_their_domains(dtype):
    names = (
        "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal sin cos tan asin acos atan "
        "sinh cosh asinh acosh atanh erf erfc floor ceil round trunc frac sign signbit logit "
        "nan_to_num isnan isinf isfinite"
    )
    powers = [lambda x, n=n: x**n for n in (0, 1, 2, 3, -1, -2, 0.5, -0.5, 2.5, 5)]
    functions = each(*(getattr(torch, name) for name in names.split()), *powers)
    check(functions, torch.tensor(SPECIAL, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_binary_functions_agree_on_special_values(dtype):
    names = (
        "maximum minimum fmax fmin clamp_min clamp_max fmod remainder floor_divide pow atan2 hypot "
        "copysign logaddexp xlogy eq ne lt le gt ge logical_and logical_xor"
    )
    check(each(*(getattr(torch, name) for name in names.split())), *pairs(SPECIAL, dtype))


def test_clamp_passes_nan_and_prefers_its_upper_bound():
    clamps = each(lambda x: x.clamp(-1, 1), lambda x: x.clamp(2, -2), lambda x: x.clamp(NAN, 1))
    check(clamps, torch.tensor(SPECIAL), exact=True)


def test_extremes_find_the_first_maximum_or_nan():
    x = torch.randint(0, 4, (5, 37)).float()
    x[1, 20] = x[1, 33] = x[2, 36] = NAN
    x[3] = -INF
    reductions = each(
        lambda x: (x.max(), x.amin(1), x.argmax(), x.argmin(1)),
        lambda x: (*x.max(1), *x.min(0)),
        lambda x: functional.max_pool2d(x[None], 3, 2, 1, return_indices=True),
        lambda x: functional.adaptive_max_pool2d(x[None], (2, 5), return_indices=True),
    )
    check(reductions, x, exact=True)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_wrap_and_divide_as_eager_does(dtype):
    arithmetic = each(
        lambda a, b: (a + b, a - b, a * b, -a, a.abs(), a**3, torch.add(a, b, alpha=3), a + 100),
        lambda a, b: (a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a / b),
        lambda a, b: (a << b, a >> b, a ** (b % 5), a.sum(), a.sum(dtype=a.dtype), (a + 1) > a),
    )
    check(arithmetic, *pairs(extremes(dtype), dtype), exact=True)


def test_floor_division_of_floats_is_not_the_floor_of_the_quotient():
    a, b = torch.tensor([1.0, 6.0, -1.0, 0.3]), torch.tensor([0.1, 0.2, 0.1, 0.1])
    assert not torch.equal(a // b, (a / b).floor())
    check(lambda a, b: (a // b, a % b), a, b, exact=True)


@pytest.mark.parametrize("divide", [torch.floor_divide, torch.remainder, torch.fmod])
def test_integer_division_by_zero_raises(divide):
    function, a = compiled(lambda a, b: divide(a, b)), torch.arange(20)
    assert torch.equal(function(a, a + 1), divide(a, a + 1))
    with pytest.raises(RuntimeError):
        function(a, a - 17)


READS = {
    "index": (lambda x, i: x[i], -5),
    "take": (lambda x, i: x[:, 0].take(i), -5),
    "index_select": (lambda x, i: x.index_select(0, i), 0),
    "gather": (lambda x, i: x.gather(0, i[:, None]), 0),
    "embedding": (lambda x, i: functional.embedding(i, x), 0),
}


@pytest.mark.parametrize("name", READS)
def test_an_index_out_of_range_raises(name):
    read, lowest = READS[name]
    function, x = compiled(read), torch.randn(5, 3)
    for bad in (5, lowest - 1, 2**40, -(2**63)):
        index = torch.tensor([0, bad, 1])
        with pytest.raises((IndexError, RuntimeError)) as eager:
            read(x, index)
        with pytest.raises(eager.type):
            function(x, index)
    index = torch.tensor([lowest, 4, 1])
    assert torch.equal(function(x, index), read(x, index))


def test_promotion_between_every_two_dtypes():
    def combine(*tensors):
        vectors, scalars = tensors[: len(DTYPES)], tensors[len(DTYPES) :]
        return [(a * b, a < b) for a in vectors for b in (*vectors, *scalars, True, 3, 2.5)]

    vectors = [torch.randint(0, 9, (5,)).to(dtype) for dtype in DTYPES]
    check(combine, *vectors, *(torch.tensor(3.5).to(dtype) for dtype in DTYPES), exact=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_halves_round_after_each_operation(dtype):
    x = torch.randn(300).to(dtype)
    x[0] = 0.1
    arithmetic = each(
        lambda x: (x + 300) - 300,
        lambda x: x * x + x,
        lambda x: (x + 0.1, 0.1 - x, x * 0.1, x / 0.1, x == 0.1, x % 0.1),
        lambda x: (x * 1e-3) * 1e5,
    )
    check(arithmetic, x, exact=True)


@pytest.mark.parametrize(("dtype", "step"), [(torch.float16, 2**-10), (torch.bfloat16, 2**-7)])
def test_float64_is_rounded_once_to_a_half(dtype, step):
    # In float32 each of these would become a tie.
    above, below = 1 + step / 2 + 2**-40, 1 + 3 * step / 2 - 2**-40
    x = torch.tensor([above, below, -above, -below, 1e300, -1e-300, *SPECIAL], dtype=torch.float64)
    cast, filled = compile_fully(lambda x: (x.to(dtype), x.new_full((2,), above, dtype=dtype)))(x)
    assert cast[:4].abs().tolist() == [1 + step] * 4
    assert filled.tolist() == [1 + step] * 2
    torch.testing.assert_close(cast[4:], x[4:].to(dtype), rtol=0, atol=0, equal_nan=True)


def test_casts_round_and_truncate():
    ties = [1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 1 + 3 * 2**-8, 65519.0, 65520.0, 1e-7, 3e38]
    floats = torch.tensor(ties + SPECIAL)
    fractions = torch.tensor([-2.9, -0.5, 0.9, 1.5, 2.5, 100.99])
    integers = torch.tensor([2**24 + 1, 2**53 + 1, -(2**31) - 5, 257, -129, 256, 0])

    def casts(floats, fractions, integers):
        return (
            [floats.to(dtype).double() for dtype in (torch.bool, *FLOATS)],
            [fractions.to(dtype).float() for dtype in INTEGERS[1:]],
            [integers.to(dtype).long() for dtype in (torch.bool, *INTEGERS, *FLOATS[2:])],
        )

    check(casts, floats, fractions, integers, exact=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_long_sums_keep_their_digits(dtype):
    x = (torch.rand(1 << 22) + 1).to(dtype)
    sums = each(
        torch.sum, torch.mean, lambda x: x.view(-1, 8).sum(0), lambda x: x.view(2, -1).sum(1)
    )
    check(sums, x)


def test_variance_survives_a_large_mean():
    moments = each(
        lambda x: (x.var(), x.std(-1), *torch.var_mean(x, (0, 2), correction=0)),
        lambda x: functional.layer_norm(x, x.shape[-1:]),
        lambda x: functional.group_norm(x, 2),
        functional.instance_norm,
    )
    check(moments, torch.randn(2, 6, 9, 33) + 1e4)


def test_softmax_survives_large_and_masked_scores():
    x = torch.randn(4, 19) * 1e4
    x[1, 3:], x[2], x[3, 5] = -INF, -INF, INF
    check(each(lambda x: (x.softmax(1), x.log_softmax(1), x.logsumexp(1), x.softmax(0))), x)


@pytest.mark.parametrize("rank", [3, 4])
def test_attention_gives_zeros_for_a_fully_masked_row(rank):
    query, key, value = (torch.randn(2, 3, 7, 8)[(0,) * (4 - rank)] for _ in range(3))
    mask = torch.rand(7, 7) < 0.6
    mask[2] = False
    bias = torch.randn(7, 7).masked_fill(~mask, -INF)

    def attend(query, key, value, *masks):
        return [functional.scaled_dot_product_attention(query, key, value, m) for m in masks]

    check(attend, query, key, value, mask, bias)


def test_a_beta_of_zero_hides_nan():
    nans, a = torch.full((3, 3), NAN), torch.randn(3, 3)
    check(lambda x, a: (torch.addmm(x, a, a, beta=0), torch.addmm(a[0], a, a, alpha=2)), nans, a)


def test_reductions_of_nothing():
    check(lambda x: (x.sum(1), x.prod(1), x.mean(1), x.any(1), x.all(), x @ x.T), torch.ones(3, 0))


@pytest.mark.parametrize("length", [1, 32, 33, 700])
def test_running_totals_and_extremes_cross_their_blocks(length):
    x = torch.randint(-1, 3, (3, length)).float()
    x[1, length // 2], x[2, length // 3] = NAN, INF
    scans = each(
        lambda x: (x.cumsum(1), x.T.cumsum(0), (x > 0).cumsum(1), (x[0] * 2 + 1).long().cumprod(0)),
        lambda x: (*x.cummax(1), *x.cummin(1)),
    )
    check(scans, x, exact=True)


@pytest.mark.parametrize(
    ("dtype", "centre", "spread"),
    [(torch.float32, 1e6, 1), (torch.float32, 0, 1e30), (torch.float64, 1e14, 1)],
)
def test_a_variance_survives_a_large_mean_and_squares_that_overflow(dtype, centre, spread):
    x = (torch.randn(5, 1000, dtype=torch.float64) * spread + centre).to(dtype)
    exact = x.double() - centre
    expected = exact.std(1).to(dtype), exact.var().to(dtype)
    actual = compile_fully(lambda x: (x.std(1), x.var()))(x)
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=0)


def test_the_angle_of_a_negative_zero_is_eagers():
    assert_runs_like_eager(compile_fully(torch.angle), torch.angle, torch.tensor([-0.0, 0, -1, 1]))


@pytest.mark.parametrize("dynamic", [False, True])
def test_integers_are_compared_with_a_float_in_the_default_dtype(dynamic):
    def compare(x, bound):
        return x > bound, x == bound

    torch.set_default_dtype(torch.float64)
    try:
        x = torch.arange(-2, 3) + 2**24
        assert_runs_like_eager(compile_fully(compare, dynamic), compare, x, 2**24 + 0.5)
    finally:
        torch.set_default_dtype(torch.float32)
