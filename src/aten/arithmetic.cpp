// Pointwise arithmetic and the elementary functions.

#include <cmath>
#include <limits>
#include <numbers>

#include "aten/table.h"

namespace vitrify::aten {
namespace {

using enum ElementOp;
using std::optional;
using std::numbers::pi;

constexpr double infinity = std::numeric_limits<double>::infinity();

template <ElementOp function>
Tensor unary(Promoted x) {
  return map(function, {x});
}

template <ElementOp function>
Tensor binary(Promoted a, Promoted b) {
  return map(function, {a, b});
}

template <ElementOp function>
Tensor rounded(Promoted x) {
  return is_integer(x.dtype()) ? x : map(function, {x});
}

/// Whether the truncating division that left `rest` rounded upwards.
Tensor rounded_up(const Tensor& rest, const Tensor& divisor) {
  return not_equal(rest, 0) & not_equal(rest < 0, divisor < 0);
}

Tensor remainder(Promoted a, Promoted b) {
  const Tensor rest = fmod(a, b);
  return where(rounded_up(rest, b), rest + b, rest);
}

Tensor floor_divide(Promoted a, Precise b) {
  const Tensor quotient = a / b;
  if (is_integer(a.dtype())) return quotient - rounded_up(a - quotient * b, b).to(a.dtype());
  // As Python does it: the floor of the rounded quotient can be one too large.
  const Tensor rest = fmod(a, b);
  const Tensor nearly = (a - rest) / b - rounded_up(rest, b).to(a.dtype());
  const Tensor whole = floor(nearly) + (nearly - floor(nearly) > 0.5).to(a.dtype());
  return where(equal(b, 0), quotient, where(equal(nearly, 0), copy_sign(0, quotient), whole));
}

Tensor divide(const Site& site, Promoted a, Precise b, const optional<std::string>& mode) {
  if (mode == "floor") return floor_divide(a, b);
  require(!mode || mode == "trunc", "there is no such rounding mode");
  if (!mode || is_integer(a.dtype())) return a / b;
  // Eager rounds the quotient of two 16-bit tensors before it truncates.
  return map(Trunc, {b.rank() == 0 ? a / b : (a / b).to(site.traced().dtype).widen()});
}

Tensor integer_power(Tensor base, int64_t exponent) {
  require(exponent >= 0, "integers cannot be raised to a negative power");
  Tensor result = Operand(1).to(base.graph(), base.dtype());
  for (; exponent > 0; exponent /= 2, base = square(base)) {
    if (exponent % 2 == 1) result = result * base;
  }
  return result;
}

Tensor power(Promoted base, Promoted exponent) {
  if (is_float(base.dtype())) return pow(base, exponent);
  Tensor result = Operand(1).to(base.graph(), base.dtype());
  Tensor factor = base;
  for (int bit = 0; bit < 8 * size_in_bytes(base.dtype()); ++bit, factor = square(factor)) {
    const Tensor is_set = not_equal(map(ShiftRight, {exponent, bit}) & 1, 0);
    result = result * where(is_set, factor, 1);
  }
  // Of the negative powers only those of 1 and -1 are whole, and the loop has those right.
  return where((exponent < 0) & not_equal(abs(base), 1), 0, result);
}

/// Eager has the same special cases, which differ from `pow` at zeros and infinities.
Tensor scalar_power(const Site& site, Promoted x, const Operand& exponent) {
  const optional<Scalar> number = exponent.scalar(is_float(x.dtype()) ? DType::F64 : DType::I64);
  const Promoted general{exponent.to(site.graph, site.traced().dtype).widen()};
  if (!number) return power(x, general);
  if (!is_float(x.dtype())) return integer_power(x, number->as_integer()).broadcast(x.shape());
  const double n = number->as_real();
  if (n == 0 || n == 1 || n == 2 || n == 3) {
    return integer_power(x, static_cast<int64_t>(n)).broadcast(x.shape());
  }
  if (n == -1 || n == -2) return 1 / integer_power(x, static_cast<int64_t>(-n));
  if (n == 0.5) return sqrt(x);
  if (n == -0.5) return rsqrt(x);
  return power(x, general);
}

Tensor round_to_decimals(Promoted x, int64_t decimals) {
  support_only(is_float(x.dtype()), "only floats are rounded to decimals");
  const double scale = std::pow(10.0, std::abs(static_cast<double>(decimals)));
  return decimals < 0 ? round(x / scale) * scale : round(x * scale) / scale;
}

Tensor hypot(Promoted a, Promoted b) {
  const Tensor large = maximum(abs(a), abs(b));
  const Tensor length = large * sqrt(1 + square(minimum(abs(a), abs(b)) / large));
  const Tensor is_infinite = equal(abs(a), infinity) | equal(abs(b), infinity);
  return where(is_infinite, infinity, where(equal(large, 0), 0, length));
}

/// The logarithm of the sum of two exponentials, in the base whose natural logarithm is `unit`.
Tensor log_add_exp(const Tensor& a, const Tensor& b, double unit) {
  const Tensor sum = maximum(a, b) + log1p(exp(-abs(a - b) * unit)) / unit;
  return where(equal(a, b) & equal(abs(a), infinity), a, sum);
}

/// `x * logarithm`, where zero times anything but a NaN `y` is zero.
Tensor times_logarithm(const Tensor& x, const Tensor& y, const Tensor& logarithm) {
  return where(equal(x, 0) & ~is_nan(y), 0, x * logarithm);
}

/// A logarithm scaled in float32 would miss the whole numbers at powers of its base.
Tensor in_double(const Tensor& x, Tensor (*function)(const Tensor&)) {
  return function(x.to(DType::F64)).to(x.dtype());
}

}  // namespace

void add_arithmetic(Table& table) {
  table.add("add.Tensor add.Scalar",
            [](Promoted a, Promoted b, Precise alpha) { return a + b * alpha; });
  table.add("sub.Tensor sub.Scalar",
            [](Promoted a, Promoted b, Precise alpha) { return a - b * alpha; });
  table.add("rsub.Tensor rsub.Scalar",
            [](Promoted a, Promoted b, Precise alpha) { return b - a * alpha; });
  table.add("mul.Tensor mul.Scalar", [](Promoted a, Precise b) { return a * b; });
  table.add("div.Tensor div.Scalar true_divide.Tensor true_divide.Scalar",
            [](Promoted a, Precise b) { return a / b; });
  table.add("div.Tensor_mode div.Scalar_mode", divide);
  table.add("floor_divide floor_divide.Scalar", floor_divide);
  table.add("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor", remainder);
  table.add("fmod.Tensor fmod.Scalar", binary<Rem>);
  table.add("addcmul",
            [](Promoted x, Promoted a, Promoted b, Precise scale) { return x + scale * a * b; });
  table.add("addcdiv",
            [](Promoted x, Promoted a, Promoted b, Precise scale) { return x + scale * a / b; });
  table.add("lerp.Scalar lerp.Tensor", [](Promoted a, Promoted b, Precise weight) {
    return where(abs(weight) < 0.5, a + weight * (b - a), b - (b - a) * (1 - weight));
  });

  table.add("neg", unary<Neg>);
  table.add("abs", unary<Abs>);
  table.add("sign sgn", [](Promoted x) -> Tensor {
    return x.dtype() == DType::Bool ? x : (x > 0).to(x.dtype()) - (x < 0).to(x.dtype());
  });
  table.add("copysign.Tensor copysign.Scalar", binary<CopySign>);
  table.add("floor", rounded<Floor>);
  table.add("ceil", rounded<Ceil>);
  table.add("trunc", rounded<Trunc>);
  table.add("round", rounded<Round>);
  table.add("round.decimals", round_to_decimals);
  table.add("frac", [](Promoted x) { return x - map(Trunc, {x}); });

  table.add("pow.Tensor_Tensor pow.Scalar", power);
  table.add("pow.Tensor_Scalar", scalar_power);
  table.add("reciprocal", [](Promoted x) { return 1 / x; });
  table.add("sqrt", unary<Sqrt>);
  table.add("rsqrt", [](Promoted x) { return rsqrt(x); });
  table.add("hypot", hypot);
  table.add("exp", unary<Exp>);
  table.add("exp2", [](Promoted x) { return pow(2, x); });
  table.add("expm1", unary<Expm1>);
  table.add("log", unary<Log>);
  table.add("log1p", unary<Log1p>);
  table.add("log2", [](Promoted x) {
    return in_double(x, [](const Tensor& wide) { return log(wide) / std::numbers::ln2; });
  });
  table.add("log10", [](Promoted x) {
    return in_double(x, [](const Tensor& wide) { return log(wide) / std::numbers::ln10; });
  });
  table.add("logaddexp", [](Promoted a, Promoted b) { return log_add_exp(a, b, 1); });
  table.add("logaddexp2",
            [](Promoted a, Promoted b) { return log_add_exp(a, b, std::numbers::ln2); });
  table.add("xlogy.Tensor xlogy.Scalar_Self xlogy.Scalar_Other",
            [](Promoted x, Promoted y) { return times_logarithm(x, y, log(y)); });
  table.add("special_xlog1py special_xlog1py.self_scalar special_xlog1py.other_scalar",
            [](Promoted x, Promoted y) { return times_logarithm(x, y, log1p(y)); });
  table.add("special_entr",
            [](Promoted x) { return where(x < 0, -infinity, times_logarithm(-x, x, log(x))); });
  table.add("logit", [](Promoted x, optional<double> eps) {
    const Tensor p = eps >= 0.0 ? where(x < *eps, *eps, minimum(x, 1 - *eps)) : x;
    return log(p / (1 - p));
  });
  table.add("erf", unary<Erf>);
  table.add("erfc", unary<Erfc>);

  table.add("sin", unary<Sin>);
  table.add("cos", unary<Cos>);
  table.add("tan", unary<Tan>);
  table.add("asin", unary<Asin>);
  table.add("acos", unary<Acos>);
  table.add("atan", unary<Atan>);
  table.add("atan2", binary<Atan2>);
  table.add("sinh", unary<Sinh>);
  table.add("cosh", unary<Cosh>);
  table.add("tanh", unary<Tanh>);
  table.add("asinh", unary<Asinh>);
  table.add("acosh", unary<Acosh>);
  table.add("atanh", unary<Atanh>);
  table.add("sinc",
            [](Promoted x) { return where(equal(x, 0), 1, map(Sin, {x * pi}) / (x * pi)); });
  table.add("deg2rad", [](Promoted x) { return x * (pi / 180); });
  table.add("rad2deg", [](Promoted x) { return x * (180 / pi); });
  table.add("angle", [](const Site& site, Promoted x) {
    // An argument after the schema's says whether this release of PyTorch heeds the sign of zero.
    const auto& arguments = site.call.arguments;
    const bool by_sign = arguments.size() > 1 && read(site, arguments[1], As<bool>{});
    return where(is_nan(x), x, ((by_sign ? copy_sign(1, x) : Tensor(x)) < 0).to(x.dtype()) * pi);
  });
}

}  // namespace vitrify::aten
