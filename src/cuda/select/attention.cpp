#include <limits>
#include <numeric>

#include "base/checked.h"
#include "cuda/schedule/attention_tiles.h"
#include "cuda/select/products.h"
#include "graph/build.h"
#include "passes/select.h"

namespace vitrify::cuda {
namespace {

using enum ElementOp;
using build::map;

/// A block takes this many queries at little more than the cost of one.
constexpr int64_t queries_in_block = 64;
/// A part of the keys has two turns of the kernel's loop at least.
constexpr int64_t least_keys = 128;
/// Fewer parts do not repay the launch that joins them.
constexpr int64_t least_parts = 4;
constexpr int64_t most_parts = 32;

/// No block could hold such a head.
Value with_stored_scores(Selection& selection, Graph& graph, const op::Attention& attention,
                         const Values& operands) {
  const Value keys = transposed(graph, operands[1]);
  Shape shape = graph.shape(operands[0]);
  shape.back() = graph.shape(keys).back();
  const Value scores = graph.shape(operands[0]).back() == 0
                           ? build::full(graph, shape, Scalar::integer(graph.dtype(keys), 0))
                           : multiply(selection, graph, operands[0], keys);
  return multiply(selection, graph, passes::attention_weights(graph, attention, operands, scores),
                  operands[2]);
}

/// In decoding, the heads that share their keys and values become the queries of one, so that a
/// block reads those once for them all.
void join_grouped_queries(Graph& graph, Values& operands) {
  const int axis = graph.rank(operands[0]) - 3;
  if (axis < 0) return;
  const Shape shape = graph.shape(operands[0]);
  const auto sharing = [&](Value side) {
    const int64_t repeats = group_along(graph, side, axis);
    return repeats > 0 ? repeats : shape[axis].constant().value_or(1);
  };
  const int64_t group = std::gcd(sharing(operands[1]), sharing(operands[2]));
  const std::optional<Extent> heads = divide_exactly(shape[axis], group);
  if (group == 1 || !heads || !provably_less_equal(shape[axis + 1] * group, queries_in_block))
    return;
  for (size_t i = 0; i < operands.size(); ++i) {
    operands[i] = i == 1 || i == 2
                      ? build::slice(graph, operands[i], axis, 0, *heads, group)
                      : build::merge(graph, build::cut(graph, operands[i], axis, group), axis + 1);
  }
}

/// Flash decoding: each part of the keys gets blocks of its own, and a second kernel weighs them.
Value in_parts(Graph& graph, const op::Attention& attention, Values sides, int64_t parts) {
  const int last = graph.rank(sides[0]);
  const Extent columns = graph.shape(sides[2]).back();
  for (Value& side : sides) {
    Shape shape = graph.shape(side);
    shape.insert(shape.begin(), parts);
    side = build::broadcast(graph, side, shape);
  }
  const Value all = graph.add(operation(Attention{attention, true}), sides);
  const Value sums = build::slice(graph, all, last, 0, columns);
  const auto statistic = [&](int which) {
    return build::broadcast(graph, build::slice(graph, all, last, columns + which, 1),
                            graph.shape(sums));
  };
  const Value most = build::reduce(graph, Max, statistic(0), {0});
  const Value is_blind =
      build::with_number(graph, Equal, most, -std::numeric_limits<double>::infinity());
  const Value shift = map(graph, Select, {is_blind, build::constant(graph, DType::F32, 0), most});
  const Value weights = map(graph, Exp, {map(graph, Sub, {statistic(0), shift})});
  const auto weighed = [&](Value each) {
    return build::reduce(graph, Add, map(graph, Mul, {weights, each}), {0});
  };
  Value total = weighed(statistic(1));
  // The largest weight is 1, so this changes only the total of a query that sees no key.
  if (attention.zeros_if_blind) total = build::with_number(graph, Max, total, 1);
  return build::merge(graph, map(graph, Div, {weighed(sums), total}), 0);
}

}  // namespace

Value attend(Selection& selection, Graph& graph, const op::Attention& attention, Values operands) {
  const Target& target = selection.target();
  const int last = graph.rank(operands[0]) - 1;
  Shape result = graph.shape(operands[0]);
  result.back() = graph.shape(operands[2]).back();
  const Values sides = as_multiplied(graph, {operands.begin(), operands.begin() + 3});
  const DType dtype = graph.dtype(sides[0]);
  if (!attention_tile(target, {dtype, graph.shape(sides[0]).back(), result.back()})) {
    return with_stored_scores(selection, graph, attention, operands);
  }
  std::ranges::copy(sides, operands.begin());
  if (!attention.causal) join_grouped_queries(graph, operands);
  for (Value& side : std::span(operands).first(3)) side = selection.as_matrix(graph, side);

  const Shape queries = graph.shape(operands[0]);
  const int64_t blocks = typical(product(std::span(queries).first(last - 1)), graph.hints(), 1);
  const int64_t parts =
      std::min({typical_keys(graph.shape(operands[1])[last - 1], graph.hints()) / least_keys,
                checked::ceil_div(target.multiprocessors, blocks), most_parts});
  const bool splits =
      parts >= least_parts && is_half(dtype) && !attention.causal &&
      provably_less_equal(queries[last - 1], queries_in_block) &&
      attention_tile(
          target, {dtype, queries.back(), graph.shape(operands[2]).back() + Attention::statistics});
  const Value sums = splits ? in_parts(graph, attention, operands, parts)
                            : graph.add(operation(Attention{attention}), operands);
  return build::reshape(graph, build::slice(graph, sums, last, 0, result.back()), result);
}

}  // namespace vitrify::cuda
