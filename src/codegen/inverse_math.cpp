#include "codegen/inverse_math.h"

#include <limits>
#include <numbers>

#include "codegen/arithmetic.h"
#include "codegen/math.h"

namespace vitrify::codegen {
namespace {

using std::numbers::pi;

constexpr double infinity = std::numeric_limits<double>::infinity();
/// Beyond this, 1 adds nothing to x^2.
constexpr double far_from_one = 0x1p28;
/// Beyond this, exp(-x) adds nothing to exp(x), which is still a float32.
constexpr double one_sided = 80;

Value other_leg(const Value& x) { return sqrt((1 - x) * (1 + x)); }

/// log1p(`near`), or log(2 a) for a large a.
Value area(const Value& a, const Value& near) {
  const Value is_far = a > far_from_one;
  const Value logarithm = log1p(select(is_far, a - 1, near));
  return select(is_far, logarithm + std::numbers::ln2, logarithm);
}

}  // namespace

Value atan2(const Value& y, const Value& x) {
  const bool is_double = x.dtype == DType::F64;
  // What the nearest number leaves of pi / 2, and the terms of Taylor's series that count.
  const double half_pi_low =
      is_double ? 0x1.1a62633145c07p-54 : pi / 2 - static_cast<float>(pi / 2);
  const int terms = is_double ? 22 : 9;

  const Value is_steep = abs(y) > abs(x);
  const Value rise = select(is_steep, abs(x), abs(y));
  const Value run = select(is_steep, abs(y), abs(x));
  const Value slope = select(equal(rise, run), convert(not_equal(run, 0), x.dtype), rise / run);
  const Value is_far = slope > std::numbers::sqrt2 - 1;
  const Value t = select(is_far, (slope - 1) / (slope + 1), slope);
  const Value z = -(t * t);
  Value sum = x.builder->constant(Scalar::real(x.dtype, 1.0 / (2 * terms - 1)));
  for (int i = terms - 2; i >= 0; --i) sum = mul_add(sum, z, 1.0 / (2 * i + 1));
  Value angle = t * sum;
  angle = select(is_far, angle + half_pi_low / 2 + pi / 4, angle);
  angle = select(is_steep, half_pi_low - angle + pi / 2, angle);
  const Value is_left = bit_cast(x, is_double ? DType::I64 : DType::I32) < 0;
  return copy_sign(select(is_left, 2 * half_pi_low - angle + pi, angle), y);
}

Value atan(const Value& x) { return atan2(x, x.builder->constant(Scalar::real(x.dtype, 1))); }
Value asin(const Value& x) { return atan2(x, other_leg(x)); }
Value acos(const Value& x) { return atan2(other_leg(x), x); }

Value asinh(const Value& x) {
  const Value a = abs(x);
  return copy_sign(area(a, a + a * a / (1 + sqrt(mul_add(a, a, 1.0)))), x);
}

Value acosh(const Value& x) {
  const Value t = x - 1;
  return select(x < 1, std::numeric_limits<double>::quiet_NaN(), area(x, t + sqrt(t * (t + 2))));
}

Value atanh(const Value& x) { return copy_sign(log1p(abs(x) * 2 / (1 - abs(x))) * 0.5, x); }

// exp(x) / 2 may be finite where exp(x) is not, so these two take it as a square.

Value sinh(const Value& x) {
  const Value is_far = abs(x) > one_sided;
  const Value t = expm1(select(is_far, abs(x) * 0.5, abs(x)));
  return copy_sign(select(is_far, t * 0.5 * t, (t + t / (t + 1)) * 0.5), x);
}

Value cosh(const Value& x) {
  const Value is_far = abs(x) > one_sided;
  const Value t = exp(select(is_far, abs(x) * 0.5, abs(x)));
  return select(is_far, t * 0.5 * t, t * 0.5 + 0.5 / t);
}

Value fmod(const Value& x, const Value& y) {
  // Below this, float64 neither rounds a quotient up to a whole number nor rounds its multiple.
  constexpr double most_exact_quotient = 0x1p26;
  const Value a = convert(x, DType::F64);
  const Value b = convert(y, DType::F64);
  const Value quotient = trunc(a / b);
  const Value rest = copy_sign(convert(a - quotient * b, DType::F32), x);
  // A zero divisor, which idle lanes have, gives NaN as it should.
  const Value is_hard = (abs(quotient) >= most_exact_quotient) | equal(abs(b), infinity);
  const auto mended = [&] { return Values{select(is_hard, call_libm("fmod", {x, y}), rest)}; };
  return x.builder->branch(any(is_hard), mended, [&] { return Values{rest}; }, Odds::Rare)[0];
}

}  // namespace vitrify::codegen
