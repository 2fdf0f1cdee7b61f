#pragma once

#include "graph/graph.h"
#include "target/target.h"

namespace vitrify::plan {

/// Packs [batch..., K, N] as [batch..., panels, K, width], so that a register tile reads it as one
/// stream. A broadcast batch axis is packed once, and a widening cast is left to the tile.
Value pack_panels(Graph& graph, Value matrix, int64_t width);

/// `left` times `right`, as a `PanelMatmul`.
Value multiply_by_panels(Graph& graph, const Target& target, Value left, Value right);

}  // namespace vitrify::plan
