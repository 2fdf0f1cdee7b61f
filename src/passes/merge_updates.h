#pragma once

#include "graph/graph.h"

namespace vitrify::passes {

/// An assignment through views, such as `x[2][:, i] = y`, arrives as a scatter into a part of `x`,
/// and another that puts the part back. Given that outer one, this makes them one scatter into `x`.
/// One that puts back what is there already is dropped.
std::optional<Value> merge_updates(Graph& graph, const op::Scatter& outer, const Values& operands);

}  // namespace vitrify::passes
