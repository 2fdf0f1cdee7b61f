#pragma once

#include <map>

#include "fusion/groups.h"

namespace vitrify::fusion {

/// Turns values into the instructions of one group's kernel. Views vanish into index expressions,
/// members and unplaced values are computed, and the rest is loaded.
class BodyBuilder {
 public:
  /// With `no_group`, every placed value is loaded. Variables from `first_variable` on are free.
  BodyBuilder(const Graph& graph, const Groups& groups, int group, int first_variable);

  Kernel& kernel() { return kernel_; }
  /// The buffer in each slot.
  const std::vector<int>& buffers() const { return buffers_; }
  /// For each slot, the byte of its buffer from which the kernel's offsets count.
  const Integers& origins() const { return origins_; }

  /// The instruction that gives `value` at `index`.
  int compute(Value value, const Shape& index);
  int add(Instruction instruction);
  Access access(const Placement& placement, DType dtype, const Shape& index);

  /// Checks the int64 instruction `position` against `bound`. Gives the `Bind` and its variable.
  std::pair<int, Extent> bind(int position, const Extent& bound);
  int load(const Access& from);
  /// The `Bind`s of the variables in `expression`.
  std::vector<int> binds_of(const Extent& expression) const;

 private:
  int compute_once(Value value, const Shape& index);
  int reduce_range(const Node& node, Shape index);
  int gather(const Node& node, const Shape& index);

  const Graph& graph_;
  const Groups& groups_;
  int group_;
  int next_variable_;
  Kernel kernel_;
  std::vector<int> buffers_;
  Integers origins_;
  std::map<Instruction, int> numbering_;
  std::map<std::pair<Value, Shape>, int> computed_;
  std::map<int, int> binds_;
};

/// Where `value` lies, if it is placed or a view of what is.
std::optional<Placement> locate(const Graph& graph, const Groups& groups, Value value);

/// The variable that runs over a range of `op::ReduceRanges`.
inline int range_variable(const Node& node) { return node.type.rank(); }

}  // namespace vitrify::fusion
