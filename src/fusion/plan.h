#pragma once

#include <functional>
#include <string>
#include <variant>
#include <vector>

#include "base/text.h"
#include "fusion/fuse.h"

/// A graph as steps that run one after another. `AnyKernel` is `Kernel`, or a target's scheduled
/// one.
namespace vitrify::fusion {

template <typename AnyKernel>
struct Plan;

template <typename AnyKernel>
struct PlannedRegion {
  Region graph;
  Plan<AnyKernel> plan;
};

/// What any step has. The buffers of a branch or a loop are its operands, then a branch's results.
struct Slots {
  std::vector<int> buffers;  ///< The buffer in each of the kernel's slots.
  /// The byte of that buffer at which each slot points, perhaps outside it. With this left out of
  /// the code, work on different parts of a tensor shares one kernel.
  Integers origins;
  Values values;  ///< What was fused into it, besides views and cheap operands.
  /// Every value that it computes, cheap operands too. The costliest comes first.
  Values work;
  /// Whether it may start before the step before it, and those which that one joins, have ended.
  bool joins_previous = false;
};

template <typename AnyKernel>
struct Step : Slots {
  /// A loop's body, or a branch's two sides.
  using Regions = std::vector<PlannedRegion<AnyKernel>>;

  std::variant<AnyKernel, Regions> action;

  bool is_kernel() const { return action.index() == 0; }
  const AnyKernel& kernel() const { return std::get<0>(action); }
  AnyKernel& kernel() { return std::get<0>(action); }
  const Regions& regions() const { return std::get<1>(action); }
  Regions& regions() { return std::get<1>(action); }
};

template <typename AnyKernel>
struct Plan {
  std::vector<Buffer> buffers;
  std::vector<Step<AnyKernel>> steps;
  std::vector<Remark> remarks;
};

/// Fuses, lays out and lowers a graph whose algorithms have been chosen.
Plan<Kernel> make_plan(const Graph& graph, const Policy& policy);

/// The same plan, with what `schedule(kernel, slots, buffers)` makes of each kernel, within regions
/// too. It may move the slots' origins.
template <typename Scheduled, typename Schedule>
Plan<Scheduled> schedule_each(Plan<Kernel> source, const Schedule& schedule) {
  Plan<Scheduled> plan{std::move(source.buffers), {}, std::move(source.remarks)};
  for (Step<Kernel>& step : source.steps) {
    if (step.is_kernel()) {
      Scheduled kernel = schedule(std::move(step.kernel()), step, plan.buffers);
      plan.steps.push_back({step, std::move(kernel)});
      continue;
    }
    typename Step<Scheduled>::Regions regions;
    for (auto& [graph, inner] : step.regions()) {
      regions.push_back({graph, schedule_each<Scheduled>(std::move(inner), schedule)});
    }
    plan.steps.push_back({step, std::move(regions)});
  }
  return plan;
}

/// Calls `visit` on the kernel of each step, within regions too.
template <typename AnyKernel, typename Visit>
void for_each_kernel(const Plan<AnyKernel>& plan, const Visit& visit) {
  for (const Step<AnyKernel>& step : plan.steps) {
    if (step.is_kernel()) {
      visit(step.kernel());
      continue;
    }
    for (const auto& region : step.regions()) for_each_kernel(region.plan, visit);
  }
}

std::string to_string(const Slots& step, const std::vector<Buffer>& buffers);

template <typename Scheduled>
std::string to_string(const Plan<Scheduled>& plan) {
  std::string text;
  for (int position = 0; const Step<Scheduled>& step : plan.steps) {
    text += fmt::format("step {} {}", position++, to_string(step, plan.buffers));
    if (step.is_kernel()) {
      text += fmt::format(" in {} tasks\n{}", step.kernel().task_count().to_string(),
                          to_string(step.kernel()));
      continue;
    }
    text += step.regions().size() == 1 ? " by repeating\n" : " by either\n";
    text += join(step.regions(), "or\n",
                 [](const auto& region) { return indent(to_string(region.plan)); });
  }
  for (const auto& [value, reason] : plan.remarks) {
    text += fmt::format("%{} is not fused with its producer: {}\n", value.index, reason);
  }
  return text;
}

}  // namespace vitrify::fusion
