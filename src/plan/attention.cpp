#include "plan/attention.h"

#include <limits>

#include "graph/build.h"

namespace vitrify::plan {
namespace {

/// With fewer panels of queries, copying keys and values costs more than it saves.
constexpr int64_t many_query_panels = 16;
/// A loop for each query is faster than a vector that they fill only this part of. If their number
/// is unknown there is no narrower panel, so a whole panel is what they must fill. Both hold with
/// AVX2 and with AVX-512.
constexpr int64_t least_part_of_vector = 2;
constexpr int64_t least_part_of_panel = 4;

/// Decoding: there are too few queries to fill the lanes, so vectors lie along the depth and the
/// columns instead. The scores are stored, but are far smaller than the keys.
Value attend_row_by_row(Graph& graph, const op::Attention& attention, const Values& operands) {
  const int last = graph.rank(operands[0]) - 1;
  const DType dtype = graph.dtype(operands[0]);
  const auto map = [&](ElementOp function, const Values& values) {
    return build::map(graph, function, values);
  };
  const auto with_axis = [&](Value value, int axis) {
    Shape shape = graph.shape(value);
    shape.insert(shape.begin() + axis, 1);
    return build::reshape(graph, value, shape);
  };
  // Both products are over [batch..., queries, keys, depth or columns].
  const auto contract = [&](Value left, Value by_key, int axis) {
    const Value terms = map(ElementOp::Mul, {left, with_axis(by_key, last - 1)});
    Shape shape = graph.shape(terms);
    shape.erase(shape.begin() + axis);
    return build::reshape(graph, build::reduce(graph, ElementOp::Add, terms, {axis}), shape);
  };
  const Value zero = build::constant(graph, dtype, 0);
  const Value hidden = build::constant(graph, dtype, -std::numeric_limits<double>::infinity());

  Value scores = contract(with_axis(operands[0], last), operands[1], last + 1);
  scores = map(ElementOp::Mul, {scores, graph.add(op::Constant{attention.scale})});
  if (operands.size() == 4) scores = map(ElementOp::Add, {scores, operands[3]});
  if (operands.size() == 4 && attention.bias_hides) {
    const Value limit = build::constant(graph, dtype, op::Attention::hiding_bias);
    scores = map(ElementOp::Select,
                 {map(ElementOp::LessEqual, {operands[3], limit}), operands[3], scores});
  }
  scores = graph.add(op::Dense{}, {scores});
  const Value most = build::reduce(graph, ElementOp::Max, scores, {last});
  const Value shift = map(ElementOp::Select, {map(ElementOp::Equal, {most, hidden}), zero, most});
  const Value weights = map(ElementOp::Exp, {map(ElementOp::Sub, {scores, shift})});
  const Value total = build::reduce(graph, ElementOp::Add, weights, {last});
  // The largest weight is 1, so this changes only the total of a query that sees no key.
  const Value divisor = attention.zeros_if_blind
                            ? map(ElementOp::Max, {total, build::constant(graph, dtype, 1)})
                            : total;
  return contract(with_axis(map(ElementOp::Div, {weights, divisor}), last + 1), operands[2], last);
}

}  // namespace

Value attend(Graph& graph, const Target& target, const op::Attention& attention, Values operands) {
  const Extent queries = graph.shape(operands[0]).end()[-2];
  const int64_t width = target.panel_width(graph.dtype(operands[0]));
  const int64_t few = queries.is_constant()
                          ? target.tile_lanes(graph.dtype(operands[0])) / least_part_of_vector
                          : width / least_part_of_panel;
  if (!attention.causal && queries.range().high <= few && graph.shape(operands[0]).back() != 0) {
    return attend_row_by_row(graph, attention, operands);
  }
  // Every panel of queries reads all the keys and values. Where there are many panels, it pays to
  // copy each head's into one run of memory, which suits the caches and the prefetcher.
  if (graph.estimate(queries) >= many_query_panels * width) {
    for (const int i : {1, 2}) operands[i] = graph.add(op::Dense{}, {operands[i]});
  }
  return graph.add(attention, operands);
}

}  // namespace vitrify::plan
