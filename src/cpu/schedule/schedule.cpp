#include "cpu/schedule/schedule.h"

#include "cpu/schedule/consumers.h"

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

void fuse_all_consumers(Plan& plan, const Target& target, const Integers& hints) {
  for (Step& step : plan.steps) {
    if (step.is_kernel()) continue;
    for (auto& region : step.regions()) fuse_all_consumers(region.plan, target, hints);
  }
  fuse_consumers(plan, target, hints);
}

}  // namespace

Plan make_plan(const Graph& graph, const Target& target, bool fuses) {
  Plan plan = fusion::schedule_each<ScheduledKernel>(
      fusion::make_plan(graph, {.fuses = fuses}), [&](const Kernel& kernel, auto&... /*slots*/) {
        return schedule(kernel, target, graph.hints());
      });
  if (fuses) fuse_all_consumers(plan, target, graph.hints());
  return plan;
}

}  // namespace vitrify::cpu
