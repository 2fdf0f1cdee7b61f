#pragma once

#include "codegen/builder.h"

/// Conversions between float32 and the 16-bit floats that need no instruction made for them. They
/// round to nearest even, and NaN stays NaN. Private to this folder: see `convert`.
namespace vitrify::codegen {

/// A float64 as the float32 from which a 16-bit float is rounded as if straight from the float64:
/// of the two around it, the one whose last bit is set.
Value round_to_odd(const Value& wide);

Value widen_bfloat16(const Value& half);
Value narrow_to_bfloat16(const Value& single);
Value widen_float16(const Value& half);
Value narrow_to_float16(const Value& single);

}  // namespace vitrify::codegen
