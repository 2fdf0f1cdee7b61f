#pragma once

#include "graph/graph.h"

namespace vitrify::passes {

/// Moves a frozen scale or shift of each output channel, such as a batch norm, into the weights and
/// bias of the convolution or linear layer before it. The layer must have no other user.
Graph fold_scales(const Graph& graph);

}  // namespace vitrify::passes
