#include "graph/rewrite.h"

#include "graph/analysis.h"
#include "graph/views.h"

namespace vitrify {

Rewriter::Rewriter(const Graph& old, Rule rule)
    : old_(old), rule_(std::move(rule)), graph_(old.with_same_sizes()), rewritten_(old) {
  for (const Input& input : old.inputs()) {
    rewritten_[input.value] =
        graph_.add_input(old[input.value].type, input.strides, input.is_weight);
  }
}

Value Rewriter::operator()(Value old) {
  std::optional<Value>& result = rewritten_[old];
  if (result) return *result;
  std::optional<Provenance> outer = graph_.stamp_with(old_.provenance(old));
  if (rule_) result = rule_(*this, old);
  if (!result) result = graph_.add(old_[old].operation, operands(old));
  graph_.stamp_with(std::move(outer));
  return *result;
}

Values Rewriter::operands(Value old) {
  Values result;
  for (const Value operand : old_[old].operands) result.push_back((*this)(operand));
  return result;
}

Graph Rewriter::run_once(const Graph& old, const Rule& rule) {
  Rewriter rewriter(old, rule);
  for (const Value value : ancestors(old, output_values(old))) rewriter(value);
  for (const Output& output : old.outputs()) {
    copy_output(rewriter.graph_, output, rewriter(output.value));
  }
  if (rule) rewriter.credit_absorbed_work();
  return std::move(rewriter.graph_);
}

/// A node's replacement may be a view of another's, as when layers are joined. And a replacement
/// that nothing reads was absorbed by a reader, as a softmax is by attention.
void Rewriter::credit_absorbed_work() {
  PerValue<bool> is_read(graph_);
  for (const Value value : ancestors(graph_, output_values(graph_))) is_read[value] = true;
  PerValue<Provenance> unclaimed(old_);
  for (const Value old : old_.values()) {
    if (!rewritten_[old]) continue;
    Provenance work = does_work(old_[old]) ? old_.provenance(old) : Provenance();
    for (const Value operand : old_[old].operands) unite(work, unclaimed[operand]);
    const Value heir = without_views(graph_, *rewritten_[old]);
    if (is_read[heir]) {
      graph_.credit(heir, work);
    } else {
      unclaimed[old] = std::move(work);
    }
  }
}

Graph Rewriter::run(const Graph& old, const Rule& rule) {
  Graph graph = run_once(old, rule);
  return rule ? run_once(graph, {}) : std::move(graph);
}

bool does_work(const Node& node) { return !node.operands.empty() && !is_view(node); }

Graph prune(const Graph& graph) { return Rewriter::run(graph, {}); }

void copy_output(Graph& graph, const Output& model, Value value) {
  if (model.overwrites) {
    graph.add_update(value, *model.overwrites);
  } else {
    graph.add_output(value, model.strides);
  }
}

Values copy_nodes(Graph& graph, const Graph& source, const Values& roots,
                  std::map<Value, Value> copies) {
  for (const Value value : ancestors(source, roots, [&](Value v) { return copies.contains(v); })) {
    if (copies.contains(value)) continue;
    Values operands;
    for (const Value operand : source[value].operands) operands.push_back(copies.at(operand));
    std::optional<Provenance> outer = graph.stamp_with(source.provenance(value));
    copies[value] = graph.add(source[value].operation, operands);
    graph.stamp_with(std::move(outer));
  }
  Values results;
  for (const Value root : roots) results.push_back(copies.at(root));
  return results;
}

Graph with_copy_of(Graph graph, const Graph& source, const std::map<Value, Value>& copies) {
  const Values results = copy_nodes(graph, source, output_values(source), copies);
  for (size_t i = 0; i < results.size(); ++i) copy_output(graph, source.outputs()[i], results[i]);
  return graph;
}

}  // namespace vitrify
