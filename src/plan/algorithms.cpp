#include "plan/algorithms.h"

#include <utility>

#include "graph/analysis.h"
#include "graph/build.h"
#include "graph/rewrite.h"
#include "plan/attention.h"
#include "plan/convolution.h"
#include "plan/expand.h"
#include "plan/matmul.h"

namespace vitrify::plan {
namespace {

/// A reduction with fewer results than this cannot keep a large processor busy.
constexpr int64_t enough_results = 64;
/// The least that a partial result should stand for, so that the second step costs nothing.
constexpr int64_t least_part = 1024;
/// Up to this depth, writing a product and reading it back takes longer than computing it.
constexpr int64_t thin_depth = 16;
/// With fewer rows or columns the result stays in the cache, or the weights are better streamed.
constexpr int64_t least_thin_side = 64;

/// Reduces in two steps where there are few results and each takes long. The cut depends on the
/// shape alone, so the number of threads cannot change the answer.
std::optional<Value> reduce_in_parts(Graph& graph, const op::Reduce& reduce, Value operand) {
  const Shape shape = graph.shape(operand);
  Shape result = shape;
  int64_t length = 1;
  for (const int axis : reduce.axes) length *= graph.estimate(std::exchange(result[axis], 1));
  if (graph.estimate(product(result)) >= enough_results || length < enough_results * least_part) {
    return std::nullopt;
  }

  // Leading axes are left to the second step, the last of them cut in two if it is too long.
  Shape cut = shape;
  Axes first = reduce.axes;
  Axes second;
  for (int64_t parts = 1; parts < enough_results && !first.empty();) {
    const int axis = first.front();
    const int64_t size = graph.estimate(shape[axis]);
    if (length / (parts * size) >= least_part) {
      parts *= size;
      second.push_back(axis);
      first.erase(first.begin());
      continue;
    }
    int64_t factor = enough_results / parts;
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

/// Whether a matmul is a thin correction that is added to something, as a LoRA's is. Term by term,
/// it rides in the kernel of that, and its large result is never stored.
bool is_thin_addend(const Graph& graph, const PerValue<Uses>& uses, Value value) {
  const Node& node = graph[value];
  const int64_t depth = graph.shape(node.operands[0]).back().constant().value_or(0);
  if (!is_float(node.type.dtype) || depth == 0 || depth > thin_depth ||
      graph.estimate(node.type.shape.end()[-2]) < least_thin_side ||
      graph.estimate(node.type.shape.back()) < least_thin_side) {
    return false;
  }
  while (uses[value].count() == 1 && uses[value].outputs == 0) {
    value = uses[value].nodes[0];
    if (!graph[value].is<op::Reshape>()) return graph[value].is(ElementOp::Add);
  }
  return false;
}

Value multiply_term_by_term(Graph& graph, Value left, Value right) {
  const int last = graph.rank(left) - 1;
  left = graph.add(op::Dense{}, {left});
  right = graph.add(op::Dense{}, {right});
  const auto factors = [&](int64_t k) {
    return Values{build::slice(graph, left, last, k, 1),
                  build::slice(graph, right, last - 1, k, 1)};
  };
  Value sum = build::map(graph, ElementOp::Mul, factors(0));
  for (int64_t k = 1; k < graph.shape(left)[last].constant_term(); ++k) {
    Values operands = factors(k);
    operands.push_back(sum);
    sum = build::map(graph, ElementOp::MulAdd, operands);
  }
  return sum;
}

Value add_bias(Graph& graph, Value result, const Values& operands, int axis) {
  if (operands.size() < 3) return result;
  const Value bias = build::along_axis(graph, operands[2], axis, graph.rank(result));
  return build::map(graph, ElementOp::Add, {result, bias});
}

}  // namespace

Graph choose_algorithms(const Graph& graph, const Target& target,
                        std::optional<int64_t> extra_weight_bytes, const ConvolutionTimer& timer) {
  const PerValue<std::optional<int>> forms =
      choose_winograd(graph, target, extra_weight_bytes, timer);
  const PerValue<Uses> uses = find_uses(graph);
  const Graph chosen =
      Rewriter::run(graph, [&](Rewriter& rewriter, Value value) -> std::optional<Value> {
        const Node& node = graph[value];
        const Values operands = rewriter.operands(value);
        Graph& out = rewriter.graph();
        const auto zeros = [&] {
          return build::full(out, node.type.shape, Scalar::integer(node.type.dtype, 0));
        };
        // With empty values gone, no index is ever divided by a size of zero.
        if (product(node.type.shape) == 0) return zeros();
        if (node.is<op::Scatter>() && product(out.shape(operands[1])) == 0) return operands[0];
        if (const auto* reduce = node.as<op::Reduce>())
          return reduce_in_parts(out, *reduce, operands[0]);

        const auto sums_nothing = [&] { return product(out.shape(operands[1])) == 0; };
        if (node.is<op::Attention>() && out.shape(operands[1]).end()[-2] == 0) return zeros();
        if (const auto* attention = node.as<op::Attention>())
          return attend(out, target, *attention, operands);
        if (node.is<op::Matmul>()) {
          const Value result = sums_nothing() ? zeros()
                               : is_thin_addend(graph, uses, value)
                                   ? multiply_term_by_term(out, operands[0], operands[1])
                                   : multiply(out, target, operands[0], operands[1]);
          return add_bias(out, result, operands, node.type.rank() - 1);
        }
        if (const auto* convolution = node.as<op::Convolution>()) {
          const Value result = sums_nothing() ? zeros()
                                              : convolve(out, target, *convolution, operands[0],
                                                         operands[1], forms[value]);
          return add_bias(out, result, operands, 1);
        }
        return std::nullopt;
      });
  return expand_encodings(chosen);
}

}  // namespace vitrify::plan
