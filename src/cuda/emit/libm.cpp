// Each function reduces its argument to a short interval, sums a Taylor series there and undoes the
// reduction. float64 is seldom a model's hot path, so the series are plain, not minimax.
//
// `min` and `max` give their second operand if either is NaN, so a bound always comes first.

#include "cuda/emit/libm.h"

#include <cmath>
#include <limits>
#include <map>
#include <numbers>

#include "base/error.h"
#include "codegen/inverse_math.h"

namespace vitrify::cuda {
namespace {

using codegen::Value;
using codegen::Values;
using std::numbers::ln2;
using std::numbers::pi;

constexpr double infinity = std::numeric_limits<double>::infinity();
constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();
constexpr int fraction_bits = 52;
constexpr int exponent_bias = 1023;
// What the nearest float64 leaves of each constant.
constexpr double ln2_low = 0x1.abc9e3b39803fp-56;
constexpr double half_pi_low = 0x1.1a62633145c07p-54;
constexpr double half_pi_lowest = -0x1.f1976b7ed8fbcp-110;

Value real(const Value& model, double number) {
  return model.builder->constant(Scalar::real(DType::F64, number));
}

/// The sum of `coefficient(i) * x^i` over i below `terms`.
Value series(const Value& x, int terms, double (*coefficient)(int)) {
  Value sum = real(x, coefficient(terms - 1));
  for (int i = terms - 2; i >= 0; --i) sum = mul_add(sum, x, coefficient(i));
  return sum;
}

double over_factorial(int n) { return n == 0 ? 1 : over_factorial(n - 1) / n; }

Value exponent_of(const Value& x) {
  return ((bit_cast(x, DType::I64) >> fraction_bits) & 0x7ff) - exponent_bias;
}

Value power_of_two(const Value& exponent) {
  return bit_cast((exponent + exponent_bias) << fraction_bits, DType::F64);
}

/// In two halves, so that the multiplications overflow and underflow as they should.
Value scaled(const Value& x, const Value& exponent) {
  return x * power_of_two(exponent >> 1) * power_of_two(exponent - (exponent >> 1));
}

/// exp(x + tail) = 2^exponent * (1 + excess).
struct Exponential {
  Value exponent;
  Value excess;
};

Exponential reduce_for_exp(const Value& x, const codegen::Operand& tail) {
  const Value bounded = codegen::min(800.0, codegen::max(-800.0, x));
  const Value n = round_to_even(bounded * std::numbers::log2e);
  const Value r = mul_add(n, -ln2_low, mul_add(n, -ln2, bounded)) + tail;
  return {convert(select(equal(n, n), n, 0.0), DType::I64),
          mul_add(r * r, series(r, 13, [](int i) { return over_factorial(i + 2); }), r)};
}

Value exp_of_sum(const Value& x, const codegen::Operand& tail) {
  const auto [exponent, excess] = reduce_for_exp(x, tail);
  return scaled(excess + 1, exponent);
}

Value exp(const Value& x) { return exp_of_sum(x, 0.0); }

Value expm1(const Value& x) {
  const auto [exponent, excess] = reduce_for_exp(x, 0.0);
  const Value scale = power_of_two(codegen::max(-60, codegen::min(60, exponent)));
  const Value result =
      select(exponent > 60, scaled(excess + 1, exponent), mul_add(scale, excess, scale - 1));
  return select(equal(x, 0), x, result);
}

/// A number to twice the precision.
struct Pair {
  Value high;
  Value low;
};

/// For `a` no smaller than `b` in magnitude, or zero.
Pair add_exactly(const Value& a, const Value& b) {
  const Value sum = a + b;
  return {sum, b - (sum - a)};
}

/// For a positive, finite x.
Pair log_of_positive(const Value& x) {
  constexpr int64_t bits_of_root_half = 0x3fe6a09e667f3bcd;
  const Value is_subnormal = x < std::numeric_limits<double>::min();
  const Value offset =
      bit_cast(select(is_subnormal, x * 0x1p54, x), DType::I64) - bits_of_root_half;
  const Value n = convert(offset >> fraction_bits, DType::F64) - select(is_subnormal, 54.0, 0.0);
  const Value f =
      bit_cast((offset & ((int64_t{1} << fraction_bits) - 1)) + bits_of_root_half, DType::F64) - 1;
  // log(1 + f) = 2 atanh(s), for s = f / (2 + f).
  const Pair below = add_exactly(real(x, 2), f);
  const Value s = f / below.high;
  const Value s_low = mul_add(-s, below.low, mul_add(-s, below.high, f)) / below.high;
  const Value square = s * s;
  const Value tail = s * square * series(square, 12, [](int i) { return 2.0 / (2 * i + 3); });
  const Value whole = n * ln2;
  const Pair sum = add_exactly(whole, s * 2);
  return add_exactly(sum.high, sum.low + mul_add(n, ln2_low, mul_add(n, ln2, -whole)) +
                                   mul_add(s_low * 2, square + 1, tail));
}

Value with_ends_of_log(const Value& x, const Value& logarithm) {
  return select(x < 0, not_a_number,
                select(equal(x, 0), -infinity, select(x < infinity, logarithm, x)));
}

Value log(const Value& x) { return with_ends_of_log(x, log_of_positive(x).high); }

Value log1p(const Value& x) {
  const Value sum = x + 1;
  const Pair logarithm = log_of_positive(sum);
  const Value result = logarithm.high + (logarithm.low + (x - (sum - 1)) / sum);
  return select(equal(x, 0), x, with_ends_of_log(sum, result));
}

Value pow(const Value& x, const Value& y) {
  const Pair logarithm = log_of_positive(abs(x));
  const Value high = with_ends_of_log(abs(x), logarithm.high);
  const Value power = y * high;
  const Value tail = mul_add(y, logarithm.low, mul_add(y, high, -power));
  const Value magnitude = exp_of_sum(power, select(abs(power) < 800, tail, 0.0));
  const auto is_whole = [](const Value& a) { return equal(trunc(a), a); };
  const Value result = select(is_whole(y) & ~is_whole(y * 0.5), copy_sign(magnitude, x), magnitude);
  const Value is_imaginary = (x < 0) & (x > -infinity) & ~is_whole(y);
  const Value is_one = equal(y, 0) | equal(x, 1) | (equal(x, -1) & equal(abs(y), infinity));
  return select(is_one, 1.0, select(is_imaginary, not_a_number, result));
}

/// Payne and Hanek's reduction of a finite x of at least 2^24: its quadrant and its remainder. It
/// multiplies, in limbs of 24 bits, by just those of 2 / pi that bear on them.
Values reduce_huge_angle(const Value& x) {
  constexpr double base = 0x1p24;
  constexpr int limbs = 4;
  constexpr int columns = 7;
  // Five limbs of zeros stand before the point.
  static const std::vector<int32_t> two_over_pi{
      0,        0,        0,        0,        0,        0xa2f983, 0x6e4e44, 0x1529fc, 0x2757d1,
      0xf534dd, 0xc0db62, 0x95993c, 0x439041, 0xfe5163, 0xabdebb, 0xc561b7, 0x246e3a, 0x424dd2,
      0xe00649, 0x2eea09, 0xd1921c, 0xfe1deb, 0x1cb129, 0xa73ee8, 0x8235f5, 0x2ebb44, 0x84e99c,
      0x7026b4, 0x5f7e41, 0x3991d6, 0x398353, 0x39f49c, 0x845f8b, 0xbdf928, 0x3b1ff8, 0x97ffde,
      0x05980f, 0xef2f11, 0x8b5a0a, 0x6d1f6d, 0x367ecf, 0x27cb09, 0xb74f46, 0x3f669e, 0x5fea2d,
      0x7527ba, 0xc7ebe5, 0xf17b3d, 0x0739f7, 0x8a5292, 0xea6bfb, 0x5fb11f, 0x8d5d08, 0x560330};
  // x is an integer of four limbs, times base^(scale - 2).
  const Value scale = unsigned_div(exponent_of(x) - 4, 24);
  Value rest = scaled(abs(x), (2 - scale) * 24);
  Values digits;
  for (int i = 0; i < limbs; ++i) {
    const Value above = floor(rest * (1 / base));
    digits.push_back(mul_add(above, -base, rest));
    rest = above;
  }
  const codegen::Pointer first = Builder::of(x).table(two_over_pi) + (scale + 2);
  // Column j is worth base^-j. Those to its left are multiples of four quadrants.
  Values sums(columns);
  Value carry = real(x, 0);
  for (int j = columns - 1; j >= 0; --j) {
    Value sum = carry;
    for (int i = 0; i < limbs; ++i)
      sum = mul_add(digits[i], convert(x.builder->load(first + (i + j)), DType::F64), sum);
    carry = floor(sum * (1 / base));
    sums[j] = mul_add(carry, -base, sum);
  }
  const Value rounds_up = sums[1] >= base / 2;
  Value fraction = select(rounds_up, sums[1] - base, sums[1]);
  for (int j = 2; j < columns; ++j) fraction = mul_add(fraction, base, sums[j]);
  const Value sign = copy_sign(real(x, 1), x);
  return {(sums[0] + select(rounds_up, 1.0, 0.0)) * sign,
          fraction * (pi / 2 / std::pow(base, columns - 1)) * sign};
}

/// x = quadrant * pi / 2 + r.
struct Angle {
  Value quadrant;
  Value sine;  ///< Of r.
  Value cosine;
};

Angle reduce_angle(const Value& x) {
  const auto small = [&] {
    const Value n = round_to_even(x * (2 / pi));
    const Value r = mul_add(n, -half_pi_lowest, mul_add(n, -half_pi_low, mul_add(n, -pi / 2, x)));
    return Values{select(abs(n) < infinity, n, 0.0), select(equal(n, 0), x, r)};
  };
  const Values reduced =
      x.builder->branch((abs(x) >= 0x1p30) & (abs(x) < infinity),
                        [&] { return reduce_huge_angle(x); }, small, codegen::Odds::Rare);
  const Value& r = reduced[1];
  const Value z = -(r * r);
  return {convert(reduced[0], DType::I64),
          r * series(z, 10, [](int i) { return over_factorial(2 * i + 1); }),
          series(z, 10, [](int i) { return over_factorial(2 * i); })};
}

/// sin(x + quarter_turns * pi / 2).
Value sine_after(int quarter_turns, const Value& x) {
  const Angle angle = reduce_angle(x);
  const Value quadrant = angle.quadrant + quarter_turns;
  const Value magnitude = select(equal(quadrant & 1, 0), angle.sine, angle.cosine);
  return select(equal(quadrant & 2, 0), magnitude, -magnitude);
}

Value tan(const Value& x) {
  const auto [quadrant, sine, cosine] = reduce_angle(x);
  const Value is_even = equal(quadrant & 1, 0);
  return select(is_even, sine, -cosine) / select(is_even, cosine, sine);
}

/// Beyond this exp(-x) adds nothing to exp(x).
constexpr double one_sided = 22;

/// exp(x) / 2, which may be finite where exp(x) is not.
Value half_exp(const Value& x) {
  const auto [exponent, excess] = reduce_for_exp(x, 0.0);
  return scaled(excess + 1, exponent - 1);
}

Value sinh(const Value& x) {
  const Value t = expm1(abs(x));
  return copy_sign(select(abs(x) > one_sided, half_exp(abs(x)), (t + t / (t + 1)) * 0.5), x);
}

Value cosh(const Value& x) {
  const Value half = half_exp(abs(x));
  return half + 0.25 / half;
}

Value tanh(const Value& x) {
  const Value t = expm1(codegen::min(one_sided, abs(x)) * 2);
  return copy_sign(t / (t + 2), x);
}

/// erf and erfc of |x|: near zero by a series of positive terms, and beyond by a continued
/// fraction.
Values error_functions(const Value& x) {
  constexpr double crossing = 1.5;
  constexpr int series_terms = 28;
  constexpr int fraction_terms = 110;
  Builder& builder = Builder::of(x);
  const Value a = codegen::min(30.0, abs(x));
  const Value square = a * a;
  const Value bell = exp_of_sum(-square, mul_add(-a, a, square)) * std::numbers::inv_sqrtpi;
  const auto from_last = [&](int terms, const Value& start,
                             const std::function<Value(const Value&, const Value&)>& step) {
    return builder.loop(builder.number(0), builder.number(terms), 1, {start},
                        [&](const Value& done, const Values& now) {
                          return Values{step(convert(terms - done, DType::F64), now[0])};
                        })[0];
  };
  const auto near = [&] {
    const Value sum = from_last(series_terms, real(x, 1), [&](const Value& n, const Value& rest) {
      return mul_add(square / (n + 0.5), rest, 1.0);
    });
    const Value erf = a * 2 * bell * sum;
    return Values{erf, 1 - erf};
  };
  const auto far = [&] {
    const Value erfc = bell / from_last(fraction_terms, a, [&](const Value& n, const Value& rest) {
                         return a + n * 0.5 / rest;
                       });
    return Values{1 - erfc, erfc};
  };
  return builder.branch(a < crossing, near, far);
}

Value erfc(const Value& x) {
  const Values both = error_functions(x);
  return select(x < 0, 1 + both[0], both[1]);
}

/// Exact: it divides by 2^48n y for n down to 0, so that each quotient is a whole float64.
Value fmod(const Value& x, const Value& y) {
  constexpr int step = 48;
  Builder& builder = Builder::of(x);
  const Value divisor = abs(y);
  // A subnormal divisor is up to two steps smaller than its exponent shows.
  const Value steps =
      convert(codegen::max(exponent_of(x) - exponent_of(y), 0), DType::I32) / step + 3;
  const Value start = builder.number(0);
  const Value largest =
      builder.loop(start, steps, 1, {divisor}, [&](const Value& /*trip*/, const Values& now) {
        return Values{select(now[0] * 0x1p48 <= abs(x), now[0] * 0x1p48, now[0])};
      })[0];
  const Value rest = builder.loop(
      start, steps + 1, 1, {abs(x), largest}, [&](const Value& /*trip*/, const Values& now) {
        const Value left = mul_add(-trunc(now[0] / now[1]), now[1], now[0]);
        return Values{select(left < 0, left + now[1], left),
                      select(now[1] > divisor, now[1] * 0x1p-48, divisor)};
      })[0];
  return select(abs(x) < divisor, x, copy_sign(rest, x));
}

}  // namespace

Value emit_libm(std::string_view function, const Values& arguments) {
  const Value& x = arguments.front();
  const Value& y = arguments.back();
  if (function == "pow") return pow(x, y);
  if (function == "atan2") return atan2(x, y);
  if (function == "fmod") return cuda::fmod(x, y);
  using Unary = Value (*)(const Value&);
  constexpr std::array<std::pair<std::string_view, Unary>, 18> functions{{
      {"exp", exp},
      {"expm1", expm1},
      {"log", log},
      {"log1p", log1p},
      {"sin", [](const Value& a) { return sine_after(0, a); }},
      {"cos", [](const Value& a) { return sine_after(1, a); }},
      {"tan", tan},
      {"asin", codegen::asin},
      {"acos", codegen::acos},
      {"atan", codegen::atan},
      {"sinh", sinh},
      {"cosh", cosh},
      {"tanh", tanh},
      {"asinh", codegen::asinh},
      {"acosh", codegen::acosh},
      {"atanh", codegen::atanh},
      {"erf", [](const Value& a) { return copy_sign(error_functions(a)[0], a); }},
      {"erfc", erfc},
  }};
  for (const auto& [name, emit] : functions) {
    if (name == function) return emit(x);
  }
  fail(ErrorKind::Internal, "internal error: kernels cannot call {}", function);
}

}  // namespace vitrify::cuda
