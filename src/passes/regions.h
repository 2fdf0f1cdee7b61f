#pragma once

#include <functional>

#include "passes/hoist.h"

namespace vitrify::passes {

bool has_regions(const Graph& graph);

/// Has `optimize` rewrite the region of each branch and loop, and moves the work that it hoists to
/// the graph around. A region's weights are what a loop does not carry and, if `freeze`, what is
/// frozen outside.
Graph optimize_regions(const Graph& graph, bool freeze,
                       const std::function<Hoisted(const Graph&)>& optimize);

}  // namespace vitrify::passes
