#pragma once

#include <optional>
#include <vector>

#include "fusion/body.h"
#include "fusion/fuse.h"
#include "fusion/plan.h"

namespace vitrify::fusion {

/// Lowers one group to a kernel. What is public but for `lower` serves `Product::lower`.
class KernelBuilder {
 public:
  KernelBuilder(const Graph& graph, const Groups& groups, int group, const Policy& policy);

  /// Stores only to the buffers that are `needed`. Gives nothing if that leaves no work.
  std::optional<Step<Kernel>> lower(const std::vector<bool>& needed);

  Kernel& kernel() { return kernel_; }
  /// The shape of the product's result. Axis i is the variable i.
  const Shape& domain() const { return group_.domain; }
  int rank() const { return rank_; }
  int operands() const { return static_cast<int>(product_node().operands.size()); }
  const Node& operand(int position) const { return graph_[product_node().operands[position]]; }
  /// Where a matrix lies, over its own axes.
  const Extent& offset_of(int position) const { return group_.operands[position].offset; }

  /// The variables from `rank()` on, and this many of them, are free for a product's other loops.
  static constexpr int spare_variables = 9;
  Extent add_loop(int variable, const Extent& extent, Role role);
  /// The domain's first `axes` axes that are not reduced, in the order of memory.
  void add_parallel_loops(int axes);
  void add_reduced_loops();
  /// The batch's part of a product's index, followed by `rest`.
  Shape in_batch(const Shape& rest) const;
  /// Has the kernel read its next operand at `index`.
  void add_operand(const Shape& index);
  /// The instruction that gives an operand which is no matrix, at `index`.
  int compute(int operand, const Shape& index) {
    return body_.compute(product_node().operands[operand], index);
  }
  /// An index from data, which raises unless it is below `bound`.
  Extent bind(int instruction, const Extent& bound) {
    return body_.bind(instruction, bound).second;
  }
  /// Of the product's own type.
  int apply(ElementOp function, int a, int b);

  void lower_attention(const op::Attention& attention);
  /// Makes the kernel attention. `decode` gets the instruction of the product of a query and a key,
  /// and gives that of their score. If it `has_bias`, that is operand 3, at `index`.
  void lower_scores(const op::Attention& attention, bool has_bias, const Shape& index,
                    const std::function<int(int)>& decode);

 private:
  const Node& product_node() const { return graph_[group_.members.front()]; }
  std::optional<Step<Kernel>> step_for(const Values& values);
  void store(const Write& write);
  void lower_loops();
  void lower_scatter();
  void lower_sort();
  void lower_ranges();

  const Graph& graph_;
  const Groups& groups_;
  const Group& group_;
  const Policy& policy_;
  int rank_;
  BodyBuilder body_;
  Kernel& kernel_;
};

}  // namespace vitrify::fusion
