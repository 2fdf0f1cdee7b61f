#include "passes/fuse_attention.h"

#include <cmath>
#include <ranges>

#include "graph/analysis.h"
#include "graph/build.h"
#include "graph/rewrite.h"
#include "graph/views.h"

namespace vitrify::passes {
namespace {

/// Nodes between the product and the softmax. This bounds the search, which tries both operands.
constexpr size_t longest_path = 12;
/// A smaller factor may be there to keep the product from overflowing.
constexpr double least_moved_factor = 0.01;

/// One node on the way from the second matmul down to the first, and the operand that leads on.
struct Link {
  Value value;
  size_t onward = 0;
};

class Matcher {
 public:
  Matcher(const Graph& graph, const PerValue<Uses>& uses) : graph_(graph), uses_(uses) {}

  /// Whether `weights` is a softmax, over its last axis, of adjusted scores.
  bool match(Value weights) {
    shape_ = graph_.shape(weights);
    Shape index = generic_index(shape_);
    const Extent key = index.back();
    for (; is_rearrangement(graph_[weights]); weights = operand(weights, 0)) {
      if (uses_[weights].count() > 1) return false;
      index = source_index(graph_, graph_[weights], index);
      path.push_back({weights});
    }
    if (uses_[weights].count() > 1) return false;
    std::optional<Value> blind;
    if (graph_[weights].is(ElementOp::Select) && constant(operand(weights, 1)) == 0.0) {
      blind = small(weights, 0);
      weights = operand(weights, 2);
    }

    // exp(x - max(x)) * (1 / sum(exp(x - max(x))))
    if (!graph_[weights].is(ElementOp::Mul)) return false;
    const Value powers = operand(weights, 0);
    const Value reciprocal = small(weights, 1);
    if (!graph_[powers].is(ElementOp::Exp) || !graph_[operand(powers, 0)].is(ElementOp::Sub) ||
        !graph_[reciprocal].is(ElementOp::Div) || constant(operand(reciprocal, 0)) != 1.0) {
      return false;
    }
    const Value scores = operand(operand(powers, 0), 0);
    const Value most = small(operand(powers, 0), 1);
    const auto folds_keys = [&](Value value, ElementOp function, Value of) {
      const auto* reduce = graph_[value].as<op::Reduce>();
      return reduce && reduce->function == function && operand(value, 0) == of &&
             reduce->axes.size() == 1 && index[reduce->axes[0]] == key &&
             graph_.shape(of)[reduce->axes[0]] == shape_.back();
    };
    if (!folds_keys(most, ElementOp::Max, scores) ||
        !folds_keys(operand(reciprocal, 1), ElementOp::Add, powers))
      return false;
    zeros_if_blind = blind.has_value();
    if (blind && !(graph_[*blind].is(ElementOp::Equal) && operand(*blind, 0) == most &&
                   constant(operand(*blind, 1)) == -INFINITY))
      return false;
    return find_product(scores, index, /*is_scaled=*/false);
  }

  std::optional<double> constant(Value value) const {
    const std::optional<Scalar> scalar = uniform_value(graph_, value);
    return scalar ? std::optional(scalar->as_real()) : std::nullopt;
  }

  std::vector<Link> path;  ///< It leaves out the softmax, and ends with the first matmul.
  bool zeros_if_blind = false;

 private:
  Value operand(Value value, size_t position) const { return graph_[value].operands[position]; }
  Value small(Value value, size_t position) const {
    return without_broadcast(graph_, operand(value, position));
  }

  /// Whether `node` only scales, shifts or masks its operand at `onward`.
  bool adjusts(const Node& node, size_t onward, bool is_scaled) const {
    if (node.is(ElementOp::Add)) return true;
    if (node.is(ElementOp::Select)) {
      // A scale after it could lift the fill to where it hides nothing.
      return onward > 0 && !is_scaled &&
             constant(node.operands[3 - onward]).value_or(0) <= op::Attention::hiding_bias;
    }
    return (node.is(ElementOp::Mul) || (node.is(ElementOp::Div) && onward == 0)) &&
           std::isnormal(constant(node.operands[1 - onward]).value_or(0));
  }

  bool find_product(Value value, const Shape& index, bool is_scaled) {
    const Node& node = graph_[value];
    if (path.size() > longest_path) return false;
    path.push_back({value});
    if (node.is<op::Matmul>()) {
      if (node.operands.size() == 2 && node.type.shape == shape_ && index == generic_index(shape_))
        return true;
    } else if (is_rearrangement(node)) {
      if (find_product(node.operands[0], source_index(graph_, node, index), is_scaled)) return true;
    } else {
      const bool scales = node.is(ElementOp::Mul) || node.is(ElementOp::Div);
      for (size_t onward = 0; onward < node.operands.size(); ++onward) {
        path.back().onward = onward;
        if (adjusts(node, onward, is_scaled) &&
            find_product(node.operands[onward], index, is_scaled || scales))
          return true;
      }
    }
    path.pop_back();
    return false;
  }

  const Graph& graph_;
  const PerValue<Uses>& uses_;
  Shape shape_;
};

/// PyTorch's plain attention widens 16-bit queries and keys, and then scales both. With that factor
/// moved into `scale`, they can be multiplied as they are stored.
Value without_factor(Graph& graph, Value side, double& scale) {
  const Node node = graph[side];
  if (is_view(node))
    return graph.add(node.operation, {without_factor(graph, node.operands[0], scale)});
  if (!node.is(ElementOp::Mul) || !is_stored_narrow(graph, node.operands[0])) return side;
  const std::optional<Scalar> factor = uniform_value(graph, node.operands[1]);
  if (!factor || !(factor->as_real() >= least_moved_factor && factor->as_real() <= 1)) return side;
  scale *= factor->as_real();
  return node.operands[0];
}

/// Goes up the path, and gathers its scales into one and all else into a bias.
Value rebuild(const Graph& old, Rewriter& rewriter, const Matcher& found, Value values) {
  Graph& graph = rewriter.graph();
  const DType dtype = graph.dtype(values);
  double scale = 1;
  bool bias_hides = false;
  std::optional<Value> bias;
  for (const auto& [value, onward] :
       std::views::reverse(std::span(found.path).first(found.path.size() - 1))) {
    const Node& node = old[value];
    if (node.is(ElementOp::Mul) || node.is(ElementOp::Div)) {
      const double factor = *found.constant(node.operands[1 - onward]);
      scale = node.is(ElementOp::Mul) ? scale * factor : scale / factor;
    } else if (node.is(ElementOp::Select)) {
      bias_hides = true;
      if (!bias) bias = build::full(graph, node.type.shape, Scalar::integer(dtype, 0));
    } else if (node.is(ElementOp::Add) && !bias) {
      bias = rewriter(node.operands[1 - onward]);
      continue;
    }
    if (!bias) continue;
    Values operands = rewriter.operands(value);
    operands[onward] = *bias;
    bias = graph.add(node.operation, operands);
  }
  Values factors = rewriter.operands(found.path.back().value);
  for (Value& side : factors) side = without_factor(graph, side, scale);
  const int last = graph.rank(values) - 1;
  Values operands{factors[0], build::move_axis(graph, factors[1], last, last - 1), values};
  if (bias && !is_all_zeros(graph, *bias)) operands.push_back(*bias);
  return graph.add(op::Attention{Scalar::real(dtype, scale), false, found.zeros_if_blind,
                                 bias_hides && operands.size() > 3},
                   operands);
}

}  // namespace

Graph fuse_attention(const Graph& graph) {
  const PerValue<Uses> uses = find_uses(graph);
  return Rewriter::run(graph, [&](Rewriter& rewriter, Value value) -> std::optional<Value> {
    const Node& node = graph[value];
    if (!node.is<op::Matmul>() || node.operands.size() > 2 ||
        graph.shape(node.operands[0]).back().range().low == 0 ||
        product(graph.shape(node.operands[0])) == 0)
      return std::nullopt;
    Matcher matcher(graph, uses);
    if (!matcher.match(node.operands[0])) return std::nullopt;
    return rebuild(graph, rewriter, matcher, rewriter(node.operands[1]));
  });
}

}  // namespace vitrify::passes
