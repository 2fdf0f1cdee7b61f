#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "base/dtype.h"

namespace vitrify {

// The elementwise operations: identifier, name, operands, the types taken, and a rough cost in
// vector instructions. Operands share one type, which is also the result's, but for comparisons
// (bool), `Select` (its first operand is bool), `Cast` and `BitCast`, which keeps the size.
//
// Integers wrap. `Max` and `Min` pass NaN on. `Round` goes to even. On integers `Div` truncates and
// raises for a zero divisor, as does `Rem`, which has the sign of the dividend on all types. A
// shift by a count outside the type shifts every bit out. `Cast` converts as C++ does, rounding to
// nearest even. `MulAdd` is a * b + c, rounded once where the processor can.
#define VITRIFY_ELEMENT_OPS(X)                 \
  X(Cast, "cast", 1, Any, 1)                   \
  X(BitCast, "bit_cast", 1, Any, 0)            \
  X(Select, "select", 3, Any, 1)               \
  X(Neg, "neg", 1, Numbers, 1)                 \
  X(Abs, "abs", 1, Numbers, 1)                 \
  X(Add, "add", 2, Numbers, 1)                 \
  X(Sub, "sub", 2, Numbers, 1)                 \
  X(Mul, "mul", 2, Numbers, 1)                 \
  X(MulAdd, "mul_add", 3, Numbers, 1)          \
  X(Div, "div", 2, Numbers, 6)                 \
  X(Rem, "rem", 2, Numbers, 100)               \
  X(Max, "max", 2, Ordered, 2)                 \
  X(Min, "min", 2, Ordered, 2)                 \
  X(Equal, "equal", 2, Compared, 1)            \
  X(NotEqual, "not_equal", 2, Compared, 1)     \
  X(Less, "less", 2, Compared, 1)              \
  X(LessEqual, "less_equal", 2, Compared, 1)   \
  X(Not, "not", 1, Bits, 1)                    \
  X(And, "and", 2, Bits, 1)                    \
  X(Or, "or", 2, Bits, 1)                      \
  X(Xor, "xor", 2, Bits, 1)                    \
  X(ShiftLeft, "shift_left", 2, Integers, 2)   \
  X(ShiftRight, "shift_right", 2, Integers, 2) \
  X(Floor, "floor", 1, Floats, 1)              \
  X(Ceil, "ceil", 1, Floats, 1)                \
  X(Round, "round", 1, Floats, 1)              \
  X(Trunc, "trunc", 1, Floats, 1)              \
  X(CopySign, "copy_sign", 2, Floats, 2)       \
  X(Sqrt, "sqrt", 1, Floats, 8)                \
  X(Exp, "exp", 1, Floats, 14)                 \
  X(Expm1, "expm1", 1, Floats, 18)             \
  X(Log, "log", 1, Floats, 22)                 \
  X(Log1p, "log1p", 1, Floats, 28)             \
  X(Pow, "pow", 2, Floats, 100)                \
  X(Sin, "sin", 1, Floats, 25)                 \
  X(Cos, "cos", 1, Floats, 25)                 \
  X(Tan, "tan", 1, Floats, 50)                 \
  X(Asin, "asin", 1, Floats, 100)              \
  X(Acos, "acos", 1, Floats, 100)              \
  X(Atan, "atan", 1, Floats, 100)              \
  X(Atan2, "atan2", 2, Floats, 100)            \
  X(Sinh, "sinh", 1, Floats, 100)              \
  X(Cosh, "cosh", 1, Floats, 100)              \
  X(Tanh, "tanh", 1, Floats, 20)               \
  X(Asinh, "asinh", 1, Floats, 100)            \
  X(Acosh, "acosh", 1, Floats, 100)            \
  X(Atanh, "atanh", 1, Floats, 100)            \
  X(Erf, "erf", 1, Floats, 22)                 \
  X(Erfc, "erfc", 1, Floats, 100)

enum class ElementOp : uint8_t {
#define VITRIFY_ENUMERATOR(identifier, ...) identifier,
  VITRIFY_ELEMENT_OPS(VITRIFY_ENUMERATOR)
#undef VITRIFY_ENUMERATOR
};

/// The types that an operation takes. Only `Any` includes the 16-bit floats.
enum class Operands : uint8_t { Any, Ordered, Compared, Numbers, Floats, Integers, Bits };

struct ElementOpInfo {
  ElementOp op;
  std::string_view name;
  int arity;
  Operands operands;
  int cost;

  bool accepts(DType dtype) const;
};

std::span<const ElementOpInfo> element_ops();
const ElementOpInfo& info(ElementOp op);

/// The type of the result of any operation but the casts, given the type of its last operand.
DType result_dtype(ElementOp op, DType operand);

/// The value that leaves others unchanged under `Add`, `Mul`, `Max` or `Min`.
Scalar identity(ElementOp op, DType dtype);

}  // namespace vitrify
