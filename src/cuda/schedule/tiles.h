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

/// The bytes from one row of attention's tiles to the next. Eight rows of one chunk must lie in
/// different banks: those of 4 or 8 chunks are swizzled, and the others an odd number apart.
constexpr int row_pitch(int chunks) {
  return (chunks == 4 || chunks == 8 ? chunks : chunks | 1) * chunk_bytes;
}

/// The boxes that a bulk tile needs for a row of `length` elements.
int panels(DType dtype, int64_t length);

/// The chunks in a row of attention's queries or keys: an even number, as a tensor core takes two.
int head_chunks(DType dtype, int64_t depth);

struct AttentionShape {
  DType dtype;
  Extent depth;
  Extent columns;
  int64_t batch = 1;
  int64_t queries = 1;
  bool has_bias = false;
  Extent keys;
  bool has_maps = false;  ///< Whether the copy engine can read the keys and the values.
};

/// Nothing if no block can hold such a head.
std::optional<TileSchedule> attention_tile(const Target& target, const AttentionShape& shape);

}  // namespace vitrify::cuda
