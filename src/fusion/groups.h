#pragma once

#include <variant>
#include <vector>

#include "base/buffer.h"
#include "graph/graph.h"
#include "kernel/kernel.h"

namespace vitrify::fusion {

/// Where a value lies in memory: an offset in elements, over the value's generic index.
struct Placement {
  int buffer;
  Extent offset;
  bool operator==(const Placement&) const = default;
};

/// Elements in memory that are no value's own.
struct Stored {
  Placement placement;
  DType dtype;
};

/// A value that a group writes to memory that something else has laid out: an output, or its part
/// of a concatenation or of a padded tensor.
struct Write {
  std::variant<Value, Scalar, Stored> source;
  Shape index;  ///< Over the group's domain.
  Placement to;
};

/// The work of one kernel.
struct Group {
  enum class Kind : uint8_t { Loops, Product, Sort, Ranges };

  Kind kind = Kind::Loops;
  Shape domain;  ///< Axis i is the loop variable i.
  Axes order;    ///< The domain's axes in memory, outermost first.
  Axes reduced;
  /// Values computed here. A product comes first. Each is stored only if another group reads it.
  Values members;
  std::vector<Placement> operands;  ///< Of the product, or of the anchor.
  std::vector<Write> writes;
  /// The scatter, branch or loop that is this group's only work. A scatter's operands are the
  /// memory that it updates, then the updates if they were set aside. A branch's results follow its
  /// operands.
  std::optional<Value> anchor;
  int rank = 0;  ///< Groups run in the order of their ranks.
};

inline constexpr int no_group = -1;

/// What becomes of one value. If it has no placement, it is computed wherever it is read.
struct Assignment {
  std::optional<Placement> placement;
  int group = no_group;  ///< The group of which it is a member.
  Shape index;           ///< A member's index, over its group's domain.
};

/// Why a value got a kernel of its own, and was not fused into that of a producer.
struct Remark {
  Value value;
  std::string_view reason;
};

/// A graph cut into kernels.
struct Groups {
  std::vector<Group> groups;
  PerValue<Assignment> assignments;
  std::vector<Buffer> buffers;
  std::vector<Remark> remarks;
};

}  // namespace vitrify::fusion
