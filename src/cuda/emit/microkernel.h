#pragma once

#include "cuda/emit/tile.h"

/// A warp's work on a tile, which matmul, convolution and attention share.
///
/// A warp holds its sums as *fragments* of 16 rows by 8 columns, row by row. Of each, lane 4 g + t
/// has four: columns 2 t and 2 t + 1 of row g, then those of row g + 8. A *step* is the depth of
/// one matrix instruction.
namespace vitrify::cuda {

inline constexpr int fragment_columns = 8;
inline constexpr int fragment_size = 4;

/// A warp's part of a tile, from `first` on.
struct WarpRows {
  SharedTile tile;
  codegen::Value first;
  int count;
};

/// This warp's first row and column in the block's tile.
std::pair<codegen::Value, codegen::Value> warp_corner(Builder& builder, const TileSchedule& tile);

/// The registers of one step, for each 16 rows.
using RowRegisters = std::function<std::vector<codegen::Values>(int step)>;

/// Those of rows that lie in shared memory as the instruction takes them.
RowRegisters load_rows(const MatrixInstruction& instruction, const WarpRows& rows);

/// Adds the product of each row with each of `columns` to the fragments in `sums`. A warp group's
/// is only started.
codegen::Values multiply(const MatrixInstruction& instruction, const RowRegisters& rows,
                         const WarpRows& columns, codegen::Values sums);
/// The same, from shared memory. With no instruction, it is done by multiply-adds.
codegen::Values multiply(const MatrixInstruction* instruction, const WarpRows& rows,
                         const WarpRows& columns, codegen::Values sums);

inline codegen::Values part_of(const codegen::Values& all, size_t first, size_t count) {
  const std::span part = std::span(all).subspan(first, count);
  return {part.begin(), part.end()};
}

}  // namespace vitrify::cuda
