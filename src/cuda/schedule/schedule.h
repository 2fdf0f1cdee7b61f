#pragma once

#include <optional>

#include "cuda/schedule/kernel.h"

/// A schedule says how a kernel's loops are dealt to blocks and threads. It is tuned for the
/// symbols' hints and right for any size. No sum depends on the order in which blocks run.
namespace vitrify::cuda {

/// The slices of a matmul's sides that are in shared memory at once: one in use, the rest on their
/// way.
inline constexpr int pipeline_stages = 4;
/// The depth of a slice, in chunks.
inline constexpr int slice_chunks = 4;

/// The bytes from one row of a tile in shared memory to the next. Eight rows of one chunk must lie
/// in different banks: a slice's are swizzled, and the others an odd number of chunks apart.
constexpr int row_pitch(int chunks) {
  return (chunks == slice_chunks ? chunks : chunks | 1) * chunk_bytes;
}

/// The chunks in a row of attention's queries or keys: an even number, as a tensor core takes two.
int head_chunks(DType dtype, int64_t depth);

/// The tile for attention with these heads, if a block can hold them.
std::optional<TileSchedule> attention_tile(const Target& target, DType dtype, const Extent& depth,
                                           const Extent& columns, int64_t queries);

/// Fuses, lays out and schedules a graph whose algorithms have been chosen.
Plan make_plan(const Graph& graph, const Target& target, bool fuses = true);

}  // namespace vitrify::cuda
