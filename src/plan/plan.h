#pragma once

#include <string>
#include <vector>

#include "graph/graph.h"
#include "plan/kernel.h"
#include "target/target.h"

namespace vitrify::plan {

struct Buffer {
  enum class Kind : uint8_t { Input, Output, Arena };

  Kind kind;
  int position = 0;  ///< Of an input or output.
  Extent bytes;      ///< Of an arena buffer.
};

/// One launch of a kernel.
struct Step {
  Kernel kernel;
  std::vector<int> buffers;  ///< The buffer in each of the kernel's slots.
  /// The byte of that buffer at which each slot points, perhaps outside it. With this left out of
  /// the code, work on different parts of a tensor shares one kernel.
  Integers origins;
  Values values;  ///< What was fused into it, besides views and cheap operands.
};

/// Why a value got a kernel of its own, though one that it reads could have been a host.
struct Refusal {
  Value value;
  std::string_view reason;
};

/// A graph as steps that run one after another.
struct Plan {
  std::vector<Buffer> buffers;
  std::vector<Step> steps;
  std::vector<Refusal> refusals;
};

/// Fuses, lays out and schedules a graph whose algorithms have been chosen. Without `fusion`, each
/// operation but a view gets its own kernel.
Plan make_plan(const Graph& graph, const Target& target, bool fusion = true);

std::string to_string(const Plan& plan);

}  // namespace vitrify::plan
