#pragma once

#include <vector>

#include "graph/graph.h"

namespace vitrify::passes {

/// How one prepared weight is made.
struct WeightTransform {
  /// It has no symbol, and one output in row-major order.
  Graph graph;
  /// For each of its inputs, the position of that weight among the whole graph's.
  std::vector<int> sources;
};

struct Hoisted {
  /// What runs on each call. After the original inputs it takes one for each transform's output.
  Graph graph;
  std::vector<WeightTransform> transforms;
};

inline bool stops_hoisting(const Node& node) {
  return node.is<op::Materialize>() && node.as<op::Materialize>()->is_final;
}

/// The work on weights alone. Views, widening casts and whatever a broadcast has enlarged are left
/// out, as they are cheaper to redo than to keep. If the graph `may_not_run`, so is whatever could
/// raise.
PerValue<bool> find_preparable(const Graph& graph, bool may_not_run);

/// Moves that work out of the calls.
Hoisted hoist(const Graph& graph, bool may_not_run = false);
/// Moves only a chosen part of it.
Hoisted hoist(const Graph& graph, const PerValue<bool>& preparable);

}  // namespace vitrify::passes
