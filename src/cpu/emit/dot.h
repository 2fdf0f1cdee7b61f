#pragma once

#include "codegen/builder.h"

/// The matrix instructions that work on vectors.
namespace vitrify::cpu {

/// The same bits as lanes of another size.
codegen::Value reinterpret(const codegen::Value& value, DType dtype);

/// Adds to each lane of `sums` the dot product of that lane of `left` and of `right`, which are
/// int32 that hold two or four elements each. Those of `left` are `element`s, and those of `right`
/// too, but signed. Nothing saturates. On x86, int8 needs VNNI, and must not meet a negative one.
codegen::Value dot(DType element, const codegen::Value& left, const codegen::Value& right,
                   const codegen::Value& sums);

/// Adds to `sums`, a row-major block of two by two, the products of the two rows in `left` with the
/// two columns in `right`. Each of those is two lanes of `element`s.
codegen::Value multiply_blocks(DType element, const codegen::Value& left,
                               const codegen::Value& right, const codegen::Value& sums);

/// On x86, the int16 dot products of each two int8 in `left` with two bytes in `right`, which are
/// under 128.
codegen::Value dot_of_pairs(const codegen::Value& left, const codegen::Value& right);

}  // namespace vitrify::cpu
