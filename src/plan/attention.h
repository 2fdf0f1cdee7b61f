#pragma once

#include "graph/graph.h"
#include "target/target.h"

namespace vitrify::plan {

/// Attention in the form that suits its number of queries.
Value attend(Graph& graph, const Target& target, const op::Attention& attention, Values operands);

}  // namespace vitrify::plan
