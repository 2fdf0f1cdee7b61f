#include "passes/join_projections.h"

#include <algorithm>
#include <map>

#include "graph/analysis.h"
#include "graph/build.h"
#include "graph/rewrite.h"
#include "graph/views.h"

namespace vitrify::passes {
namespace {

/// Whether elementwise work follows, which rides in the layer's own kernel but not in a shared one.
bool has_epilogue(const Graph& graph, const PerValue<Uses>& uses, Value value) {
  return std::ranges::any_of(uses[value].nodes, [&](Value user) {
    // The cast that ends a 16-bit layer is cheap wherever it runs.
    if (graph[user].is<op::Reshape>() || graph[user].is(ElementOp::Cast)) {
      return has_epilogue(graph, uses, user);
    }
    return graph[user].is<op::Map>();
  });
}

/// A layer's weights in the type in which they are stored.
Value stored_weights(const Graph& graph, Value layer) {
  const Value weights = graph[layer].operands[1];
  return is_widening_cast(graph, graph[weights]) ? graph[weights].operands[0] : weights;
}

Value join(const Graph& old, Rewriter& rewriter, const Values& layers) {
  Graph& graph = rewriter.graph();
  const DType dtype = old.dtype(layers[0]);
  Values weights;
  Values biases;
  bool has_bias = false;
  for (const Value layer : layers) {
    const Values& operands = old[layer].operands;
    weights.push_back(rewriter(stored_weights(old, layer)));
    has_bias |= operands.size() == 3;
    biases.push_back(operands.size() == 3
                         ? rewriter(operands[2])
                         : build::full(graph, {old.shape(layer)[1]}, Scalar::integer(dtype, 0)));
  }
  Values operands{rewriter(old[layers[0]].operands[0]),
                  build::cast(graph, build::concat(graph, weights, 1), dtype)};
  if (has_bias) operands.push_back(build::concat(graph, biases, 0));
  return graph.add(op::Matmul{}, operands);
}

}  // namespace

Graph join_projections(const Graph& graph) {
  const PerValue<Uses> uses = find_uses(graph);
  const PerValue<bool> frozen = find_frozen(graph);
  std::map<std::pair<Value, DType>, Values> families;
  PerValue<const Values*> family(graph);
  for (const Value value : graph.values()) {
    const Node& node = graph[value];
    if (node.is<op::Matmul>() && node.type.rank() == 2 && !frozen[value] &&
        frozen[node.operands[1]] && frozen[node.operands.back()] &&
        !has_epilogue(graph, uses, value)) {
      Values& layers = families[{node.operands[0], graph.dtype(stored_weights(graph, value))}];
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
