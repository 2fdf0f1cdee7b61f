#pragma once

#include "graph/graph.h"

namespace vitrify::passes {

/// Turns attention that is written by hand into the primitive: a matmul; constant scales, added
/// biases and masks in any order; a softmax over the keys; and a matmul that alone reads it.
Graph fuse_attention(const Graph& graph);

}  // namespace vitrify::passes
