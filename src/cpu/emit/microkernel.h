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
};

/// Adds the tile's product to `sums`, which holds the vectors of each row in turn. A row may have
/// fewer than the panel.
codegen::Values multiply(BodyEmitter& emitter, const Microkernel& tile,
                         const codegen::Values& sums);

/// Writes the slices of the part of its panel that `tile` covers to `to`, and gives that copy.
Panel decode_panel(BodyEmitter& emitter, const Microkernel& tile, DType dtype,
                   const codegen::Pointer& to);

/// The addresses of `height` rows of `matrix` from `first` on, less the terms in `step`. Rows past
/// `last` repeat it, so a short tile reads nothing that is not there.
std::vector<codegen::Pointer> row_addresses(const BodyEmitter& emitter, const Access& matrix,
                                            const Extent& step, const ScheduledLoop& rows,
                                            const codegen::Value& first, const codegen::Value& last,
                                            int height);

/// The part of `rows` in the kernel's tile number `tile`. The first tiles have one more than the
/// rest.
Interval deal_rows(BodyEmitter& emitter, const ScheduledLoop& rows, const codegen::Value& tile);

struct TileShape {
  int height;
  int vectors;  ///< In each row.
  bool is_cut;  ///< Whether it is for a last panel that the columns do not fill.

  int size() const { return height * vectors; }
};

/// Runs `body` with the kernel's shape of tile for `panel`, at full height.
void at_width(const BodyEmitter& emitter, const codegen::Value& panel,
              const std::function<void(BodyEmitter&, const TileShape&)>& body);

/// The same, with the lowest of the kernel's heights that holds `rows`.
void at_shape(const BodyEmitter& emitter, const codegen::Value& panel, const Interval& rows,
              const std::function<void(BodyEmitter&, const TileShape&)>& body);

/// The elements in a row of the sums of `panel`'s tiles.
codegen::Value sums_width(const BodyEmitter& emitter, const codegen::Value& panel, DType dtype);

/// Runs the kernel's body on one row of sums, with an emitter that says which row that is.
using FinishRow = std::function<void(BodyEmitter, const codegen::Pointer& sums)>;

/// The epilogue of one panel's columns. `for_each_row` loops over the rows, and finishes each.
void finish_panel(BodyEmitter emitter, const codegen::Value& panel, DType dtype,
                  const std::function<void(BodyEmitter&, const FinishRow&)>& for_each_row);

/// Asks for the cache lines of a run of elements, to write them if the kernel may.
void prefetch_lines(const codegen::Pointer& start, int64_t elements);

/// Asks for the lines that the epilogue of one panel will read and write in the row that `emitter`
/// and `shift` name, so that they arrive while the products run.
void prefetch_epilogue(const BodyEmitter& emitter, const codegen::Value& panel, DType dtype,
                       const Shift& shift = {});

// A tile's sums, which lie in memory with no gaps.
codegen::Values zero_sums(Builder& builder, DType dtype, int vectors);
codegen::Values load_sums(const codegen::Pointer& from, int vectors);
void store_sums(const codegen::Pointer& to, const codegen::Values& sums);

}  // namespace vitrify::cpu
