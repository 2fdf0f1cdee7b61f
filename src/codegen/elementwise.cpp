#include "codegen/elementwise.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "codegen/arithmetic.h"
#include "codegen/inverse_math.h"
#include "codegen/math.h"

namespace vitrify::codegen {
namespace {

bool is_known_number(const Value& value) {
  const std::optional<Scalar> known = value.uniform_constant();
  return known && !std::isnan(known->as_real());
}

/// `pick` is `codegen::max` or `codegen::min`, which pass on a NaN in their second operand only.
Value extreme(Value (*pick)(const Operand&, const Operand&), const Value& a, const Value& b) {
  if (!is_float(a.dtype) || is_known_number(a)) return pick(a, b);
  if (is_known_number(b)) return pick(b, a);
  return select(not_equal(a, a), a, pick(a, b));
}

/// Raises for a zero divisor, and gives 1 in place of the two that can trap: 0, and -1.
Value safe_divisor(const Value& divisor, const Value& active) {
  Builder& builder = *divisor.builder;
  const Value zero = equal(divisor, 0);
  const bool has_idle_lanes = active && divisor.lanes > 1;
  builder.raise_if(has_idle_lanes ? zero & builder.leading_lanes(active, divisor.lanes) : zero,
                   Fault::DivisionByZero);
  return select(is_signed_integer(divisor.dtype) ? zero | equal(divisor, -1) : zero, 1, divisor);
}

Value divide(const Value& a, const Value& b, const Value& active) {
  if (is_float(a.dtype)) return a / b;
  const Value quotient = a / safe_divisor(b, active);
  return is_signed_integer(a.dtype) ? select(equal(b, -1), -a, quotient) : quotient;
}

Value shift(ElementOp direction, const Value& a, const Value& count) {
  const int last_bit = 8 * size_in_bytes(a.dtype) - 1;
  const Value within = equal(count & last_bit, count);
  const Value safe_count = select(within, count, last_bit);
  if (direction == ElementOp::ShiftLeft) return select(within, a << safe_count, 0);
  return is_signed_integer(a.dtype) ? a >> safe_count : select(within, a >> safe_count, 0);
}

}  // namespace

Value emit_elementwise(ElementOp function, DType dtype, const Values& operands,
                       const Value& active) {
  const ElementOpInfo& row = info(function);
  expect(std::ssize(operands) == row.arity && row.accepts(operands.back().dtype),
         "an elementwise operation is given the operands that it takes");
  const Value& a = operands.front();
  const Value& b = operands[std::min(1, row.arity - 1)];
  const Value& c = operands.back();

  // The long tail has the names that C gives it.
  const bool is_rare = function >= ElementOp::Asin && function <= ElementOp::Atanh;
  if (is_rare && dtype == DType::F64) return call_libm(row.name, operands);

  switch (function) {
    case ElementOp::Cast: return convert(a, dtype);
    case ElementOp::BitCast: return bit_cast(a, dtype);
    case ElementOp::Select: return select(a, b, c);
    case ElementOp::Neg: return -a;
    case ElementOp::Abs: return abs(a);
    case ElementOp::Add: return a + b;
    case ElementOp::Sub: return a - b;
    case ElementOp::Mul: return a * b;
    case ElementOp::MulAdd: return mul_add(a, b, c);
    case ElementOp::Div: return divide(a, b, active);
    case ElementOp::Rem:
      if (!is_float(dtype)) return a % safe_divisor(b, active);
      return dtype == DType::F32 ? fmod(a, b) : call_libm("fmod", operands);
    case ElementOp::Max: return extreme(codegen::max, a, b);
    case ElementOp::Min: return extreme(codegen::min, a, b);
    case ElementOp::Equal: return equal(a, b);
    case ElementOp::NotEqual: return not_equal(a, b);
    case ElementOp::Less: return a < b;
    case ElementOp::LessEqual: return a <= b;
    case ElementOp::Not: return ~a;
    case ElementOp::And: return a & b;
    case ElementOp::Or: return a | b;
    case ElementOp::Xor: return a ^ b;
    case ElementOp::ShiftLeft:
    case ElementOp::ShiftRight: return shift(function, a, b);
    case ElementOp::Floor: return floor(a);
    case ElementOp::Ceil: return ceil(a);
    case ElementOp::Round: return round_to_even(a);
    case ElementOp::Trunc: return trunc(a);
    case ElementOp::CopySign: return copy_sign(a, b);
    case ElementOp::Sqrt: return sqrt(a);
    case ElementOp::Exp: return exp(a);
    case ElementOp::Expm1: return expm1(a);
    case ElementOp::Log: return log(a);
    case ElementOp::Log1p: return log1p(a);
    case ElementOp::Pow: return pow(a, b);
    case ElementOp::Sin: return sin(a);
    case ElementOp::Cos: return cos(a);
    case ElementOp::Tan: return tan(a);
    case ElementOp::Tanh: return tanh(a);
    case ElementOp::Erf: return erf(a);
    case ElementOp::Asin: return asin(a);
    case ElementOp::Acos: return acos(a);
    case ElementOp::Atan: return atan(a);
    case ElementOp::Atan2: return atan2(a, b);
    case ElementOp::Sinh: return sinh(a);
    case ElementOp::Cosh: return cosh(a);
    case ElementOp::Asinh: return asinh(a);
    case ElementOp::Acosh: return acosh(a);
    case ElementOp::Atanh: return atanh(a);
    case ElementOp::Erfc: return erfc(a);
  }
  fail(ErrorKind::Internal, "internal error: {} has no emitter", row.name);
}

Value as_ordered_integer(const Value& key) {
  if (!is_float(key.dtype)) return convert(key, DType::I64);
  const Value real = convert(key, DType::F64);
  const Value magnitude = bit_cast(abs(real), DType::I64);
  return select(not_equal(real, real), INT64_MAX, select(real < 0.0, -magnitude, magnitude));
}

}  // namespace vitrify::codegen
