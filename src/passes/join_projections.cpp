#include "passes/join_projections.h"

#include <algorithm>
#include <map>

#include "graph/analysis.h"
#include "graph/build.h"
#include "graph/encoded.h"
#include "graph/rewrite.h"
#include "graph/views.h"

namespace vitrify::passes {
namespace {

/// Whether elementwise work follows, which fuses into the layer's own kernel but not a shared one.
bool has_epilogue(const Graph& graph, const PerValue<Uses>& uses, Value value) {
  return std::ranges::any_of(uses[value].nodes, [&](Value user) {
    // The cast that ends a 16-bit layer is cheap wherever it runs.
    if (graph[user].is<op::Reshape>() || graph[user].is(ElementOp::Cast)) {
      return has_epilogue(graph, uses, user);
    }
    return graph[user].is<op::Map>();
  });
}

/// How weights are stored. Those that are stored alike can be joined without decoding them.
std::vector<int64_t> storage_of(const Graph& graph, Value weights) {
  const Node& node = graph[weights];
  const Node& source = graph[without_views(graph, weights)];
  std::vector<int64_t> storage{static_cast<int64_t>(node.type.dtype)};
  if (!is_stored_narrow(graph, weights)) return storage;
  // Weights that are narrow behind a view are left to themselves.
  if (&source != &node) return {-1, weights.index};
  storage.push_back(static_cast<int64_t>(node.operation.index()));
  if (const auto* decode = node.as<op::Decode>()) {
    storage.insert(storage.end(), {static_cast<int64_t>(decode->format), decode->zero});
    for (const Value factor : std::span(node.operands).subspan(1)) {
      storage.push_back(group_along(graph, factor, 0));
    }
  }
  storage.push_back(-1);
  std::ranges::copy(storage_of(graph, node.operands[0]), std::back_inserter(storage));
  return storage;
}

/// Joins scales or offsets, and keeps their repeats a view.
Value join_factors(Graph& graph, Values parts) {
  const Extent depth = graph.shape(parts[0])[0];
  const int64_t group = group_along(graph, parts[0], 0);
  for (Value& part : parts) {
    part = build::slice(graph, part, 0, 0, group > 0 ? ceil_div(depth, group) : 1,
                        std::max<int64_t>(group, 1));
  }
  return build::repeat_in_groups(graph, build::concat(graph, parts, 1), 0,
                                 group > 0 ? group : depth.constant_term(), depth);
}

Value join_weights(Graph& graph, const Values& weights) {
  const Node first = graph[weights[0]];
  if (!is_stored_narrow(graph, weights[0])) return build::concat(graph, weights, 1);
  Values operands;
  for (size_t i = 0; i < first.operands.size(); ++i) {
    Values parts;
    for (const Value each : weights) parts.push_back(graph[each].operands[i]);
    const bool are_factors = i > 0 && first.is<op::Decode>();
    operands.push_back(are_factors ? join_factors(graph, parts)
                       : i == 0    ? join_weights(graph, parts)
                                   : build::concat(graph, parts, 1));
  }
  return graph.add(first.operation, operands);
}

Value join(const Graph& old, Rewriter& rewriter, const Values& layers) {
  Graph& graph = rewriter.graph();
  const DType dtype = old.dtype(layers[0]);
  Values weights;
  Values biases;
  bool has_bias = false;
  for (const Value layer : layers) {
    const Values& operands = old[layer].operands;
    weights.push_back(rewriter(operands[1]));
    has_bias |= operands.size() == 3;
    biases.push_back(operands.size() == 3
                         ? rewriter(operands[2])
                         : build::full(graph, {old.shape(layer)[1]}, Scalar::integer(dtype, 0)));
  }
  Values operands{rewriter(old[layers[0]].operands[0]), join_weights(graph, weights)};
  if (has_bias) operands.push_back(build::concat(graph, biases, 0));
  return graph.add(op::Matmul{}, operands);
}

}  // namespace

Graph join_projections(const Graph& graph) {
  const PerValue<Uses> uses = find_uses(graph);
  const PerValue<bool> frozen = find_frozen(graph);
  std::map<std::pair<Value, std::vector<int64_t>>, Values> families;
  PerValue<const Values*> family(graph);
  for (const Value value : graph.values()) {
    const Node& node = graph[value];
    if (node.is<op::Matmul>() && node.type.rank() == 2 && !frozen[value] &&
        frozen[node.operands[1]] && frozen[node.operands.back()] &&
        !has_epilogue(graph, uses, value)) {
      Values& layers = families[{node.operands[0], storage_of(graph, node.operands[1])}];
      layers.push_back(value);
      family[value] = &layers;
    }
  }

  std::map<const Values*, Value> joined;
  return Rewriter::run(graph, [&](Rewriter& rewriter, Value value) -> std::optional<Value> {
    const Values* layers = family[value];
    if (layers == nullptr || layers->size() < 2) return std::nullopt;
    if (!joined.contains(layers)) joined[layers] = join(graph, rewriter, *layers);
    Extent start = 0;
    for (auto layer = layers->begin(); *layer != value; ++layer) start += graph.shape(*layer)[1];
    return build::slice(rewriter.graph(), joined[layers], 1, start, graph.shape(value)[1]);
  });
}

}  // namespace vitrify::passes
