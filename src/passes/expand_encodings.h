#pragma once

#include "graph/graph.h"

namespace vitrify::passes {

/// Turns the decoding and spreading that no product has taken over into elementwise work.
Graph expand_encodings(const Graph& graph);

}  // namespace vitrify::passes
