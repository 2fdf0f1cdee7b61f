#pragma once

#include "graph/graph.h"

namespace vitrify::passes {

/// Moves a frozen scale or shift of each output channel, such as a batch norm, into the weights and
/// bias of the convolution or linear layer before it. The layer must have no other user.
///
/// If `into_halves`, a convolution on 16-bit floats takes them too, and its weights are rounded
/// again.
Graph fold_scales(const Graph& graph, bool into_halves = false);

}  // namespace vitrify::passes
