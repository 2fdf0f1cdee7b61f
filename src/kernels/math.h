#pragma once

#include "jit/builder.h"

/// Transcendental functions of float32 and float64, with C's results for special values. float32 is
/// computed in line, within 4 units in the last place (7 for `tanh` and `erf`), and float64 by the
/// C library. A lane's result depends on neither its neighbours nor their number.
namespace vitrify::kernels {

jit::Value exp(const jit::Value& x);
/// A shorter `exp` for softmax, where `x` is at most 0 or is NaN. A result below the smallest
/// normal number may be 0.
jit::Value exp_of_nonpositive(const jit::Value& x);
jit::Value expm1(const jit::Value& x);
jit::Value log(const jit::Value& x);
jit::Value log1p(const jit::Value& x);
jit::Value pow(const jit::Value& x, const jit::Value& y);
jit::Value sin(const jit::Value& x);
jit::Value cos(const jit::Value& x);
jit::Value tan(const jit::Value& x);
/// These two reach -1 and 1 exactly, and never pass them.
jit::Value tanh(const jit::Value& x);
jit::Value erf(const jit::Value& x);

}  // namespace vitrify::kernels
