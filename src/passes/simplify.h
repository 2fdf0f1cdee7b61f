#pragma once

#include "graph/graph.h"

namespace vitrify::passes {

/// Merges chains of views and drops work that changes nothing, which also exposes common
/// subexpressions. No result changes by a single bit.
Graph simplify(const Graph& graph);

}  // namespace vitrify::passes
