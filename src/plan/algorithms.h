#pragma once

#include "graph/graph.h"
#include "plan/winograd_choice.h"
#include "target/target.h"

namespace vitrify::plan {

/// Rewrites each matmul, convolution and long reduction as what `target` will really run: packed
/// panels, channels-last windows, partial sums. No `Matmul`, `Convolution`, `Decode` or `Spread` is
/// left. Winograd's algorithm may grow the weights by `extra_weight_bytes`, or by a default.
Graph choose_algorithms(const Graph& graph, const Target& target,
                        std::optional<int64_t> extra_weight_bytes = 0,
                        const ConvolutionTimer& timer = {});

}  // namespace vitrify::plan
