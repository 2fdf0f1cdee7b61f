#include "passes/round_to_bfloat16.h"

#include "graph/analysis.h"
#include "graph/build.h"
#include "graph/rewrite.h"
#include "graph/views.h"

namespace vitrify::passes {
namespace {

constexpr int64_t least_rounded_queries = 64;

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
  const auto with_rounded = [&](Rewriter& rewriter, Value value, size_t matrices) {
    Values operands = rewriter.operands(value);
    for (Value& side : std::span(operands).first(matrices)) side = rounded(rewriter.graph(), side);
    return rewriter.graph().add(graph[value].operation, operands);
  };
  return Rewriter::run(graph, [&](Rewriter& rewriter, Value value) -> std::optional<Value> {
    const Node& node = graph[value];
    // For few queries, rounding the keys and values would take longer than reading them.
    if (node.is<op::Attention>() && node.type.dtype == DType::F32 &&
        node.type.shape.end()[-2].range().high >= least_rounded_queries) {
      return with_rounded(rewriter, value, 3);
    }
    if (!node.is<op::Matmul, op::Convolution>() || node.type.dtype != DType::F32 || frozen[value] ||
        is_encoded(graph, node.operands[1])) {
      return std::nullopt;
    }
    // The dot product takes pairs along a known depth.
    const Extent depth = node.is<op::Matmul>() ? graph.shape(node.operands[0]).back()
                                               : graph.shape(node.operands[1])[1];
    if (depth.constant().value_or(0) < 2) return std::nullopt;
    return with_rounded(rewriter, value, 2);
  });
}

}  // namespace vitrify::passes
