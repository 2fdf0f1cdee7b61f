#pragma once

#include "graph/graph.h"

/// A concatenation or a pad is assembled in memory, by a kernel for each part. On a GPU a launch
/// costs more than a few selects, which fuse into whatever reads them.
namespace vitrify::cuda {

/// The parts along `axis`, as selects. They have one shape, and each is read for every element.
Value concat_by_selects(Graph& graph, const Values& parts, int axis);

/// Takes selects for two halves of one tensor, as in a rotary embedding, and pads before widening.
Graph lighten_assemblies(const Graph& graph);

}  // namespace vitrify::cuda
