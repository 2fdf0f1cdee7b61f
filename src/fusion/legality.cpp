#include "fusion/legality.h"

#include <algorithm>

#include "fusion/layout.h"
#include "graph/analysis.h"
#include "graph/views.h"

namespace vitrify::fusion {
namespace {

bool is_written_by(const Groups& groups, int group, Value value) {
  const Assignment& assignment = groups.assignments[value];
  if (assignment.group == group) return true;
  return assignment.placement &&
         std::ranges::any_of(groups.groups[group].writes, [&](const Write& write) {
           return write.to.buffer == assignment.placement->buffer;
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
  const Assignment& assignment = groups.assignments[value];
  if (assignment.placement) {
    if (assignment.group != group) return std::nullopt;
    return Alignment{assignment.index, assignment.placement->offset};
  }
  const Node& node = graph[value];
  if (!node.is<op::Map, op::Materialize, op::Broadcast>() && !is_rearrangement(node))
    return std::nullopt;

  std::optional<Alignment> found;
  for (const Value operand : node.operands) {
    if (!found) found = align(graph, groups, group, operand);
  }
  if (!found || !is_view(node)) return found;
  if (is_rearrangement(node)) {
    const Shape source = source_index(graph, node, generic_index(node.type.shape));
    return Alignment{result_index(graph, node, found->index), at_index(found->offset, source)};
  }
  const Group& producer = groups.groups[group];
  const bool spreads_row = producer.kind == Group::Kind::Loops && !producer.reduced.empty() &&
                           node.type.shape == producer.domain &&
                           found->index == align_reduced(producer).index;
  return spreads_row ? std::optional(align_domain(producer)) : std::nullopt;
}

bool reads_in_step(const Graph& graph, const Groups& groups, int group, Value value,
                   const Shape& index) {
  const Assignment& assignment = groups.assignments[value];
  if (assignment.group == group) return index == assignment.index;
  if (assignment.placement) return !is_written_by(groups, group, value);

  const Node& node = graph[value];
  if (is_view(node)) {
    return reads_in_step(graph, groups, group, node.operands[0], source_index(graph, node, index));
  }
  std::span<const Value> operands = node.operands;
  if (node.is<op::Gather>()) {
    const auto is_placed = [&](Value v) { return groups.assignments[v].placement.has_value(); };
    for (const Value source : ancestors(graph, {operands[0]}, is_placed)) {
      if (is_written_by(groups, group, source)) return false;
    }
    operands = operands.subspan(1);
  }
  return std::ranges::all_of(
      operands, [&](Value operand) { return reads_in_step(graph, groups, group, operand, index); });
}

}  // namespace vitrify::fusion
