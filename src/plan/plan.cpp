#include "plan/plan.h"

#include <fmt/core.h>

#include <algorithm>
#include <ranges>

#include "base/text.h"
#include "graph/analysis.h"
#include "graph/build.h"
#include "graph/regions.h"
#include "graph/rewrite.h"
#include "plan/fuse.h"
#include "plan/ride.h"
#include "plan/step.h"

namespace vitrify::plan {
namespace {

Step control_step(const Graph& graph, const Target& target, const Group& group, bool fusion) {
  const Node& node = graph[*group.anchor];
  Step step{.values = {*group.anchor}};
  for (const Region& region : regions_of(node)) {
    step.regions.push_back({region, make_plan(*region, target, fusion)});
  }
  for (size_t i = 0; i < group.operands.size(); ++i) {
    const int64_t bytes =
        i < node.operands.size() ? size_in_bytes(graph.dtype(node.operands[i])) : 0;
    step.buffers.push_back(group.operands[i].buffer);
    step.origins.push_back(group.operands[i].offset.constant_term() * bytes);
  }
  return step;
}

/// A kernel that only copies or fills works for the values whose memory it writes.
Values work_of(const Graph& graph, const Groups& groups, int id) {
  const Group& group = groups.groups[id];
  Values roots = group.members;
  if (group.anchor) roots.push_back(*group.anchor);
  for (const Write& write : group.writes) {
    if (const Value* value = std::get_if<Value>(&write.source)) roots.push_back(*value);
  }
  const auto is_loaded = [&](Value value) {
    return groups.fates[value].placement && groups.fates[value].group != id &&
           value != group.anchor;
  };
  Values work = ancestors(graph, roots, is_loaded);
  std::erase_if(work, [&](Value value) { return is_loaded(value) || !does_work(graph[value]); });
  for (int index = 0; work.empty() && !group.writes.empty() && index < graph.size(); ++index) {
    const std::optional<Placement>& placement = groups.fates[{index}].placement;
    if (placement && placement->buffer == group.writes.front().to.buffer &&
        graph[{index}].is<op::Pad, op::Concat, op::Scatter>()) {
      work.push_back({index});
    }
  }
  std::ranges::stable_sort(work, {}, [&](Value value) {
    return std::pair(graph[value].is<op::Map>(), std::ranges::count(roots, value) == 0);
  });
  return work;
}

}  // namespace

void for_each_kernel(const Plan& plan, const std::function<void(const Kernel&)>& visit) {
  for (const Step& step : plan.steps) {
    if (step.regions.empty()) visit(step.kernel);
    for (const PlannedRegion& region : step.regions) for_each_kernel(region.plan, visit);
  }
}

Plan make_plan(const Graph& graph, const Target& target, bool fusion) {
  const Groups groups = fuse(graph, fusion);
  std::vector<int> order = build::all_axes(static_cast<int>(groups.groups.size()));
  std::ranges::sort(order, std::greater(), [&](int group) { return groups.groups[group].rank; });

  // Last step first, so that each knows which of its values a later one reads.
  Plan plan{groups.buffers, {}, groups.refusals};
  std::vector<bool> needed;
  for (const Buffer& buffer : plan.buffers) {
    needed.push_back(buffer.kind == Buffer::Kind::Output || buffer.kind == Buffer::Kind::Updated);
  }
  for (const int group : order) {
    const std::optional<Value> anchor = groups.groups[group].anchor;
    std::optional<Step> step = anchor && graph[*anchor].is<op::Branch, op::Loop>()
                                   ? control_step(graph, target, groups.groups[group], fusion)
                                   : make_step(graph, target, groups, group, needed);
    if (!step) continue;
    step->work = work_of(graph, groups, group);
    for (const int buffer : step->buffers) needed[buffer] = true;
    plan.steps.push_back(std::move(*step));
  }
  std::ranges::reverse(plan.steps);
  if (fusion) seat_riders(plan, target, graph.hints());
  return plan;
}

std::string to_string(const Plan& plan) {
  const auto print_value = [](Value value) { return fmt::format("%{}", value.index); };
  const auto print_buffer = [&](int id) {
    const Buffer& buffer = plan.buffers[id];
    if (buffer.kind == Buffer::Kind::Arena) return fmt::format("temporary {}", id);
    return fmt::format("{} {}", buffer.kind == Buffer::Kind::Output ? "output" : "input",
                       buffer.position);
  };
  const auto print_slots = [&](const Step& step) {
    return join(build::all_axes(static_cast<int>(step.buffers.size())), ", ", [&](int slot) {
      const int64_t origin = step.origins[slot];
      return print_buffer(step.buffers[slot]) +
             (origin == 0 ? "" : fmt::format(" at byte {}", origin));
    });
  };
  std::string text;
  for (int position = 0; const Step& step : plan.steps) {
    text += fmt::format("step {} computes [{}] on [{}]", position++,
                        join(step.values, ", ", print_value), print_slots(step));
    if (step.regions.empty()) {
      text += fmt::format(" in {} tasks\n{}", step.kernel.task_count().to_string(),
                          to_string(step.kernel));
      continue;
    }
    text += step.regions.size() == 1 ? " by repeating\n" : " by either\n";
    text += join(step.regions, "or\n",
                 [](const PlannedRegion& region) { return indent(to_string(region.plan)); });
  }
  for (const Refusal& refusal : plan.refusals) {
    text += fmt::format("{} is not fused with its producer: {}\n", print_value(refusal.value),
                        refusal.reason);
  }
  return text;
}

}  // namespace vitrify::plan
