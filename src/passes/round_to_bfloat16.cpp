#include "passes/round_to_bfloat16.h"

#include "graph/analysis.h"
#include "graph/build.h"
#include "graph/rewrite.h"
#include "graph/views.h"

namespace vitrify::passes {
namespace {

bool is_encoded(const Graph& graph, Value value) {
  const Node& node = graph[without_views(graph, value)];
  return node.is(ElementOp::Cast) ? is_encoded(graph, node.operands[0])
                                  : node.is<op::Decode, op::Spread>();
}

/// Rounds beneath a broadcast, which then stays a view.
Value rounded(Graph& graph, Value value) {
  if (graph.dtype(as_stored(graph, value)) == DType::BF16) return value;
  const Value half = build::cast(graph, without_broadcast(graph, value), DType::BF16);
  return build::broadcast(graph, build::cast(graph, half, DType::F32), graph.shape(value));
}

}  // namespace

Graph round_to_bfloat16(const Graph& graph) {
  const PerValue<bool> frozen = find_frozen(graph);
  return Rewriter::run(graph, [&](Rewriter& rewriter, Value value) -> std::optional<Value> {
    const Node& node = graph[value];
    if (!node.is<op::Matmul, op::Convolution>() || node.type.dtype != DType::F32 || frozen[value] ||
        is_encoded(graph, node.operands[1])) {
      return std::nullopt;
    }
    // The dot product takes pairs along a known depth.
    const Extent depth = node.is<op::Matmul>() ? graph.shape(node.operands[0]).back()
                                               : graph.shape(node.operands[1])[1];
    if (depth.constant().value_or(0) < 2) return std::nullopt;
    Values operands = rewriter.operands(value);
    for (Value& side : std::span(operands).first(2)) side = rounded(rewriter.graph(), side);
    return rewriter.graph().add(node.operation, operands);
  });
}

}  // namespace vitrify::passes
