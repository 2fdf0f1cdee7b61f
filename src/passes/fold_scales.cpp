#include "passes/fold_scales.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "graph/analysis.h"
#include "graph/build.h"
#include "graph/rewrite.h"
#include "graph/views.h"

namespace vitrify::passes {
namespace {

/// Whether a node converts between float32 and a 16-bit float.
bool converts_half(const Graph& graph, const Node& node) {
  if (!node.is(ElementOp::Cast)) return false;
  const auto [narrow, wide] = std::minmax({node.type.dtype, graph.dtype(node.operands[0])});
  return is_half(narrow) && wide == DType::F32;
}

/// A layer in the new graph, and the rearrangements through which a value shows it.
struct Layer {
  Value value;
  Values views;  ///< Outermost first.
  int channel_axis;
  int weight_channel_axis;
};

Layer layer_under(const Graph& graph, Value value) {
  Values views;
  for (; !graph[value].is<op::Matmul, op::Convolution>(); value = graph[value].operands[0]) {
    if (is_rearrangement(graph[value])) views.push_back(value);
  }
  const int last = graph.rank(value) - 1;
  const bool is_matmul = graph[value].is<op::Matmul>();
  return {value, views, is_matmul ? last : 1, is_matmul ? last : 0};
}

/// `factor` as a vector with an entry for each of the layer's channels, if it is one.
std::optional<Value> per_channel(Graph& graph, const Layer& layer, Value factor) {
  Shape index = generic_index(graph.shape(factor));
  const Value compact = without_broadcast(graph, factor);
  const Shape shape = graph.shape(compact);
  const Extent channels = graph.shape(layer.value)[layer.channel_axis];
  if (product(shape) == 1) {
    return build::broadcast(graph, build::reshape(graph, compact, {}), {channels});
  }
  const Extent entry = dot(generic_index(shape), row_major_strides(shape));
  for (const Value view : layer.views) index = source_index(graph, graph[view], index);
  if (product(shape) != channels || entry != index[layer.channel_axis]) return std::nullopt;
  return build::reshape(graph, compact, {channels});
}

std::optional<Value> fold(Graph& graph, ElementOp function, Value result, Value factor) {
  // An infinite factor would turn a zero weight into NaN.
  const std::optional<Scalar> constant = uniform_value(graph, factor);
  if (constant && !std::isnormal(constant->as_real())) return std::nullopt;
  // An empty value has no element whose channel could be traced.
  if (product(graph.shape(result)) == 0) return std::nullopt;
  const Layer layer = layer_under(graph, result);
  const std::optional<Value> vector = per_channel(graph, layer, factor);
  if (!vector) return std::nullopt;

  Node node = graph[layer.value];
  Values& operands = node.operands;
  if (function == ElementOp::Mul || function == ElementOp::Div) {
    const Value spread =
        build::along_axis(graph, *vector, layer.weight_channel_axis, graph.rank(operands[1]));
    const DType stored = graph.dtype(as_stored(graph, operands[1]));
    const Value scaled = build::map(graph, function, {operands[1], spread});
    operands[1] = build::cast(graph, build::cast(graph, scaled, stored), node.type.dtype);
  } else if (operands.size() == 2) {
    operands.push_back(
        build::full(graph, graph.shape(*vector), Scalar::integer(node.type.dtype, 0)));
  }
  if (operands.size() == 3) operands[2] = build::map(graph, function, {operands[2], *vector});

  Value folded = graph.add(node.operation, operands);
  for (const Value view : std::views::reverse(layer.views)) {
    folded = graph.add(graph[view].operation, {folded});
  }
  return folded;
}

}  // namespace

Graph fold_scales(const Graph& graph, bool into_halves) {
  const PerValue<Uses> uses = find_uses(graph);
  const PerValue<bool> frozen = find_frozen(graph);
  // Values that show a layer with frozen float weights, and are its only way out.
  PerValue<bool> open(graph);
  // Those of them whose layer is in 16 bits. The rounding between it and the scale is dropped.
  PerValue<bool> rounds(graph);

  return Rewriter::run(graph, [&](Rewriter& rewriter, Value value) -> std::optional<Value> {
    const Node& node = graph[value];
    const bool single_use = uses[value].count() == 1;
    if (node.is<op::Matmul, op::Convolution>()) {
      // Scaling weights that are stored narrow would have to store them wide, or round them.
      const bool may_round = into_halves && node.is<op::Convolution>() &&
                             converts_half(graph, graph[without_views(graph, node.operands[1])]);
      open[value] = single_use && is_float(node.type.dtype) && frozen[node.operands[1]] &&
                    frozen[node.operands.back()] &&
                    (may_round || !is_stored_narrow(graph, node.operands[1]));
      rounds[value] = may_round;
    } else if (is_rearrangement(node) || (converts_half(graph, node) && rounds[node.operands[0]])) {
      open[value] = single_use && open[node.operands[0]];
      rounds[value] = rounds[node.operands[0]];
    }

    const bool commutes = node.is(ElementOp::Add) || node.is(ElementOp::Mul);
    if (!commutes && !node.is(ElementOp::Sub) && !node.is(ElementOp::Div)) return std::nullopt;
    for (int side = 0; side <= static_cast<int>(commutes); ++side) {
      const Value result = node.operands[side];
      const Value factor = node.operands[1 - side];
      if (!open[result] || result == factor || !frozen[without_broadcast(graph, factor)]) continue;
      const std::optional<Value> folded =
          fold(rewriter.graph(), node.as<op::Map>()->function, rewriter(result), rewriter(factor));
      open[value] = single_use && folded;
      rounds[value] = rounds[result];
      if (folded) return folded;
    }
    return std::nullopt;
  });
}

}  // namespace vitrify::passes
