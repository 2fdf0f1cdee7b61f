#pragma once

#include <span>
#include <string>
#include <vector>

#include "codegen/module.h"
#include "fusion/plan.h"
#include "graph/graph.h"
#include "kernel/summary.h"

namespace vitrify {

/// What one launch of a kernel does.
struct StepDescription {
  std::string algorithm;
  std::string precision;
  std::string result;     ///< The shape of its costliest value.
  Provenance provenance;  ///< Of all its work.
  Provenance lead;        ///< Of its costliest value.
  /// Why it is not part of the kernel that computes one of its operands.
  std::vector<std::string> remarks;
  int64_t flops = 0;
  /// What it reads and writes, counting each element once, and the part of that which is weights.
  int64_t bytes = 0;
  int64_t weight_bytes = 0;
};

/// The plan that a program was built from, kept to answer questions about it. Kernels are numbered
/// as `fusion::for_each_kernel` visits them.
class PlanDescription {
 public:
  virtual ~PlanDescription() = default;

  /// Each kernel, for these values of the symbols.
  virtual std::vector<StepDescription> describe(std::span<const int64_t> sizes) const = 0;

  // These generate the text anew.
  virtual std::string ir(int kernel) const = 0;
  virtual codegen::Module generate(int kernel) const = 0;
};

StepDescription describe_step(const Graph& graph, const std::vector<Buffer>& buffers,
                              const std::vector<fusion::Remark>& remarks, const fusion::Slots& step,
                              const Summary& summary, std::span<const int64_t> sizes);

template <typename Scheduled, typename Target>
class PlanDescriptionFor final : public PlanDescription {
 public:
  PlanDescriptionFor(Graph graph, fusion::Plan<Scheduled> plan, const Target& target)
      : graph_(std::move(graph)), plan_(std::move(plan)), target_(target) {}

  std::vector<StepDescription> describe(std::span<const int64_t> sizes) const override {
    require(sizes.size() == graph_.symbols().size(), "{} sizes were given for {} symbols",
            sizes.size(), graph_.symbols().size());
    std::vector<StepDescription> all;
    describe(graph_, plan_, sizes, all);
    return all;
  }
  std::string ir(int kernel) const override { return to_string(find(kernel)); }
  codegen::Module generate(int kernel) const override { return module_of(find(kernel), target_); }

 private:
  static void describe(const Graph& graph, const fusion::Plan<Scheduled>& plan,
                       std::span<const int64_t> sizes, std::vector<StepDescription>& all) {
    for (const fusion::Step<Scheduled>& step : plan.steps) {
      if (step.is_kernel()) {
        all.push_back(describe_step(graph, plan.buffers, plan.remarks, step,
                                    summarize(step.kernel()), sizes));
        continue;
      }
      for (const auto& region : step.regions()) describe(*region.graph, region.plan, sizes, all);
    }
  }

  const Scheduled& find(int kernel) const {
    std::vector<const Scheduled*> all;
    for_each_kernel(plan_, [&](const Scheduled& each) { all.push_back(&each); });
    require(kernel >= 0 && kernel < std::ssize(all), "there is no kernel {}", kernel);
    return *all[kernel];
  }

  Graph graph_;
  fusion::Plan<Scheduled> plan_;
  Target target_;
};

}  // namespace vitrify
