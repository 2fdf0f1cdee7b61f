#pragma once

#include "codegen/builder.h"

/// Transcendental functions of float32 and float64, with C's results for special values. float32 is
/// computed in line, within 4 units in the last place (7 for `tanh`, `erf`, `erfc`), and float64 by
/// the C library. A lane's result depends on neither its neighbours nor their number.
namespace vitrify::codegen {

Value exp(const Value& x);
/// A shorter `exp` for softmax, where `x` is at most 0 or is NaN. A result below the smallest
/// normal number may be 0.
Value exp_of_nonpositive(const Value& x);
Value expm1(const Value& x);
Value log(const Value& x);
Value log1p(const Value& x);
Value pow(const Value& x, const Value& y);
Value sin(const Value& x);
Value cos(const Value& x);
Value tan(const Value& x);
/// These two reach -1 and 1 exactly, and never pass them.
Value tanh(const Value& x);
Value erf(const Value& x);

Value erfc(const Value& x);

/// `a / b`, for a `b` of at least 1 that is itself an approximation.
Value inexact_quotient(const Value& a, const Value& b);

}  // namespace vitrify::codegen
