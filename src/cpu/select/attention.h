#pragma once

#include "cpu/isa.h"
#include "graph/graph.h"

namespace vitrify::cpu {

/// Attention in the form that suits its number of queries.
Value attend(Graph& graph, const Target& target, const op::Attention& attention, Values operands);

}  // namespace vitrify::cpu
