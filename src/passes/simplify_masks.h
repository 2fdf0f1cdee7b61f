#pragma once

#include "graph/graph.h"

namespace vitrify::passes {

/// Takes out of attention's boolean masks what is known from positions alone. A term that always
/// holds goes, and `key <= query` makes the attention causal. What is left is often one row of
/// padding for all queries, or nothing.
Graph simplify_masks(const Graph& graph);

}  // namespace vitrify::passes
