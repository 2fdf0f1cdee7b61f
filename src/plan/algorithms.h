#pragma once

#include "graph/graph.h"
#include "target/target.h"

namespace vitrify::plan {

/// Rewrites each matmul, convolution and long reduction as what `target` will really run: packed
/// panels, channels-last windows, partial sums. No `Matmul` or `Convolution` is left.
Graph choose_algorithms(const Graph& graph, const Target& target);

}  // namespace vitrify::plan
