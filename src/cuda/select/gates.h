#pragma once

#include <set>

#include "graph/graph.h"

namespace vitrify::cuda {

/// Rewrites each gated linear unit, `f(first half) * g(second half)` of a layer's columns, as a
/// product over a leading axis of two. The layer's epilogue can take that in.
Graph fold_gates(const Graph& graph);

/// The matmuls whose halves are so folded.
std::set<Value> find_gated(const Graph& graph);

}  // namespace vitrify::cuda
