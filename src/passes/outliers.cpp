#include "passes/outliers.h"

#include "graph/analysis.h"
#include "graph/build.h"
#include "graph/views.h"
#include "passes/encoders.h"

namespace vitrify::passes {
namespace {

using enum ElementOp;
using build::map;
using build::with_number;

/// How far activations may exceed those of the calibration before they saturate.
constexpr double headroom = 1.5;
/// A channel that was quiet in the calibration may not stay so. It counts as this share of the
/// largest, which leaves it a quarter of that one's range.
constexpr double least_share = 1.0 / 16;

/// `value` as a vector, if it is a frozen one that is repeated along all but the last axis.
std::optional<Value> as_vector(Graph& graph, const PerValue<bool>& frozen, Value value) {
  const Value compact = without_broadcast(graph, value);
  const Extent length = graph.shape(value).back();
  if (!frozen[compact] || graph.shape(compact).back() != length ||
      product(graph.shape(compact)) != length) {
    return std::nullopt;
  }
  return build::cast(graph, build::reshape(graph, compact, {length}), DType::F32);
}

/// The magnitudes in a vector as shares of the largest, none of which is zero.
Value shares(Graph& graph, Value vector) {
  const Value most = with_number(graph, Max, peak(graph, vector, {0}), least_scale);
  return with_number(graph, Max, map(graph, Div, {vector, most}), least_share);
}

}  // namespace

std::optional<Value> gain_of(Graph& graph, Value value) {
  const PerValue<bool> frozen = find_frozen(graph);
  const Extent channels = graph.shape(value).back();
  while (graph.rank(value) > 0 && graph.shape(value).back() == channels) {
    const Node node = graph[value];
    if (node.is<op::Reshape, op::Slice, op::Gather>() || node.is(Cast)) {
      value = node.operands[0];
      continue;
    }
    if (!node.is(Add) && !node.is(Mul) && !node.is(MulAdd)) break;
    if (!node.is(Add)) {
      for (const Value factor : std::span(node.operands).first(2)) {
        if (const auto gain = as_vector(graph, frozen, factor)) return map(graph, Abs, {*gain});
      }
    }
    // A bias, or a factor for all channels.
    if (!frozen[without_broadcast(graph, node.operands[1])]) break;
    value = node.operands[0];
  }
  return std::nullopt;
}

Outliers set_apart(Graph& graph, Value left, Value right, Value importance) {
  constexpr int indexed = op::Gather::indexed;
  const Value channels = graph.add(op::Sort{0, outlier_count, /*descending=*/true}, {importance});
  const Value down = build::along_axis(graph, channels, 0, 2);
  const Value rows = build::broadcast(graph, down, {outlier_count, graph.shape(right)[1]});
  const Value columns = build::broadcast(graph, channels, {graph.shape(left)[0], outlier_count});
  const Value product =
      graph.add(op::Matmul{}, {graph.add(op::Gather{{0, indexed}}, {left, columns}),
                               graph.add(op::Gather{{indexed, 1}}, {right, rows})});

  const Extent depth = graph.shape(right)[0];
  const Value differs = map(graph, NotEqual, {down, graph.add(op::Iota{depth})});
  const Value mask = build::reduce(graph, Min, build::cast(graph, differs, DType::F32), {0});
  return {product, build::reshape(graph, mask, {depth})};
}

Value smoothed_scales(Graph& graph, Value activations, Value weights) {
  const Value ratios = map(graph, Div, {shares(graph, activations), shares(graph, weights)});
  const Value factors = map(graph, Sqrt, {ratios});
  const Value reach = peak(graph, map(graph, Div, {activations, factors}), {0});
  const Value scale = scale_for(graph, Format::Int8, with_number(graph, Mul, reach, headroom));
  return map(graph, Mul, {factors, scale});
}

}  // namespace vitrify::passes
