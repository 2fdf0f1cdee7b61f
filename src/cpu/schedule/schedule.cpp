#include "cpu/schedule/schedule.h"

#include "cpu/schedule/consumers.h"
#include "cpu/schedule/phases.h"
#include "cpu/schedule/stages.h"

namespace vitrify::cpu {
namespace {

ScheduledKernel without_schedule(const Kernel& source) {
  ScheduledKernel kernel{{source, {}}};
  for (const Loop& loop : source.loops) kernel.loops.push_back({loop});
  return kernel;
}

void schedule(ScheduledKernel& kernel, const Target& target, const Integers& hints) {
  switch (kernel.kernel_template()) {
    case KernelTemplate::Loops: schedule_loops(kernel, target, hints); break;
    case KernelTemplate::Product: schedule_tile(kernel, target, hints); break;
    case KernelTemplate::Attention: schedule_attention(kernel, target); break;
    case KernelTemplate::WinogradInput: schedule_winograd_input(kernel, hints); break;
    case KernelTemplate::Winograd: schedule_winograd(kernel, target, hints); break;
    case KernelTemplate::Sort: schedule_sort(kernel, hints); break;
    case KernelTemplate::Stages: break;
  }
}

/// Within regions too.
void schedule_steps(Plan& plan, const Graph& graph, const Target& target, const Integers& hints,
                    bool fuses) {
  if (fuses) fuse_stages(plan, graph, target, hints);
  for (Step& step : plan.steps) {
    if (step.is_kernel()) {
      schedule(step.kernel(), target, hints);
      share_among_cores(step.kernel(), target, hints);
      continue;
    }
    for (auto& region : step.regions()) {
      schedule_steps(region.plan, *region.graph, target, hints, fuses);
    }
  }
  if (!fuses) return;
  fuse_consumers(plan, target, hints);
  join_phases(plan, graph);
}

}  // namespace

ScheduledKernel schedule_as_one_task(const Kernel& kernel, const Target& target,
                                     const Integers& hints) {
  ScheduledKernel scheduled = without_schedule(kernel);
  schedule(scheduled, target, hints);
  for (ScheduledLoop& loop : scheduled.loops) {
    const bool is_block = loop.role == role::tiles || loop.role == role::panels;
    if (loop.is_distributed()) loop.chunk = is_block ? loop.extent.constant().value() : 0;
  }
  return scheduled;
}

Plan make_plan(const Graph& graph, const Target& target, bool fuses) {
  Plan plan = fusion::schedule_each<ScheduledKernel>(
      fusion::make_plan(graph, {.fuses = fuses}),
      [](const Kernel& kernel, auto&... /*slots*/) { return without_schedule(kernel); });
  schedule_steps(plan, graph, target, graph.hints(), fuses);
  return plan;
}

}  // namespace vitrify::cpu
