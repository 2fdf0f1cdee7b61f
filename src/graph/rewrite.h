#pragma once

#include <functional>
#include <optional>

#include "graph/graph.h"

namespace vitrify {

/// Builds a new graph from an old one, node by node. The new graph has the same inputs and outputs.
/// It carries provenance over, so a rule need not know of it.
class Rewriter {
 public:
  /// Gives the new value for an old one, or nothing to have its node copied.
  using Rule = std::function<std::optional<Value>(Rewriter&, Value old)>;

  /// Applies `rule` to each node that an output needs, in order, and drops what is then unused.
  static Graph run(const Graph& old, const Rule& rule);

  /// The graph being built.
  Graph& graph() { return graph_; }
  /// The new value for `old`. One whose turn has not come is rewritten now.
  Value operator()(Value old);
  /// The new values for the operands of `old`.
  Values operands(Value old);

 private:
  Rewriter(const Graph& old, Rule rule);
  static Graph run_once(const Graph& old, const Rule& rule);
  void credit_absorbed_work();

  const Graph& old_;
  Rule rule_;
  Graph graph_;
  PerValue<std::optional<Value>> rewritten_;
};

/// Whether a node's provenance means something. Sources and views compute nothing, and unrelated
/// operations share them.
bool does_work(const Node& node);

/// The same graph without the nodes that no output needs.
Graph prune(const Graph& graph);

/// Makes `value` an output of `graph` that goes where `model` does.
void copy_output(Graph& graph, const Output& model, Value value);

/// Copies `roots` from `source` into `graph`, with all that they are computed from, as far back as
/// the values that have `copies` already.
Values copy_nodes(Graph& graph, const Graph& source, const Values& roots,
                  std::map<Value, Value> copies);

/// `graph` with all that `source` computes and gives, from the `copies` there of its inputs.
Graph with_copy_of(Graph graph, const Graph& source, const std::map<Value, Value>& copies);

}  // namespace vitrify
