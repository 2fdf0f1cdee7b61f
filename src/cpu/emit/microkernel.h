#pragma once

#include <span>

#include "cpu/emit/iterate.h"
#include "cpu/emit/panel.h"

namespace vitrify::cpu {

/// Memory to fetch into the cache while a tile is at work, spread evenly over its steps.
struct Prefetch {
  codegen::Pointer from;
  double elements_per_step;
};

/// The register tile that every product uses: some rows times one panel, summed over the depth. At
/// each step it loads the panel's vectors, and multiplies them by one element of each row. The rows
/// are read in place, whatever their strides.
struct Microkernel {
  std::vector<codegen::Pointer> rows;
  Extent row_step;  ///< From the start of a row to its element, over the depth's variables.
  Panel panel;
  std::span<const ScheduledLoop> depth;  ///< Outermost first.
  Interval outer_depth;                  ///< The part of the outermost loop to cover.
  std::vector<Prefetch> prefetches;
  /// AMX takes only the first of `rows`, and finds the others this far apart.
  Extent row_stride;
};

struct TileShape {
  int height;
  int vectors;  ///< In each row.
  bool is_cut;  ///< Whether it is for a last panel that the columns do not fill.

  int size() const { return height * vectors; }
};

/// Runs the depth's loops, with the prefetches.
codegen::Values for_each_trip(BodyEmitter& emitter, const Microkernel& tile,
                              codegen::Values carried, const Trip& trip);

/// Adds the tile's product to `sums`, which holds the vectors of each row in turn. A row may have
/// fewer than the panel. AMX has only the next two forms.
codegen::Values multiply(BodyEmitter& emitter, const Microkernel& tile,
                         const codegen::Values& sums);
/// Leaves the product in `sums` or, if it `resumes`, adds it to them.
void multiply_in_memory(BodyEmitter& emitter, const Microkernel& tile, const TileShape& shape,
                        const codegen::Pointer& sums, const codegen::Value& resumes);
/// Gives each row of the product, with its number, to `take`.
using TakeRow = std::function<void(const codegen::Value& row, const codegen::Values& sums)>;
void multiply_by_rows(BodyEmitter& emitter, const Microkernel& tile, const TileShape& shape,
                      DType dtype, const TakeRow& take);

/// Where each of the steps that `tile` covers lies, if they follow one another from `to` on.
Stream lay_out_steps(BodyEmitter& emitter, const Microkernel& tile, const codegen::Pointer& to,
                     int64_t step_elements);

/// Writes the slices of the part of its panel that `tile` covers to `to`, and gives that copy.
Panel decode_panel(BodyEmitter& emitter, const Microkernel& tile, DType dtype,
                   const codegen::Pointer& to);

// A tile's sums, which lie in memory with no gaps.
codegen::Values zero_sums(Builder& builder, DType dtype, int vectors);
codegen::Values load_sums(const codegen::Pointer& from, int vectors);
void store_sums(const codegen::Pointer& to, const codegen::Values& sums);

}  // namespace vitrify::cpu
