#include "fusion/plan.h"

#include <fmt/core.h>

#include <algorithm>
#include <ranges>

#include "fusion/lower.h"
#include "graph/analysis.h"
#include "graph/build.h"
#include "graph/regions.h"
#include "graph/rewrite.h"

namespace vitrify::fusion {
namespace {

Step<Kernel> control_step(const Graph& graph, const Group& group, const Policy& policy) {
  const Node& node = graph[*group.anchor];
  Step<Kernel> step{{.values = {*group.anchor}}, Step<Kernel>::Regions()};
  for (const Region& region : regions_of(node)) {
    step.regions().push_back({region, make_plan(*region, policy)});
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
    return groups.assignments[value].placement && groups.assignments[value].group != id &&
           value != group.anchor;
  };
  Values work = ancestors(graph, roots, is_loaded);
  std::erase_if(work, [&](Value value) { return is_loaded(value) || !does_work(graph[value]); });
  for (int index = 0; work.empty() && !group.writes.empty() && index < graph.size(); ++index) {
    const std::optional<Placement>& placement = groups.assignments[{index}].placement;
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

Plan<Kernel> make_plan(const Graph& graph, const Policy& policy) {
  const Groups groups = fuse(graph, policy);
  std::vector<int> order = build::all_axes(static_cast<int>(groups.groups.size()));
  std::ranges::sort(order, std::greater(), [&](int group) { return groups.groups[group].rank; });

  // Last step first, so that each knows which of its values a later one reads.
  Plan<Kernel> plan{groups.buffers, {}, groups.remarks};
  std::vector<bool> needed;
  for (const Buffer& buffer : plan.buffers) {
    needed.push_back(buffer.kind == Buffer::Kind::Output || buffer.kind == Buffer::Kind::Updated);
  }
  for (const int group : order) {
    const std::optional<Value> anchor = groups.groups[group].anchor;
    std::optional<Step<Kernel>> step =
        anchor && graph[*anchor].is<op::Branch, op::Loop>()
            ? control_step(graph, groups.groups[group], policy)
            : KernelBuilder(graph, groups, group, policy).lower(needed);
    if (!step) continue;
    step->work = work_of(graph, groups, group);
    for (const int buffer : step->buffers) needed[buffer] = true;
    plan.steps.push_back(std::move(*step));
  }
  std::ranges::reverse(plan.steps);
  return plan;
}

std::string to_string(const Slots& step, const std::vector<Buffer>& buffers) {
  const auto print_value = [](Value value) { return fmt::format("%{}", value.index); };
  const auto print_buffer = [&](int id) {
    const Buffer& buffer = buffers[id];
    if (buffer.kind == Buffer::Kind::Arena) return fmt::format("temporary {}", id);
    return fmt::format("{} {}", buffer.kind == Buffer::Kind::Output ? "output" : "input",
                       buffer.position);
  };
  const auto print_slot = [&](int slot) {
    const int64_t origin = step.origins[slot];
    return print_buffer(step.buffers[slot]) +
           (origin == 0 ? "" : fmt::format(" at byte {}", origin));
  };
  return fmt::format(
      "{}computes [{}] on [{}]", step.joins_previous ? "meanwhile " : "",
      join(step.values, ", ", print_value),
      join(build::all_axes(static_cast<int>(step.buffers.size())), ", ", print_slot));
}

}  // namespace vitrify::fusion
