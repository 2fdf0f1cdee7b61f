#pragma once

#include "cuda/select/operations.h"
#include "graph/encoded.h"

/// Weights as a packed `Matmul` reads them. All of this is work that can be hoisted.
///
/// A warp loads a chunk of each of 8 rows at once, and lane 4 g + t gets word t of row g. Codes are
/// ordered so that this word holds what the lane gives the instruction. In a step of 16, that is
/// codes 8 r + 2 t + h, for half h of its register r:
///
/// - Codes of 8 bits are byte 2 h + r of the step's chunk.
/// - Those of 6 bits start the same bytes, for three steps of four. The fourth's fill them up.
/// - Those of 4 bits are nibble r of byte 2 h or, in an odd step, 2 h + 1, of a chunk for two
/// steps.
namespace vitrify::cuda {

/// [K, N] as [N, stored length], in whole slices. Each slice of 8 rows lies together.
Value pack_rows(Graph& graph, const Matmul& how, Value elements, int64_t slice_depth);

/// The operands of an `op::Spread`, with the two of each four in the order of their places.
std::pair<Value, Value> in_order(Graph& graph, Value kept, Value places);
/// [K / 2, N] as a word for each 16, in whole slices. The first place is its lowest two bits.
Value pack_places(Graph& graph, Value places, int64_t slice_depth);

/// A word for each group and column, in whole slices: the scale in `half`, and above it the offset.
Value pack_factors(Graph& graph, const Encoded& encoded, int64_t group, DType half,
                   int64_t slice_depth);

}  // namespace vitrify::cuda
