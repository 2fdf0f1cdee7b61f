#pragma once

#include "graph/graph.h"

namespace vitrify {

/// Who reads a value.
struct Uses {
  Values nodes;  ///< Each once, however many of its operands the value is.
  int outputs = 0;

  size_t count() const { return nodes.size() + outputs; }
};

PerValue<Uses> find_uses(const Graph& graph);

Values output_values(const Graph& graph);

/// The values that `roots` are computed from, themselves included, in the graph's order. The search
/// does not go past a value for which `is_leaf` holds.
Values ancestors(const Graph& graph, const Values& roots,
                 const std::function<bool(Value)>& is_leaf = {});

/// The values that are the same in every call with the same weights: they come from weights and
/// constants alone, and involve no symbol and no control flow.
PerValue<bool> find_frozen(const Graph& graph);

/// Whether a node reads an index from a tensor, or divides integers.
bool may_raise(const Node& node);

/// Whether a scatter's updates may meet in one element if they differ only along `axis`. They
/// cannot where an index counts along it, as the positions in a KV cache do.
bool updates_may_meet(const Graph& graph, const Node& scatter, int axis);

}  // namespace vitrify
