#pragma once

#include "jit/builder.h"

/// Dot products within lanes of 32 bits.
namespace vitrify::jit {

/// The same bits as lanes of another size.
Value reinterpret(const Value& value, DType dtype);

/// Adds to each lane of `sums` the dot product of that lane of `left` and of `right`, which are
/// int32 that hold two or four elements each. Those of `left` are `element`s, and those of `right`
/// too, but signed. Nothing saturates. On x86, those that meet int8 must not be negative.
Value dot(DType element, const Value& left, const Value& right, const Value& sums);

}  // namespace vitrify::jit
