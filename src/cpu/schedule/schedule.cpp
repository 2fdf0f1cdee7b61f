#include "cpu/schedule/schedule.h"

#include "cpu/schedule/consumers.h"
#include "cpu/schedule/phases.h"

namespace vitrify::cpu {
namespace {

ScheduledKernel schedule(const Kernel& source, const Target& target, const Integers& hints) {
  ScheduledKernel kernel{{source, {}}};
  for (const Loop& loop : source.loops) kernel.loops.push_back({loop});
  switch (kernel.kernel_template()) {
    case KernelTemplate::Loops: schedule_loops(kernel, target, hints); break;
    case KernelTemplate::Product: schedule_tile(kernel, target, hints); break;
    case KernelTemplate::Attention: schedule_attention(kernel, target); break;
    case KernelTemplate::WinogradInput: schedule_winograd_input(kernel, hints); break;
    case KernelTemplate::Winograd: schedule_winograd(kernel, target, hints); break;
    case KernelTemplate::Sort: schedule_sort(kernel, hints); break;
  }
  return kernel;
}

/// What is decided between steps, within regions too.
void connect_steps(Plan& plan, const Graph& graph, const Target& target, const Integers& hints) {
  for (Step& step : plan.steps) {
    if (step.is_kernel()) continue;
    for (auto& region : step.regions()) connect_steps(region.plan, *region.graph, target, hints);
  }
  fuse_consumers(plan, target, hints);
  join_phases(plan, graph);
}

}  // namespace

Plan make_plan(const Graph& graph, const Target& target, bool fuses) {
  Plan plan = fusion::schedule_each<ScheduledKernel>(
      fusion::make_plan(graph, {.fuses = fuses}), [&](const Kernel& kernel, auto&... /*slots*/) {
        return schedule(kernel, target, graph.hints());
      });
  if (fuses) connect_steps(plan, graph, target, graph.hints());
  return plan;
}

}  // namespace vitrify::cpu
