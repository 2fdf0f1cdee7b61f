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

Value add_bias(Graph& graph, Value result, const Values& operands, int axis) {
  if (operands.size() < 3) return result;
  const Value bias = build::along_axis(graph, operands[2], axis, graph.rank(result));
  return build::map(graph, ElementOp::Add, {result, bias});
}

/// The rule for each node.
struct Chooser {
  std::optional<Value> operator()(Rewriter& rewriter, Value value) const {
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
    if (const auto* attention = node.as<op::Attention>()) {
      const bool has_no_key = out.shape(operands[1]).end()[-2] == 0;
      return has_no_key ? zeros() : attend(out, target, *attention, operands);
    }
    if (!node.is<op::Matmul, op::Convolution>()) return std::nullopt;
    const bool sums_nothing = product(out.shape(operands[1])) == 0;
    const Value result =
        sums_nothing ? zeros() : without_bias(out, value, operands[0], operands[1]);
    return add_bias(out, result, operands, node.is<op::Matmul>() ? node.type.rank() - 1 : 1);
  }

  Value without_bias(Graph& out, Value value, Value left, Value right) const {
    if (const auto* convolution = graph[value].as<op::Convolution>()) {
      return convolve(out, target, *convolution, left, right, forms[value]);
    }
    return is_thin_addend(graph, uses, value) ? multiply_term_by_term(out, left, right)
                                              : multiply(out, target, left, right);
  }

  const Graph& graph;
  const Target& target;
  PerValue<std::optional<int>> forms;  ///< Winograd's, for the convolutions that use it.
  PerValue<Uses> uses;
};

}  // namespace

Graph choose_algorithms(const Graph& graph, const Target& target,
                        std::optional<int64_t> extra_weight_bytes, const ConvolutionTimer& timer) {
  const Chooser chooser{graph, target, choose_winograd(graph, target, extra_weight_bytes, timer),
                        find_uses(graph)};
  return expand_encodings(Rewriter::run(graph, std::cref(chooser)));
}

}  // namespace vitrify::plan
