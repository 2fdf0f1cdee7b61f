#pragma once

#include "graph/graph.h"

namespace vitrify {

/// The graphs within a branch or a loop. Other nodes have none.
std::vector<Region> regions_of(const Node& node);

/// How often a loop runs, if it counts from 0 up to a size. Its second carried value is the count.
std::optional<Extent> trip_count(const Graph& graph, const Node& loop);

}  // namespace vitrify

/// Control flow is written in line, in the graph that it belongs to. The functions here then copy
/// the nodes between `operands` and the results into regions, and leave the originals unused. An
/// input or an outer loop's parameter that they come upon is taken as one more operand.
namespace vitrify::build {

/// `then` if `condition`, a bool of rank 0, and else `otherwise`. Only one side is computed.
Values branch(Graph& graph, Value condition, const Values& operands, const Values& then,
              const Values& otherwise);

/// A value that equals no other, from which to build a loop's body.
Value parameter(Graph& graph, Type type);

/// Starts `parameters` at `initial`, and replaces them with `next` for as long as the first, a bool
/// of rank 0, is true. Gives their last values. `operands` are computed once, ahead of the loop.
Values loop(Graph& graph, const Values& parameters, const Values& initial, const Values& operands,
            const Values& next);

}  // namespace vitrify::build
