#include "passes/select.h"

#include <limits>
#include <utility>

#include "graph/build.h"
#include "graph/rewrite.h"
#include "graph/views.h"

namespace vitrify::passes {
namespace {

Value add_bias(Graph& graph, Value result, const Values& operands, int axis) {
  if (operands.size() < 3) return result;
  const Value bias = build::along_axis(graph, operands[2], axis, graph.rank(result));
  return build::map(graph, ElementOp::Add, {result, bias});
}

}  // namespace

Graph select_algorithms(const Graph& graph, const Selector& select) {
  return Rewriter::run(graph, [&](Rewriter& rewriter, Value value) -> std::optional<Value> {
    const Node& node = graph[value];
    const Values operands = rewriter.operands(value);
    Graph& out = rewriter.graph();
    const auto zeros = [&] {
      return build::full(out, node.type.shape, Scalar::integer(node.type.dtype, 0));
    };
    // With empty values gone, no index is ever divided by a size of zero.
    if (product(node.type.shape) == 0) return zeros();
    if (node.is<op::Scatter>() && product(out.shape(operands[1])) == 0) return operands[0];
    if (node.is<op::Attention>() && out.shape(operands[1]).end()[-2] == 0) return zeros();
    if (const auto* ranges = node.as<op::ReduceRanges>();
        ranges && product(out.shape(operands[0])) == 0) {
      return build::full(out, node.type.shape, identity(ranges->function, node.type.dtype));
    }
    if (node.is<op::Reduce, op::Attention>()) return select(out, value, operands);
    if (!node.is<op::Matmul, op::Convolution>()) return std::nullopt;
    const bool sums_nothing = product(out.shape(operands[1])) == 0;
    const Value result = sums_nothing ? zeros() : select(out, value, operands).value();
    return add_bias(out, result, operands, node.is<op::Matmul>() ? node.type.rank() - 1 : 1);
  });
}

std::optional<Value> reduce_in_parts(Graph& graph, const op::Reduce& reduce, Value operand,
                                     int64_t enough_results, int64_t wanted, int64_t least_part) {
  const Shape shape = graph.shape(operand);
  Shape result = shape;
  int64_t length = 1;
  for (const int axis : reduce.axes) length *= graph.estimate(std::exchange(result[axis], 1));
  if (graph.estimate(product(result)) >= enough_results || length < wanted * least_part) {
    return std::nullopt;
  }

  // Leading axes are left to the second step, the last of them cut in two if it is too long.
  Shape cut = shape;
  Axes first = reduce.axes;
  Axes second;
  for (int64_t parts = 1; parts < wanted && !first.empty();) {
    const int axis = first.front();
    const int64_t size = graph.estimate(shape[axis]);
    if (length / (parts * size) >= least_part) {
      parts *= size;
      second.push_back(axis);
      first.erase(first.begin());
      continue;
    }
    int64_t factor = wanted / parts;
    while (!divide_exactly(shape[axis], factor)) --factor;
    if (factor > 1) {
      cut[axis] = floor_div(shape[axis], factor);
      cut.insert(cut.begin() + axis, factor);
      second.push_back(axis);
      for (int& later : first) ++later;
    }
    break;
  }
  const Value partial =
      build::reduce(graph, reduce.function, build::reshape(graph, operand, cut), first);
  return build::reshape(graph, build::reduce(graph, reduce.function, partial, second), result);
}

Value without_repeats(Graph& graph, Value value) {
  const Extent element = element_shown(graph, value);
  for (int axis = 0; axis < graph.rank(value) - 2; ++axis) {
    const bool has_first = graph.shape(value)[axis].range().low > 0;
    if (has_first && !element.depends_on(axis)) value = build::slice(graph, value, axis, 0, 1);
  }
  return value;
}

Value windows_of(Graph& graph, const op::Convolution& convolution, Value input,
                 const Shape& weights) {
  const int spatial = graph.rank(input) - 2;
  for (int i = 0; i < spatial; ++i) {
    input = graph.add(
        op::Unfold{i + 1, weights[i + 2], convolution.strides[i], convolution.dilations[i]},
        {input});
  }
  return build::move_axis(graph, input, spatial + 1, 2 * spatial + 1);
}

Value attention_weights(Graph& graph, const op::Attention& attention, const Values& operands,
                        Value scores) {
  const int last = graph.rank(scores) - 1;
  const DType dtype = graph.dtype(scores);
  const auto map = [&](ElementOp function, const Values& values) {
    return build::map(graph, function, values);
  };
  const Value zero = build::constant(graph, dtype, 0);
  const Value hidden = build::constant(graph, dtype, -std::numeric_limits<double>::infinity());

  scores = map(ElementOp::Mul, {scores, graph.add(op::Constant{attention.scale})});
  if (operands.size() == 4) scores = map(ElementOp::Add, {scores, operands[3]});
  if (operands.size() == 4 && attention.bias_hides) {
    const Value limit = build::constant(graph, dtype, op::Attention::hiding_bias);
    scores = map(ElementOp::Select,
                 {map(ElementOp::LessEqual, {operands[3], limit}), operands[3], scores});
  }
  if (attention.causal) {
    const auto position = [&](int axis) {
      return build::along_axis(graph, graph.add(op::Iota{graph.shape(scores)[axis]}), axis,
                               last + 1);
    };
    const Value is_seen = map(ElementOp::LessEqual, {position(last), position(last - 1)});
    scores = map(ElementOp::Select, {is_seen, scores, hidden});
  }
  scores = graph.add(op::Materialize{}, {scores});
  const Value most = build::reduce(graph, ElementOp::Max, scores, {last});
  const Value shift = map(ElementOp::Select, {map(ElementOp::Equal, {most, hidden}), zero, most});
  const Value weights = map(ElementOp::Exp, {map(ElementOp::Sub, {scores, shift})});
  const Value total = build::reduce(graph, ElementOp::Add, weights, {last});
  // The largest weight is 1, so this changes only the total of a query that sees no key.
  const Value divisor = attention.zeros_if_blind
                            ? map(ElementOp::Max, {total, build::constant(graph, dtype, 1)})
                            : total;
  return map(ElementOp::Div, {weights, divisor});
}

Value attend_row_by_row(Graph& graph, const op::Attention& attention, const Values& operands) {
  const int last = graph.rank(operands[0]) - 1;
  const auto with_axis = [&](Value value, int axis) {
    Shape shape = graph.shape(value);
    shape.insert(shape.begin() + axis, 1);
    return build::reshape(graph, value, shape);
  };
  // Both products are over [batch..., queries, keys, depth or columns].
  const auto contract = [&](Value left, Value by_key, int axis) {
    const Value terms = build::map(graph, ElementOp::Mul, {left, with_axis(by_key, last - 1)});
    Shape shape = graph.shape(terms);
    shape.erase(shape.begin() + axis);
    return build::reshape(graph, build::reduce(graph, ElementOp::Add, terms, {axis}), shape);
  };
  const Value scores = contract(with_axis(operands[0], last), operands[1], last + 1);
  const Value weights = attention_weights(graph, attention, operands, scores);
  return contract(with_axis(weights, last + 1), operands[2], last);
}

}  // namespace vitrify::passes
