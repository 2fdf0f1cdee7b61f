#pragma once

#include "cuda/schedule/tiles.h"

namespace vitrify::cuda {

/// The bytes from one row of attention's tiles to the next. Eight rows of one chunk must lie in
/// different banks: those of 4 or 8 chunks are swizzled, and the others an odd number apart.
constexpr int row_pitch(int chunks) {
  return (chunks == 4 || chunks == 8 ? chunks : chunks | 1) * chunk_bytes;
}

/// The boxes that a bulk tile needs for a row of `length` elements.
int panels(DType dtype, int64_t length);
/// The 16-bit elements in a row of one.
constexpr int panel_length = box_pitch / 2;

/// The chunks in a row of attention's queries or keys: an even number, as a tensor core takes two.
int head_chunks(DType dtype, int64_t depth);

/// Attention whose keys vary in number is tuned for a cache that has grown, to this at least.
constexpr int64_t grown_cache_length = 1024;

inline int64_t typical_keys(const Extent& keys, const Integers& hints) {
  return typical(keys, hints, grown_cache_length);
}

struct AttentionShape {
  /// What it varies with.
  enum class Bias : uint8_t { None, Keys, QueriesAndKeys };

  DType dtype;
  Extent depth;
  Extent columns;
  int64_t batch = 1;
  int64_t queries = 1;
  Bias bias = Bias::None;
  Extent keys;
  int64_t typical_keys = 1;
  bool is_causal = false;
  bool has_maps = false;  ///< Whether the copy engine can read the keys and the values.
};

/// Nothing if no block can hold such a head.
std::optional<TileSchedule> attention_tile(const Target& target, const AttentionShape& shape);

}  // namespace vitrify::cuda
