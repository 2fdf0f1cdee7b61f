#pragma once

#include "graph/graph.h"

namespace vitrify::passes {

/// Rounds both sides of each float32 product to bfloat16, so that a processor which has that dot
/// product can use it. Products of codes, of weights alone, and depthwise ones stay as they are.
Graph round_to_bfloat16(const Graph& graph);

}  // namespace vitrify::passes
