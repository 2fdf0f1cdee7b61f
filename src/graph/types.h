#pragma once

#include "graph/graph.h"

namespace vitrify {

/// The type that `operation` gives for `operands`. Throws if they do not suit it, and leaves a
/// check in the graph where that depends on a symbol.
Type infer_type(Graph& graph, const Operation& operation, const Values& operands);

/// Throws unless every node follows its operands and has the type that they imply.
void verify(const Graph& graph);

/// Throws unless the types agree. Sizes that may yet differ are checked on entry to each call.
void require_same_type(Graph& graph, const Type& a, const Type& b);

}  // namespace vitrify
