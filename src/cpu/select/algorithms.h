#pragma once

#include "cpu/isa.h"
#include "cpu/select/winograd_choice.h"
#include "graph/graph.h"

namespace vitrify::cpu {

/// Rewrites each matmul, convolution and long reduction as what `target` will really run: packed
/// panels, channels-last windows, partial sums. No `Matmul`, `Convolution`, `Decode` or `Spread` is
/// left. Winograd's algorithm may grow the weights by `extra_weight_bytes`, or by a default.
Graph choose_algorithms(const Graph& graph, const Target& target,
                        std::optional<int64_t> extra_weight_bytes = 0,
                        const ConvolutionTimer& timer = {}, bool quantizes_attention = false);

}  // namespace vitrify::cpu
