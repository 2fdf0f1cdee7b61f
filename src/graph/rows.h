#pragma once

#include "graph/graph.h"

namespace vitrify {

/// True only if row i of every output depends on nothing but the weights and row i of each other
/// input: not on another row, nor on i, nor on how many rows there are. Rows lie along axis 0.
bool keeps_rows_apart(const Graph& graph);

}  // namespace vitrify
