#include "passes/simplify.h"

#include <algorithm>
#include <cmath>

#include "graph/build.h"
#include "graph/rewrite.h"
#include "graph/views.h"
#include "passes/merge_updates.h"

namespace vitrify::passes {
namespace {

using Result = std::optional<Value>;

/// The operand of `value` if that is an `Op`, and otherwise `value`.
template <typename Op>
Value under(const Graph& graph, Value value) {
  return graph[value].is<Op>() ? graph[value].operands[0] : value;
}

bool has_exact_reciprocal(double divisor) {
  int exponent = 0;
  return std::abs(std::frexp(divisor, &exponent)) == 0.5 && std::abs(exponent) < 100;
}

Result drop_neutral_operand(Graph& graph, const op::Map& map, const Values& operands) {
  if (operands.size() != 2) return std::nullopt;
  const std::optional<Scalar> left = uniform_value(graph, operands[0]);
  const std::optional<Scalar> right = uniform_value(graph, operands[1]);
  const Scalar zero = Scalar::integer(map.dtype, 0);
  const Scalar one = Scalar::integer(map.dtype, 1);
  switch (map.function) {
    case ElementOp::Add:
      // Adding a float zero is not neutral: it turns -0 into +0.
      if (right == zero && !is_float(map.dtype)) return operands[0];
      break;
    case ElementOp::Sub:
      if (right == zero) return operands[0];
      break;
    case ElementOp::Mul:
      if (right == one) return operands[0];
      if (left == one) return operands[1];
      break;
    case ElementOp::Div:
      if (right == one) return operands[0];
      if (right && is_float(map.dtype) && has_exact_reciprocal(right->as_real())) {
        const Value reciprocal = build::constant(graph, map.dtype, 1 / right->as_real());
        return build::map(graph, ElementOp::Mul, {operands[0], reciprocal});
      }
      break;
    default: break;
  }
  return std::nullopt;
}

/// Of the elements of an int64 tensor.
Range range_of(const Graph& graph, Value value) {
  const Node& node = graph[without_views(graph, value)];
  if (const auto* iota = node.as<op::Iota>()) return {0, (iota->length - 1).range().high};
  if (const auto* size = node.as<op::Size>()) return size->value.range();
  const auto* constant = node.as<op::Constant>();
  return constant ? Range{constant->value.as_integer(), constant->value.as_integer()} : Range{};
}

/// A mask that hides nothing is often written as `arange(n) >= 0`.
Result decide_early(Graph& graph, const op::Map& map, const Values& operands) {
  if (map.function == ElementOp::Select) {
    const std::optional<Scalar> condition = uniform_value(graph, operands[0]);
    const size_t taken = condition && condition->as_integer() != 0 ? 1 : 2;
    // Any other side might raise an error on the way.
    return condition && uniform_value(graph, operands[3 - taken]) ? operands[taken] : Result();
  }
  // `trip_count` reads the comparison of two numbers that starts a loop.
  const auto counts = [&](Value side) { return graph[without_views(graph, side)].is<op::Iota>(); };
  const bool is_strict = map.function == ElementOp::Less;
  if ((!is_strict && map.function != ElementOp::LessEqual) ||
      std::ranges::none_of(operands, counts)) {
    return std::nullopt;
  }
  const auto holds = [&](int64_t a, int64_t b) { return is_strict ? a < b : a <= b; };
  const Range left = range_of(graph, operands[0]);
  const Range right = range_of(graph, operands[1]);
  const bool always = holds(left.high, right.low);
  if (left == Range{} || right == Range{} || (!always && holds(left.low, right.high)))
    return std::nullopt;
  return build::full(graph, graph.shape(operands[0]), Scalar::integer(DType::Bool, always ? 1 : 0));
}

/// Computes before broadcasting, where every operand is broadcast along some axis.
Result compute_before_broadcast(Graph& graph, const op::Map& map, Values operands) {
  const Shape shape = graph.shape(operands[0]);
  for (Value& operand : operands) operand = without_broadcast(graph, operand);
  const Shape small = build::common_shape(graph, operands);
  if (std::ranges::count(small, 1) == std::ranges::count(shape, 1)) return std::nullopt;
  for (Value& operand : operands) operand = build::broadcast(graph, operand, small);
  return build::broadcast(graph, graph.add(map, operands), shape);
}

Result simplified(Graph& graph, const op::Map& map, const Values& operands) {
  if (map.function == ElementOp::Cast && is_widening_cast(graph, graph[operands[0]])) {
    const Value narrow = graph[operands[0]].operands[0];
    if (graph.dtype(narrow) == map.dtype) return narrow;
  }
  if (const Result result = drop_neutral_operand(graph, map, operands)) return result;
  if (const Result result = decide_early(graph, map, operands)) return result;
  return compute_before_broadcast(graph, map, operands);
}

Result simplified(Graph& graph, const op::Attention& attention, const Values& operands) {
  if (operands.size() < 4 || !is_all_zeros(graph, operands[3])) return std::nullopt;
  return graph.add(op::Attention{attention.scale, attention.causal, attention.zeros_if_blind},
                   {operands[0], operands[1], operands[2]});
}

Result simplified(Graph& graph, const op::Reshape& reshape, const Values& operands) {
  return build::reshape(graph, under<op::Reshape>(graph, operands[0]), reshape.shape);
}

Result simplified(Graph& graph, const op::Broadcast& broadcast, const Values& operands) {
  return build::broadcast(graph, under<op::Broadcast>(graph, operands[0]), broadcast.shape);
}

Result simplified(Graph& graph, op::Permute permute, const Values& operands) {
  if (const auto* inner = graph[operands[0]].as<op::Permute>()) {
    for (int& axis : permute.order) axis = inner->order[axis];
  }
  return build::permute(graph, under<op::Permute>(graph, operands[0]), permute.order);
}

Result simplified(Graph& graph, op::Pad pad, const Values& operands) {
  const auto* inner = graph[operands[0]].as<op::Pad>();
  if (inner == nullptr || inner->fill != pad.fill) return std::nullopt;
  for (size_t axis = 0; axis < pad.before.size(); ++axis) {
    pad.before[axis] += inner->before[axis];
    pad.after[axis] += inner->after[axis];
  }
  return graph.add(pad, graph[operands[0]].operands);
}

Result simplified(Graph& graph, const op::Concat& concat, Values operands) {
  std::erase_if(operands, [&](Value part) { return graph.shape(part)[concat.axis] == 0; });
  return operands.empty() ? Result() : build::concat(graph, operands, concat.axis);
}

Result simplified(Graph& graph, op::Reduce reduce, const Values& operands) {
  // A sum starts from +0, so even that of one element turns -0 into +0.
  if (reduce.function == ElementOp::Add && is_float(graph.dtype(operands[0]))) return std::nullopt;
  std::erase_if(reduce.axes, [&](int axis) { return graph.shape(operands[0])[axis] == 1; });
  return build::reduce(graph, reduce.function, operands[0], reduce.axes);
}

Result simplified(Graph& graph, const op::Scatter& scatter, const Values& operands) {
  return merge_updates(graph, scatter, operands);
}

Result simplified(Graph& /*graph*/, const auto& /*operation*/, const Values& /*operands*/) {
  return std::nullopt;
}

}  // namespace

Graph simplify(const Graph& graph) {
  return Rewriter::run(graph, [&](Rewriter& rewriter, Value value) {
    const Values operands = rewriter.operands(value);
    return std::visit(
        [&](const auto& held) { return simplified(rewriter.graph(), held, operands); },
        graph[value].operation);
  });
}

}  // namespace vitrify::passes
