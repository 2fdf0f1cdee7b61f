#include "passes/merge_updates.h"

#include <algorithm>

#include "graph/build.h"
#include "graph/views.h"

namespace vitrify::passes {
namespace {

constexpr int indexed = op::Gather::indexed;

/// Follows views from `value` down to `bottom`, or as far as they go, and `index` with them.
Value descend(const Graph& graph, Value value, Shape& index, std::optional<Value> bottom) {
  const auto passes = [&](const Node& node) {
    return is_rearrangement(node) || (bottom && node.is<op::Slice>());
  };
  for (; value != bottom && passes(graph[value]); value = graph[value].operands[0]) {
    index = source_index(graph, graph[value], index);
  }
  return value;
}

/// Where a scatter with no indices puts the update at `index`.
Shape landing(const op::Scatter& scatter, const Shape& index) {
  Shape result;
  for (size_t axis = 0; axis < scatter.from.size(); ++axis) {
    result.push_back(scatter.starts[axis] + index[scatter.from[axis]] * scatter.steps[axis]);
  }
  return result;
}

}  // namespace

std::optional<Value> merge_updates(Graph& graph, const op::Scatter& outer, const Values& operands) {
  const Value whole = operands[0];
  const Shape part_shape = graph.shape(operands[1]);
  if (outer.function || operands.size() > 2 || part_shape.size() != outer.from.size() ||
      product(part_shape) == 0) {
    return std::nullopt;
  }
  const Shape replaced = landing(outer, generic_index(part_shape));
  Shape index = generic_index(part_shape);
  if (descend(graph, operands[1], index, whole) == whole && index == replaced) return whole;

  // The inner scatter must start from the very elements that the outer one replaces.
  index = generic_index(part_shape);
  const Node node = graph[descend(graph, operands[1], index, std::nullopt)];
  const auto* inner = node.as<op::Scatter>();
  if (inner == nullptr || descend(graph, node.operands[0], index, whole) != whole ||
      index != replaced) {
    return std::nullopt;
  }

  // Each axis of the whole must stay put, or run along one axis of the part.
  const Shape& inner_shape = node.type.shape;
  index = generic_index(inner_shape);
  descend(graph, node.operands[0], index, whole);
  Shape updates_shape = graph.shape(node.operands[1]);
  op::Scatter merged{.function = inner->function};
  Values parts{whole, node.operands[1]};
  for (int axis = 0; axis < graph.rank(whole); ++axis) {
    const std::vector<int> variables = index[axis].variables();
    if (variables.empty()) {
      merged.from.push_back(static_cast<int>(updates_shape.size()));
      merged.starts.push_back(index[axis]);
      merged.steps.push_back(1);
      updates_shape.emplace_back(1);
      continue;
    }
    const int along = variables.front();
    const Extent start = index[axis].substitute(along, 0);
    const std::optional<int64_t> step = (index[axis].substitute(along, 1) - start).constant();
    if (variables.size() > 1 || !step ||
        index[axis] != start + Extent::variable(along, inner_shape[along]) * *step) {
      return std::nullopt;
    }
    merged.from.push_back(inner->from[along]);
    merged.starts.push_back(start + inner->starts[along] * *step);
    merged.steps.push_back(inner->steps[along] * *step);
    if (inner->from[along] != indexed) continue;
    // An index from data is checked against its axis, which must therefore be the same.
    if (start != 0 || *step != 1 || inner_shape[along] != graph.shape(whole)[axis])
      return std::nullopt;
    parts.push_back(
        node.operands[2 + std::count(inner->from.begin(), inner->from.begin() + along, indexed)]);
  }
  if (parts.size() != node.operands.size()) return std::nullopt;
  for (size_t i = 1; i < parts.size(); ++i)
    parts[i] = build::reshape(graph, parts[i], updates_shape);
  return graph.add(merged, parts);
}

}  // namespace vitrify::passes
