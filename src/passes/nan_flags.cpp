#include "passes/nan_flags.h"

#include <algorithm>
#include <array>
#include <set>

#include "graph/analysis.h"
#include "graph/build.h"
#include "passes/encoders.h"

namespace vitrify::passes {
namespace {

using enum ElementOp;

/// Whether it keeps images apart, passes a NaN on, and makes none of finite numbers.
bool only_passes_nan(const Graph& graph, const Node& node, const PerValue<bool>& frozen) {
  const auto keeps_batch = [&](Value operand) {
    return frozen[operand] || (graph.rank(operand) > 0 && node.type.rank() > 0 &&
                               graph.shape(operand)[0] == node.type.shape[0]);
  };
  if (!std::ranges::all_of(node.operands, keeps_batch)) return false;
  if (const auto* map = node.as<op::Map>()) {
    constexpr std::array tame{Add, Sub, Mul, MulAdd, Max, Min, Neg, Abs, Tanh, Erf};
    return std::ranges::count(tame, map->function) > 0;
  }
  if (const auto* slice = node.as<op::Slice>()) return slice->axis > 0;
  if (const auto* permute = node.as<op::Permute>()) return permute->order[0] == 0;
  return node.is<op::Reshape, op::Broadcast, op::Unfold, op::Pad, op::Concat, op::Reduce,
                 op::Convolution>();
}

}  // namespace

Value nan_flag(Graph& graph, Value value, const Axes& axes) {
  const Value at_least_one = build::with_number(graph, Max, peak(graph, value, axes), 1);
  return build::with_number(graph, Min, at_least_one, 1);
}

Value ImageFlags::of(Graph& graph, Value images) {
  std::optional<Value> flag = inherited(graph, images);
  if (!flag) {
    // A large reduction is shared out along its first axis, and images lie channels-last.
    const Value pixels = build::move_axis(graph, images, 1, graph.rank(images) - 1);
    Axes axes = build::all_axes(graph.rank(images));
    axes.erase(axes.begin());
    flag = nan_flag(graph, pixels, axes);
  }
  note(images, *flag);
  return *flag;
}

std::optional<Value> ImageFlags::inherited(Graph& graph, Value images) const {
  const PerValue<bool> frozen = find_frozen(graph);
  const auto is_known = [&](Value value) {
    return frozen[value] || flags_.contains(value) ||
           (graph[value].is<op::Broadcast>() && frozen[graph[value].operands[0]]);
  };
  const auto is_leaf = [&](Value value) {
    return is_known(value) || !only_passes_nan(graph, graph[value], frozen);
  };
  std::set<Value> earlier;
  for (const Value value : ancestors(graph, {images}, is_leaf)) {
    if (flags_.contains(value)) earlier.insert(flags_.at(value));
    if (is_leaf(value) && !is_known(value)) return std::nullopt;
  }
  Shape shape(graph.rank(images), 1);
  shape[0] = graph.shape(images)[0];
  std::optional<Value> all;
  for (const Value each : earlier) {
    const Value flag = build::reshape(graph, each, shape);
    all = all ? build::map(graph, Mul, {*all, flag}) : flag;
  }
  return all;
}

}  // namespace vitrify::passes
