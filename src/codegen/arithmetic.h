#pragma once

#include <concepts>

#include "codegen/builder.h"

/// Operations on values. Operands share a dtype, and integers wrap.
namespace vitrify::codegen {

/// A value, or a C++ number that takes the dtype of the value that it meets.
class Operand {
 public:
  // NOLINTBEGIN(*-explicit-*): the conversions are the purpose.
  Operand(const Value& value) : value_(value) {}
  Operand(std::integral auto number) : number_(Scalar::integer(DType::I64, number)) {}
  Operand(double number) : number_(Scalar::real(DType::F64, number)) {}
  // NOLINTEND(*-explicit-*)

  const Value& value() const { return value_; }
  const std::optional<Scalar>& number() const { return number_; }

 private:
  Value value_;
  std::optional<Scalar> number_;
};

Value operator+(const Operand& a, const Operand& b);
Value operator-(const Operand& a, const Operand& b);
Value operator*(const Operand& a, const Operand& b);
/// On integers these truncate, and the caller rules out a zero divisor and overflow.
Value operator/(const Operand& a, const Operand& b);
Value operator%(const Operand& a, const Operand& b);
Value operator-(const Value& a);
Value operator&(const Operand& a, const Operand& b);
Value operator|(const Operand& a, const Operand& b);
Value operator^(const Operand& a, const Operand& b);
Value operator~(const Value& a);
/// The count is within the type. Signed types shift their sign in.
Value operator<<(const Operand& a, const Operand& b);
Value operator>>(const Operand& a, const Operand& b);

// With a NaN, only `not_equal` is true.
Value operator<(const Operand& a, const Operand& b);
Value operator<=(const Operand& a, const Operand& b);
Value operator>(const Operand& a, const Operand& b);
Value operator>=(const Operand& a, const Operand& b);
Value equal(const Operand& a, const Operand& b);
Value not_equal(const Operand& a, const Operand& b);

Value select(const Value& condition, const Operand& a, const Operand& b);
Pointer select(const Value& condition, const Pointer& a, const Pointer& b);
/// `a > b ? a : b` and `a < b ? a : b`: one instruction on x86, which gives `b` if either is NaN.
Value max(const Operand& a, const Operand& b);
Value min(const Operand& a, const Operand& b);
/// `a * b + c`, rounded once if the target has FMA and twice if not.
Value mul_add(const Operand& a, const Operand& b, const Operand& c);
/// Python's `//` on signed integers. The caller rules out a zero divisor.
Value floor_div(const Operand& a, const Operand& b);
/// The quotient of two integers of which neither is negative: cheaper than `floor_div`.
Value unsigned_div(const Operand& a, const Operand& b);

Value abs(const Value& a);
Value sqrt(const Value& a);
Value floor(const Value& a);
Value ceil(const Value& a);
Value trunc(const Value& a);
Value round_to_even(const Value& a);
Value copy_sign(const Value& magnitude, const Value& sign);

/// Converts between any two dtypes as PyTorch does. No input is undefined behaviour.
Value convert(const Value& a, DType dtype);
/// The same bits as another dtype of the same size.
Value bit_cast(const Value& a, DType dtype);
/// A function of the C library, such as "atan2", of each lane.
Value call_libm(std::string_view function, const Values& arguments);

/// Repeats a scalar. A vector that already has these lanes is returned as it is.
Value splat(const Value& a, int lanes);
Value extract(const Value& vector, int lane);
/// Lane i of the result is lane `lanes[i]` of `a` followed by `b`.
/// Call it as `codegen::shuffle`, or a standard container leads the call to `std::shuffle`.
Value shuffle(const Value& a, const Value& b, std::span<const int> lanes);
/// Whether any lane of a mask is true.
Value any(const Value& mask);
/// Folds the lanes into a scalar, as a tree.
Value fold_lanes(const Value& vector,
                 const std::function<Value(const Value&, const Value&)>& combine);
/// Transposes n vectors of n lanes, with the shuffles that are cheap on the target.
Values transpose(const Values& rows);

}  // namespace vitrify::codegen
