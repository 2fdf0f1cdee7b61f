#pragma once

#include "codegen/builder.h"

/// Inverse and hyperbolic functions, and the remainder, with C's results for special values. They
/// are in line for float32 and float64 alike, but for what they take from math.h.
namespace vitrify::codegen {

Value atan2(const Value& y, const Value& x);
Value atan(const Value& x);
Value asin(const Value& x);
Value acos(const Value& x);
Value asinh(const Value& x);
Value acosh(const Value& x);
Value atanh(const Value& x);

// These are for float32 only.
Value sinh(const Value& x);
Value cosh(const Value& x);
/// Exact.
Value fmod(const Value& x, const Value& y);

}  // namespace vitrify::codegen
