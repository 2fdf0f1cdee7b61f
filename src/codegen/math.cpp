// Each function reduces its argument to a short interval, evaluates a minimax polynomial there and
// undoes the reduction. scripts/fit_polynomials.py derives the coefficients.
//
// `min` and `max` give their second operand if either is NaN, so a bound always comes first.

#include "codegen/math.h"

#include <array>
#include <limits>
#include <numbers>
#include <span>

#include "codegen/arithmetic.h"

namespace vitrify::codegen {
namespace {

// Lowest power first.
/// exp(r) and expm1(r) / r, for |r| <= ln(2) / 2.
constexpr std::array exp_series{1.0, 0.9999997, 0.49999148, 0.16667654, 0.041898157, 0.008289203};
constexpr std::array expm1_series{1.0,         0.49999997,  0.16666546,
                                  0.041667435, 0.008366259, 0.0013870646};
/// log1p(f) / f, for 1 + f between sqrt(1/2) and sqrt(2).
constexpr std::array log1p_series{1.0,         -0.4999999, 0.33333945,  -0.25001773, 0.19962235,
                                  -0.16570395, 0.149165,   -0.14307174, 0.08737681};
/// sin(r) / r and cos(r), in r^2, for |r| <= pi / 4.
constexpr std::array sin_series{1.0, -0.16666655, 0.008332189, -0.00019518292};
constexpr std::array cos_series{1.0, -0.5, 0.041666646, -0.001388731, 2.4432327e-05};
/// In float64: log2(m) / s in s^2, where s = (m - 1) / (m + 1), and exp2(r) for |r| <= 1/2.
constexpr std::array log2_series{2.885390081790071, 0.9617966733542873, 0.5770835827591877,
                                 0.41167284983873853, 0.34072766273040717};
constexpr std::array exp2_series{1.0,
                                 0.693147180704532,
                                 0.24022651066561243,
                                 0.055504103659921235,
                                 0.009618038132047691,
                                 0.0013333935055013309,
                                 0.00015466756320243113,
                                 1.5196156671725769e-05};
/// tanh(x) / x and erf(x) / x as quotients, in x^2, up to where the functions round to 1.
constexpr std::array tanh_above{1.0, 0.13383973, 0.0034989554, 2.0659232e-05, 1.3414258e-08};
constexpr std::array tanh_below{1.0, 0.46717295, 0.025890134, 0.00032909145, 7.803043e-07};
constexpr double tanh_saturation = 9;
constexpr std::array erf_above{1.1283791,   0.20642929,    0.054622643,
                               0.004381083, 0.00028631336, 1.7672464e-06};
constexpr std::array erf_below{1.0,         0.51627487,   0.120507985,
                               0.016217718, 0.0012882621, 3.522896e-05};
constexpr double erf_saturation = 3.9;
/// erfc(x) exp(x^2) as a quotient, up to where erfc rounds to 0.
constexpr std::array erfc_above{1.0, 1.2372738, 0.7301989, 0.22845994, 0.032599818};
constexpr std::array erfc_below{1.0, 2.3656533, 2.3995461, 1.3227054, 0.40496078, 0.057780992};
constexpr double erfc_end = 10.2;

constexpr double infinity = std::numeric_limits<double>::infinity();
constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();
constexpr int fraction_bits = 23;
constexpr int exponent_bias = 127;

// Constants in two parts. The first is short enough that its multiples are exact, even without FMA.
constexpr double ln2_high = 0x1.62e4p-1;
constexpr double ln2_low = std::numbers::ln2 - ln2_high;
constexpr double half_pi_high = 0x1.921fb544p0;
constexpr double half_pi_low = 0x1.0b4611a626331p-34;

// Adding one of these rounds a small float32 or float64 to an integer, and leaves that integer in
// the low bits of the sum.
constexpr double rounder32 = 0x1.8p23;
constexpr double rounder64 = 0x1.8p52;

Value polynomial(const Value& x, std::span<const double> coefficients) {
  Value sum = x.builder->constant(Scalar::real(x.dtype, coefficients.back()));
  for (size_t i = coefficients.size() - 1; i-- > 0;) sum = mul_add(sum, x, coefficients[i]);
  return sum;
}

/// x times a series that starts with 1. The leading term is added last, so it is rounded just once.
Value times_series(const Value& x, std::span<const double> series) {
  return mul_add(x * x, polynomial(x, series.subspan(1)), x);
}

Value clamp(const Value& x, double low, double high) {
  return codegen::min(high, codegen::max(low, x));
}

/// The power of two whose biased exponent is in the low bits of `exponent`.
Value power_of_two(const Value& exponent) {
  return bit_cast(exponent << fraction_bits, DType::F32);
}

/// x = n ln(2) + remainder.
struct ExpReduction {
  Value exponent;  ///< An int32 with n + bias in its low bits.
  Value remainder;
};

ExpReduction reduce_for_exp(const Value& x, int bias) {
  const Value rounded = mul_add(x, std::numbers::log2e, rounder32 + bias);
  const Value n = rounded - (rounder32 + bias);
  return {bit_cast(rounded, DType::I32), mul_add(n, -ln2_low, mul_add(n, -ln2_high, x))};
}

/// x = 2^exponent * fraction, with the fraction between sqrt(1/2) and sqrt(2).
struct LogReduction {
  Value exponent;  ///< An int32.
  Value fraction;
};

/// For a positive, normal x.
LogReduction reduce_normal_for_log(const Value& x) {
  constexpr int32_t bits_of_root_half = 0x3f3504f3;
  const Value offset = bit_cast(x, DType::I32) - bits_of_root_half;
  const Value fraction = (offset & ((1 << fraction_bits) - 1)) + bits_of_root_half;
  return {offset >> fraction_bits, bit_cast(fraction, DType::F32)};
}

LogReduction reduce_for_log(const Value& x) {
  const Value denormal = x < std::numeric_limits<float>::min();
  const auto [exponent, fraction] =
      reduce_normal_for_log(select(denormal, x * (1 << fraction_bits), x));
  return {select(denormal, exponent - fraction_bits, exponent), fraction};
}

/// The logarithm of what was reduced, plus a `correction` that is small beside it.
Value finish_log(const LogReduction& reduced, const Operand& correction) {
  const Value n = convert(reduced.exponent, DType::F32);
  const Value tail = mul_add(n, ln2_low, correction);
  return mul_add(n, ln2_high, times_series(reduced.fraction - 1, log1p_series) + tail);
}

/// `logarithm` where x is positive and finite, and elsewhere what any logarithm of x is.
Value with_ends_of_log(const Value& x, const Value& logarithm) {
  const Value upper = select(x < infinity, logarithm, x);
  return select(x < 0, not_a_number, select(equal(x, 0), -infinity, upper));
}

/// x = quadrant * pi / 2 + r.
struct Angle {
  Value quadrant;  ///< An int32, of which only the low two bits count.
  Value sine;      ///< Of r.
  Value cosine;
};

/// Beyond this, multiples of `half_pi_high` are not exact.
constexpr double largest_reduced_angle = 0x1p20;

/// In float64, as the subtraction cancels many bits near a multiple of pi / 2.
Angle reduce_angle(const Value& x) {
  const Value wide = convert(x, DType::F64);
  const Value rounded = mul_add(wide, 2 * std::numbers::inv_pi, rounder64);
  const Value n = rounded - rounder64;
  const Value r = convert(mul_add(n, -half_pi_low, mul_add(n, -half_pi_high, wide)), DType::F32);
  const Value square = r * r;
  return {convert(bit_cast(rounded, DType::I64), DType::I32), r * polynomial(square, sin_series),
          polynomial(square, cos_series)};
}

Value is_odd(const Value& integer) { return not_equal(integer & 1, 0); }

/// sin(x + quarter_turns * pi / 2).
Value sine_after(int quarter_turns, const Value& x) {
  const Angle angle = reduce_angle(x);
  const Value quadrant = angle.quadrant + quarter_turns;
  const Value unsigned_result = select(is_odd(quadrant), angle.cosine, angle.sine);
  return bit_cast(bit_cast(unsigned_result, DType::I32) ^ ((quadrant & 2) << 30), DType::F32);
}

/// `result`, but for the lanes too large to reduce, which go to the C library's `function`.
Value with_huge_angles(std::string_view function, const Value& x, const Value& result) {
  const Value huge = abs(x) > largest_reduced_angle;
  const auto mended = [&] { return Values{select(huge, call_libm(function, {x}), result)}; };
  return x.builder->branch(any(huge), mended, [&] { return Values{result}; }, Odds::Rare)[0];
}

/// x * above(x^2) / below(x^2), for an odd function that rises to 1. Past `saturation` the quotient
/// stays as it is there, so the product goes on rising and the clamp makes it exact.
Value sigmoid_curve(const Value& x, double saturation, std::span<const double> above,
                    std::span<const double> below) {
  const Value square = codegen::min(saturation * saturation, x * x);
  return clamp(inexact_quotient(x * polynomial(square, above), polynomial(square, below)), -1, 1);
}

/// x^y for x that is not negative, as exp2(y * log2(x)), and NaN where that product is. Working in
/// float64 keeps the error of the logarithm from being magnified, and makes exact powers exact.
Value pow_of_magnitude(const Value& x, const Value& y) {
  const auto [exponent, fraction] = reduce_for_log(x);
  const Value m = convert(fraction, DType::F64);
  const Value s = (m - 1) / (m + 1);
  const Value whole = with_ends_of_log(x, convert(exponent, DType::F32));
  const Value log2 = mul_add(s, polynomial(s * s, log2_series), convert(whole, DType::F64));

  constexpr double beyond_float32 = 160;
  constexpr double rounder = rounder64 + 1023;  // With float64's bias.
  const Value power = clamp(convert(y, DType::F64) * log2, -beyond_float32, beyond_float32);
  const Value rounded = power + rounder;
  const Value scale = bit_cast(bit_cast(rounded, DType::I64) << 52, DType::F64);
  return convert(polynomial(power - (rounded - rounder), exp2_series) * scale, DType::F32);
}

}  // namespace

Value inexact_quotient(const Value& a, const Value& b) {
  const Value reciprocal = b.dtype == DType::F32 ? b.builder->estimate_reciprocal(b) : Value();
  return reciprocal ? a * reciprocal : a / b;
}

Value exp(const Value& x) {
  if (x.dtype != DType::F32) return call_libm("exp", {x});
  if (const Value estimate = x.builder->estimate_exp(x)) return estimate;
  // 2^n is applied in two halves, so that the multiplications overflow and underflow as they
  // should.
  const auto [exponent, r] = reduce_for_exp(clamp(x, -110, 89), 2 * exponent_bias);
  const Value half = exponent >> 1;
  return polynomial(r, exp_series) * power_of_two(half) * power_of_two(exponent - half);
}

Value exp_of_nonpositive(const Value& x) {
  if (x.dtype != DType::F32) return call_libm("exp", {x});
  // At -88 the biased exponent is 0, which makes the scale 0.
  const auto [exponent, r] = reduce_for_exp(codegen::max(-88, x), exponent_bias);
  return polynomial(r, exp_series) * power_of_two(exponent);
}

Value expm1(const Value& x) {
  if (x.dtype != DType::F32) return call_libm("expm1", {x});
  // 2^n * expm1(r) + (2^n - 1), halved on the way since 2^n may be just out of range.
  const auto [exponent, r] = reduce_for_exp(clamp(x, -20, 89), exponent_bias - 1);
  const Value scale = power_of_two(exponent);
  const Value half = mul_add(scale, times_series(r, expm1_series), scale - 0.5);
  return select(abs(x) < 0x1p-24, x, half + half);
}

Value log(const Value& x) {
  if (x.dtype != DType::F32) return call_libm("log", {x});
  return with_ends_of_log(x, finish_log(reduce_for_log(x), -0.0));
}

Value log1p(const Value& x) {
  if (x.dtype != DType::F32) return call_libm("log1p", {x});
  const Value sum = x + 1;
  const Value lost_in_rounding = x - (sum - 1);
  const Value logarithm = finish_log(reduce_normal_for_log(sum), lost_in_rounding / sum);
  return select(equal(x, 0), x, with_ends_of_log(sum, logarithm));
}

Value pow(const Value& x, const Value& y) {
  if (x.dtype != DType::F32) return call_libm("pow", {x, y});
  const auto is_whole = [](const Value& a) { return equal(trunc(a), a); };
  const Value magnitude = pow_of_magnitude(abs(x), y);
  const Value result = select(is_whole(y) & ~is_whole(y * 0.5), copy_sign(magnitude, x), magnitude);
  const Value imaginary = (x < 0) & (x > -infinity) & ~is_whole(y);
  const Value one = equal(y, 0) | equal(x, 1) | (equal(x, -1) & equal(abs(y), infinity));
  return select(one, 1, select(imaginary, not_a_number, result));
}

Value sin(const Value& x) {
  if (x.dtype != DType::F32) return call_libm("sin", {x});
  return with_huge_angles("sin", x, sine_after(0, x));
}

Value cos(const Value& x) {
  if (x.dtype != DType::F32) return call_libm("cos", {x});
  return with_huge_angles("cos", x, sine_after(1, x));
}

Value tan(const Value& x) {
  if (x.dtype != DType::F32) return call_libm("tan", {x});
  const auto [quadrant, sine, cosine] = reduce_angle(x);
  const Value odd = is_odd(quadrant);
  const Value above = select(odd, -cosine, sine);
  return with_huge_angles("tan", x, above / select(odd, sine, cosine));
}

Value tanh(const Value& x) {
  if (x.dtype != DType::F32) return call_libm("tanh", {x});
  return sigmoid_curve(x, tanh_saturation, tanh_above, tanh_below);
}

Value erf(const Value& x) {
  if (x.dtype != DType::F32) return call_libm("erf", {x});
  return sigmoid_curve(x, erf_saturation, erf_above, erf_below);
}

Value erfc(const Value& x) {
  if (x.dtype != DType::F32) return call_libm("erfc", {x});
  // The square of the leading half of the bits is exact, where exp would magnify a rounding.
  const Value a = codegen::min(erfc_end, abs(x));
  const Value lead = bit_cast(bit_cast(a, DType::I32) & -(1 << 12), DType::F32);
  const Value wide = convert(a, DType::F64);
  const Value ratio =
      convert(polynomial(wide, erfc_above) / polynomial(wide, erfc_below), DType::F32);
  const Value excess = times_series((lead - a) * (lead + a), expm1_series);
  const Value tail = mul_add(ratio, excess, ratio) * exp(-(lead * lead));
  return select(x < 0, 2 - tail, tail);
}

}  // namespace vitrify::codegen
