#pragma once

#include <string>
#include <vector>

#include "graph/graph.h"
#include "plan/kernel.h"
#include "target/target.h"

namespace vitrify::plan {

struct Buffer {
  enum class Kind : uint8_t { Input, Updated, Output, Arena };

  Kind kind;
  int position = 0;  ///< Of an output, or of an input, updated or not.
  Extent bytes;      ///< Of an arena buffer.
};

struct PlannedRegion;

/// One launch of a kernel; or a branch or a loop, whose buffers are its operands, then a branch's
/// results.
struct Step {
  Kernel kernel;
  std::vector<int> buffers;  ///< The buffer in each of the kernel's slots.
  /// The byte of that buffer at which each slot points, perhaps outside it. With this left out of
  /// the code, work on different parts of a tensor shares one kernel.
  Integers origins;
  Values values;  ///< What was fused into it, besides views and cheap operands.
  std::vector<PlannedRegion> regions;  ///< A loop's body, or a branch's two sides.
  /// For reports: every value that it computes, cheap operands too. The costliest comes first.
  Values work;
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

struct PlannedRegion {
  Region graph;
  Plan plan;
};

/// Calls `visit` on the kernel of each step, within regions too.
void for_each_kernel(const Plan& plan, const std::function<void(const Kernel&)>& visit);

/// Fuses, lays out and schedules a graph whose algorithms have been chosen. Without `fusion`, each
/// operation but a view gets its own kernel.
Plan make_plan(const Graph& graph, const Target& target, bool fusion = true);

std::string to_string(const Plan& plan);

}  // namespace vitrify::plan
