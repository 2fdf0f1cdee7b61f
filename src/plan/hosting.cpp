#include "plan/hosting.h"

#include <algorithm>

#include "graph/analysis.h"
#include "graph/views.h"
#include "plan/layout.h"

namespace vitrify::plan {
namespace {

bool is_written_by(const Groups& groups, int group, Value value) {
  const Fate& fate = groups.fates[value];
  if (fate.group == group) return true;
  return fate.placement &&
         std::ranges::any_of(groups.groups[group].writes, [&](const Write& write) {
           return write.to.buffer == fate.placement->buffer;
         });
}

}  // namespace

Alignment align_domain(const Group& group) {
  return {generic_index(group.domain), dense_offset(group.domain, group.order)};
}

Alignment align_reduced(const Group& group) {
  Shape shape = group.domain;
  for (const int axis : group.reduced) shape[axis] = 1;
  return {generic_index(shape), dense_offset(shape, group.order)};
}

std::optional<Alignment> align(const Graph& graph, const Groups& groups, int group, Value value) {
  const Fate& fate = groups.fates[value];
  if (fate.placement) {
    if (fate.group != group) return std::nullopt;
    return Alignment{fate.index, fate.placement->offset};
  }
  const Node& node = graph[value];
  if (!node.is<op::Map, op::Dense, op::Broadcast>() && !is_rearrangement(node)) return std::nullopt;

  std::optional<Alignment> found;
  for (const Value operand : node.operands) {
    if (!found) found = align(graph, groups, group, operand);
  }
  if (!found || !is_view(node)) return found;
  if (is_rearrangement(node)) {
    const Shape source = source_index(graph, node, generic_index(node.type.shape));
    return Alignment{result_index(graph, node, found->index), at_index(found->offset, source)};
  }
  const Group& host = groups.groups[group];
  const bool spreads_row = host.skeleton == Skeleton::Loops && !host.reduced.empty() &&
                           node.type.shape == host.domain &&
                           found->index == align_reduced(host).index;
  return spreads_row ? std::optional(align_domain(host)) : std::nullopt;
}

bool reads_in_step(const Graph& graph, const Groups& groups, int group, Value value,
                   const Shape& index) {
  const Fate& fate = groups.fates[value];
  if (fate.group == group) return index == fate.index;
  if (fate.placement) return !is_written_by(groups, group, value);

  const Node& node = graph[value];
  if (is_view(node)) {
    return reads_in_step(graph, groups, group, node.operands[0], source_index(graph, node, index));
  }
  std::span<const Value> operands = node.operands;
  if (node.is<op::Gather>()) {
    const auto is_placed = [&](Value v) { return groups.fates[v].placement.has_value(); };
    for (const Value source : ancestors(graph, {operands[0]}, is_placed)) {
      if (is_written_by(groups, group, source)) return false;
    }
    operands = operands.subspan(1);
  }
  return std::ranges::all_of(
      operands, [&](Value operand) { return reads_in_step(graph, groups, group, operand, index); });
}

}  // namespace vitrify::plan
