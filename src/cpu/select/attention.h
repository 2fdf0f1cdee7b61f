#pragma once

#include "cpu/isa.h"
#include "graph/graph.h"

namespace vitrify::cpu {

/// Attention in the form that suits its number of queries, and how its operands are stored. If it
/// `may_quantize`, it rounds them to int8 where that is faster.
Value attend(Graph& graph, const Target& target, const op::Attention& attention, Values operands,
             bool may_quantize);

}  // namespace vitrify::cpu
