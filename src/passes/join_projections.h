#pragma once

#include "graph/graph.h"

namespace vitrify::passes {

/// Turns linear layers with frozen weights that read the same input, such as attention's Q, K and V
/// projections, into one wider layer and slices of it.
Graph join_projections(const Graph& graph);

}  // namespace vitrify::passes
