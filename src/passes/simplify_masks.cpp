#include "passes/simplify_masks.h"

#include <algorithm>
#include <cmath>

#include "graph/build.h"
#include "graph/rewrite.h"
#include "graph/views.h"

namespace vitrify::passes {
namespace {

using enum ElementOp;

/// Of one mask. Those of transformers take about 100; one that shares its terms could take any.
constexpr int most_visits = 1000;
/// Sums of a few larger numbers might wrap, which extents do not.
constexpr int64_t largest_constant = int64_t{1} << 32;

bool is_below(const Extent& index, const Extent& size) {
  return provably_less_equal(index + 1, size);
}

/// Follows one element of a mask, at a generic index, to the positions that it compares.
class Mask {
 public:
  Mask(const Graph& old, Rewriter& rewriter, const Shape& scores)
      : old_(old), rewriter_(rewriter), index_(generic_index(scores)) {
    // A lone query is served better by a mask.
    if (scores.end()[-2] != 1) lead_ = index_.end()[-2] - index_.back();
  }

  /// What stands for `bias` in the new graph, or nothing if that would be all zeros.
  std::optional<Value> remainder(Value bias) { return of_bias(bias, index_); }
  bool is_causal() const { return is_causal_; }

 private:
  std::optional<Value> of_bias(Value value, const Shape& index) {
    const Node& node = old_[value];
    if (is_view(node) || is_widening_cast(old_, node)) {
      const Shape inner = is_view(node) ? source_index(old_, node, index) : index;
      return within(value, of_bias(node.operands[0], inner));
    }
    if (const auto* pad = node.as<op::Pad>()) {  // PyTorch aligns a mask's rows for a GPU.
      const Shape source = old_.shape(node.operands[0]);
      const bool is_inside =
          pad->before == Shape(index.size(), 0) && std::ranges::equal(index, source, is_below);
      return is_inside ? within(value, of_bias(node.operands[0], index)) : rewriter_(value);
    }
    if (!node.is(Select) || !is_all_zeros(old_, node.operands[1]) ||
        real(node.operands[2]) != -INFINITY) {
      return rewriter_(value);
    }
    return within(value, of_condition(node.operands[0], index));
  }

  /// Nothing stands for a condition that need not be checked.
  std::optional<Value> of_condition(Value value, const Shape& index) {
    const Node& node = old_[value];
    if (++visits_ > most_visits) return rewriter_(value);
    if (is_view(node)) {
      return within(value, of_condition(node.operands[0], source_index(old_, node, index)));
    }
    if (node.is(And)) {
      const std::optional<Value> left = of_condition(node.operands[0], index);
      const std::optional<Value> right = of_condition(node.operands[1], index);
      if (left && right) return rewriter_.graph().add(node.operation, {*left, *right});
      return left ? left : right;
    }
    if (always_holds(value, index)) return std::nullopt;
    if (!lead_ || margin(node, index) != lead_) return rewriter_(value);
    is_causal_ = true;
    return std::nullopt;
  }

  /// The node of `value` again, with another first operand.
  std::optional<Value> within(Value value, std::optional<Value> first) {
    if (!first) return std::nullopt;
    Values operands = rewriter_.operands(value);
    operands[0] = *first;
    return rewriter_.graph().add(old_[value].operation, operands);
  }

  bool always_holds(Value value, const Shape& index) {
    const Node& node = old_[value];
    if (++visits_ > most_visits) return false;
    if (is_view(node)) return always_holds(node.operands[0], source_index(old_, node, index));
    if (node.is<op::Constant>()) return real(value) != 0;
    if (node.is(Or)) {
      return always_holds(node.operands[0], index) || always_holds(node.operands[1], index);
    }
    if (const auto* gather = node.as<op::Gather>()) {
      const Shape source = old_.shape(node.operands[0]);
      for (size_t axis = 0, next = 1; axis < source.size(); ++axis) {
        if (gather->from[axis] != op::Gather::indexed) continue;
        const std::optional<Extent> at = integer(node.operands[next++], index);
        if (!at || !provably_less_equal(0, *at) || !is_below(*at, source[axis])) return false;
      }
      return always_holds(node.operands[0], generic_index(source));
    }
    const std::optional<Extent> spare = margin(node, index);
    return spare && provably_less_equal(0, *spare);
  }

  /// For a comparison, what is zero or more exactly where it holds.
  std::optional<Extent> margin(const Node& node, const Shape& index) {
    if (!node.is(Less) && !node.is(LessEqual)) return std::nullopt;
    const std::optional<Extent> left = integer(node.operands[0], index);
    const std::optional<Extent> right = integer(node.operands[1], index);
    if (!left || !right) return std::nullopt;
    return *right - *left - (node.is(Less) ? 1 : 0);
  }

  /// An element of an int64 tensor that is made from positions and sizes.
  std::optional<Extent> integer(Value value, const Shape& index) {
    const Node& node = old_[value];
    if (++visits_ > most_visits || node.type.dtype != DType::I64) return std::nullopt;
    if (is_view(node)) return integer(node.operands[0], source_index(old_, node, index));
    if (node.is<op::Iota>()) return index[0];
    if (const auto* size = node.as<op::Size>()) return if_small(size->value);
    if (const auto* constant = node.as<op::Constant>())
      return if_small(constant->value.as_integer());
    if (node.is(Select)) {  // An index that is negative counts from the end.
      const std::optional<Extent> spare = margin(old_[node.operands[0]], index);
      const bool fails = spare ? provably_less_equal(*spare, -1) : real(node.operands[0]) == 0;
      return fails ? integer(node.operands[2], index) : std::nullopt;
    }
    if (node.is(Mul) && real(node.operands[1]) == 1) return integer(node.operands[0], index);
    if (!node.is(Add) && !node.is(Sub)) return std::nullopt;
    const std::optional<Extent> left = integer(node.operands[0], index);
    const std::optional<Extent> right = integer(node.operands[1], index);
    if (!left || !right) return std::nullopt;
    return node.is(Add) ? *left + *right : *left - *right;
  }

  static std::optional<Extent> if_small(const Extent& extent) {
    const int64_t constant = extent.constant_term();
    const bool is_small = -largest_constant <= constant && constant <= largest_constant;
    return is_small ? std::optional(extent) : std::nullopt;
  }

  std::optional<double> real(Value value) const {
    const Node& node = old_[without_views(old_, value)];
    if (node.is(Cast) && is_float(node.type.dtype)) {
      return real(node.operands[0]) == -INFINITY ? std::optional(-INFINITY) : std::nullopt;
    }
    const std::optional<Scalar> scalar = uniform_value(old_, value);
    return scalar ? std::optional(scalar->as_real()) : std::nullopt;
  }

  const Graph& old_;
  Rewriter& rewriter_;
  Shape index_;
  std::optional<Extent> lead_;  ///< Of the query over the key.
  bool is_causal_ = false;
  int visits_ = 0;
};

}  // namespace

Graph simplify_masks(const Graph& graph) {
  return Rewriter::run(graph, [&](Rewriter& rewriter, Value value) -> std::optional<Value> {
    const auto* found = graph[value].as<op::Attention>();
    if (found == nullptr || graph[value].operands.size() < 4) return std::nullopt;
    const Value bias = graph[value].operands[3];
    Mask mask(graph, rewriter, graph.shape(bias));
    Values operands = rewriter.operands(value);
    operands.pop_back();
    if (const std::optional<Value> rest = mask.remainder(bias)) operands.push_back(*rest);
    op::Attention attention = *found;
    attention.causal = attention.causal || mask.is_causal();
    attention.bias_hides = attention.bias_hides && operands.size() > 3;
    return rewriter.graph().add(attention, operands);
  });
}

}  // namespace vitrify::passes
