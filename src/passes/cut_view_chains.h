#pragma once

#include "graph/graph.h"

namespace vitrify::passes {

/// Has a value stored where the views that lead to it have made its index too intricate. Each
/// reshape of a permuted tensor can double the length of an index and multiply its coefficients, so
/// a long chain of them would take exponential time and overflow. Any very long chain of views is
/// cut too.
Graph cut_view_chains(const Graph& graph);

}  // namespace vitrify::passes
