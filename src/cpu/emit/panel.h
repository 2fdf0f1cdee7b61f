#pragma once

#include "cpu/emit/body_emitter.h"
#include "cpu/packing.h"

namespace vitrify::cpu {

/// Memory that a tile walks through.
struct Stream {
  codegen::Pointer start;
  Extent step;  ///< From there to a step's first element, over the depth's variables.
};

/// One panel of a product's right side.
struct Panel {
  Stream rows;
  Packing packing;
  Stream side;
  /// Whether `rows` holds what `read_slice` gives, one slice after another.
  bool is_decoded = false;
  /// The elements in a row, if it is not the target's full width.
  std::optional<int64_t> narrow_width;

  int64_t width(DType sums) const {
    return narrow_width.value_or(Builder::of(rows.start).target().panel_width(sums));
  }
};

/// The first `count` vectors of one slice of the current step, as the tile multiplies them: numbers
/// of `dtype`, or words for a dot product. For blocks, each two slices are dealt out by columns: a
/// vector of the first holds both words of two columns, and one of the second those of the next
/// two.
codegen::Values read_slice(BodyEmitter& emitter, const Panel& panel, DType dtype, int slice,
                           const Shift& shift, size_t count);

}  // namespace vitrify::cpu
