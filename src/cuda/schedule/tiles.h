#pragma once

#include <optional>

#include "cuda/schedule/kernel.h"

/// The tiles of products and of attention: what each takes of shared memory, and which suits a
/// shape.
namespace vitrify::cuda {

/// What to tune for, where a size varies. One that is small at first, as a prompt is, may grow.
int64_t typical(const Extent& extent, const Integers& hints, int64_t least_if_varying = 64);

struct ProductShape {
  int64_t batch;
  int64_t rows;
  int64_t columns;  ///< Of both halves, if a block takes a gated pair.
  int64_t depth;
  DType left;
  bool has_maps = false;  ///< Whether the copy engine can read both sides.
  int halves = 1;         ///< Two, for a gated pair.
};

TileSchedule choose_tile(const Target& target, const Matmul& how, const ProductShape& shape);

/// Into how many parts to cut the depth, each a multiple of `step`, if the card would otherwise be
/// short of blocks. That is split-K: the parts' sums are added afterwards, in order.
int64_t choose_parts(const Target& target, const Matmul& how, const ProductShape& shape,
                     int64_t step);

/// Where one slice of each operand lies, in bytes from the start of its stage. The tile's columns
/// come first.
struct StageLayout {
  int row_chunks;
  int place_groups;
  int factor_groups;
  int words_pitch;  ///< Of those two, which have a word for each of the tile's rows.
  int rows_offset;
  int places_offset;
  int factors_offset;
  int bytes;
};
StageLayout lay_out_stage(const TileSchedule& tile, const Matmul& how, DType left);

/// The bytes from one row of the sums to the next, as they pass through shared memory.
int staging_pitch(const TileSchedule& tile, DType sums);

/// Room for a ring's barriers. The driver keeps as much again for each block.
constexpr int barrier_bytes = 1024;

/// The registers of a thread that its sums may take.
constexpr int most_sums = 128;

}  // namespace vitrify::cuda
