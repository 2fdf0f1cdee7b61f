#pragma once

#include <map>

#include "cuda/arch.h"
#include "cuda/select/contests.h"

namespace vitrify::cuda {

/// Rewrites each matmul, convolution, attention and long reduction as what a card will really run.
/// A weight that does not lie as its product reads it is rearranged by work that can be hoisted.
/// With a `referee`, PyTorch's kernels may take the place of the target's own.
Graph choose_algorithms(const Graph& graph, const Target& target, const Referee& referee = {});

/// The same computation, on inputs that do not start a chunk. For each in `leads`, by its position,
/// the caller passes the address that many elements before it.
Graph with_unaligned_inputs(const Graph& graph, const std::map<int, int64_t>& leads);

/// Whether it has a long sort or scatter, which one block or one thread would do by itself.
bool has_serial_work(const Graph& graph);

}  // namespace vitrify::cuda
