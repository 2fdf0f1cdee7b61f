// Pointwise comparisons, selections and operations on bits.

#include <limits>

#include "aten/table.h"

namespace vitrify::aten {
namespace {

using enum ElementOp;
using std::optional;

constexpr double infinity = std::numeric_limits<double>::infinity();

template <ElementOp function>
Tensor binary(Promoted a, Promoted b) {
  return map(function, {a, b});
}

template <ElementOp function>
Tensor logical(Truth a, Truth b) {
  return map(function, {a, b});
}

template <ElementOp function>
Tensor ignoring_nan(Promoted a, Promoted b) {
  return where(is_nan(a), b, where(is_nan(b), a, map(function, {a, b})));
}

Tensor clamp_between(Promoted x, optional<Stored> low, optional<Stored> high) {
  require(low || high, "there is no bound");
  const Tensor raised = low ? maximum(x, low->widen()) : x;
  return high ? minimum(raised, high->widen()) : raised;
}

Tensor nan_to_num(Tensor x, optional<double> nan, optional<double> high, optional<double> low) {
  if (!is_float(x.dtype())) return x;
  const double largest = largest_finite(x.dtype());
  const Tensor wide = x.widen();
  return where(is_nan(wide), nan.value_or(0),
               where(equal(wide, infinity), high.value_or(largest),
                     where(equal(wide, -infinity), low.value_or(-largest), wide)));
}

/// Integers become floats that are never infinite.
Tensor as_float(const Tensor& x) { return is_float(x.dtype()) ? x : x.to(DType::F32); }

}  // namespace

void add_logic(Table& table) {
  table.add("eq.Tensor eq.Scalar", [](Compared a, Compared b) { return equal(a, b); });
  table.add("ne.Tensor ne.Scalar", [](Compared a, Compared b) { return not_equal(a, b); });
  table.add("lt.Tensor lt.Scalar", [](Compared a, Compared b) { return a < b; });
  table.add("le.Tensor le.Scalar", [](Compared a, Compared b) { return a <= b; });
  table.add("gt.Tensor gt.Scalar", [](Compared a, Compared b) { return a > b; });
  table.add("ge.Tensor ge.Scalar", [](Compared a, Compared b) { return a >= b; });
  table.add("isnan", [](Wide x) { return is_nan(x); });
  table.add("isinf", [](Wide x) { return equal(abs(as_float(x)), infinity); });
  table.add("isposinf", [](Wide x) { return equal(as_float(x), infinity); });
  table.add("isneginf", [](Wide x) { return equal(as_float(x), -infinity); });
  table.add("signbit", [](Wide x) { return copy_sign(1, as_float(x)) < 0; });

  table.add("where.self where.Scalar where.ScalarSelf where.ScalarOther",
            [](Truth condition, Stored a, Stored b) { return where(condition, a, b); });
  table.add("masked_fill.Scalar masked_fill.Tensor",
            [](Tensor x, Tensor mask, Stored fill) { return where(mask, fill, x); });
  table.add("maximum", binary<Max>);
  table.add("minimum", binary<Min>);
  table.add("fmax", ignoring_nan<Max>);
  table.add("fmin", ignoring_nan<Min>);
  table.add("clamp clamp.Tensor", clamp_between);
  table.add("clamp_min clamp_min.Tensor",
            [](Promoted x, Stored low) { return maximum(x, low.widen()); });
  table.add("clamp_max clamp_max.Tensor",
            [](Promoted x, Stored high) { return minimum(x, high.widen()); });
  table.add("nan_to_num", nan_to_num);
  table.add("heaviside", [](Promoted x, Promoted at_zero) {
    return where(equal(x, 0), at_zero, (x > 0).to(x.dtype()));
  });

  table.add("logical_not", [](Truth x) { return ~x; });
  table.add("logical_and", logical<And>);
  table.add("logical_or", logical<Or>);
  table.add("logical_xor", logical<Xor>);
  table.add("bitwise_not", [](Promoted x) { return ~x; });
  table.add("bitwise_and.Tensor bitwise_and.Scalar bitwise_and.Scalar_Tensor", binary<And>);
  table.add("bitwise_or.Tensor bitwise_or.Scalar bitwise_or.Scalar_Tensor", binary<Or>);
  table.add("bitwise_xor.Tensor bitwise_xor.Scalar bitwise_xor.Scalar_Tensor", binary<Xor>);
  table.add(
      "bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar "
      "bitwise_left_shift.Scalar_Tensor __lshift__.Tensor __lshift__.Scalar",
      binary<ShiftLeft>);
  table.add(
      "bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar "
      "bitwise_right_shift.Scalar_Tensor __rshift__.Tensor __rshift__.Scalar",
      binary<ShiftRight>);
}

}  // namespace vitrify::aten
