#pragma once

#include <span>
#include <string>
#include <vector>

#include "graph/graph.h"
#include "plan/plan.h"
#include "target/target.h"

namespace vitrify {

/// What one launch of a kernel does.
struct StepDescription {
  std::string algorithm;
  std::string precision;
  std::string result;     ///< The shape of its costliest value.
  Provenance provenance;  ///< Of all its work.
  Provenance lead;        ///< Of its costliest value.
  /// Why it is not part of the kernel that computes one of its operands.
  std::vector<std::string> refusals;
  int64_t flops = 0;
  /// What it reads and writes, counting each element once, and the part of that which is weights.
  int64_t bytes = 0;
  int64_t weight_bytes = 0;
};

/// The plan that a program was built from, kept to answer questions about it. Kernels are numbered
/// as `plan::for_each_kernel` visits them.
class Blueprint {
 public:
  Blueprint(Graph graph, plan::Plan plan, const Target& target);

  /// Each kernel, for these values of the symbols.
  std::vector<StepDescription> describe(std::span<const int64_t> sizes) const;

  // These generate the text anew.
  std::string ir(int kernel) const;
  std::string llvm_ir(int kernel) const;
  std::string assembly(int kernel) const;

 private:
  const plan::Kernel& find(int kernel) const;

  Graph graph_;
  plan::Plan plan_;
  Target target_;
};

}  // namespace vitrify
