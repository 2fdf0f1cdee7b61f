#include "graph/analysis.h"

#include <algorithm>
#include <set>

#include "graph/views.h"

namespace vitrify {
namespace {

/// The element at `index`, if the tensor shows an iota, up to a number that is added to all of it.
std::optional<Extent> count_at(const Graph& graph, Value value, const Shape& index) {
  const Node& node = graph[value];
  if (node.is<op::Iota>()) return index[0];
  if (is_view(node)) return count_at(graph, node.operands[0], source_index(graph, node, index));
  for (size_t side = 0; side < 2 && node.is(ElementOp::Add); ++side) {
    if (product(graph.shape(without_views(graph, node.operands[side]))) == 1)
      return count_at(graph, node.operands[1 - side], index);
  }
  return std::nullopt;
}

bool is_fixed(const Extent& extent) { return extent.is_constant(); }
bool is_fixed(const Shape& shape) { return std::ranges::all_of(shape, &Extent::is_constant); }
bool is_fixed(const Region& /*region*/) { return false; }
bool is_fixed(const auto& /*attribute*/) { return true; }

bool has_fixed_sizes(const Node& node) {
  const auto all_fixed = [](const auto&... attribute) { return (is_fixed(attribute) && ...); };
  return is_fixed(node.type.shape) &&
         std::visit([&](const auto& held) { return std::apply(all_fixed, held.attributes()); },
                    node.operation);
}

}  // namespace

PerValue<Uses> find_uses(const Graph& graph) {
  PerValue<Uses> uses(graph);
  for (const Value value : graph.values()) {
    for (const Value operand : graph[value].operands) {
      Values& nodes = uses[operand].nodes;
      if (nodes.empty() || nodes.back() != value) nodes.push_back(value);
    }
  }
  for (const Output& output : graph.outputs()) ++uses[output.value].outputs;
  return uses;
}

Values output_values(const Graph& graph) {
  Values values;
  for (const Output& output : graph.outputs()) values.push_back(output.value);
  return values;
}

Values ancestors(const Graph& graph, const Values& roots,
                 const std::function<bool(Value)>& is_leaf) {
  std::set<Value> found;
  Values pending = roots;
  while (!pending.empty()) {
    const Value value = pending.back();
    pending.pop_back();
    if (!found.insert(value).second || (is_leaf && is_leaf(value))) continue;
    pending.insert(pending.end(), graph[value].operands.begin(), graph[value].operands.end());
  }
  return {found.begin(), found.end()};
}

bool may_raise(const Node& node) {
  const bool divides = node.is(ElementOp::Div) || node.is(ElementOp::Rem);
  return node.is<op::Gather, op::Scatter>() || (divides && !is_float(node.type.dtype));
}

PerValue<bool> find_frozen(const Graph& graph) {
  PerValue<bool> frozen(graph);
  for (const Value value : graph.values()) {
    const Node& node = graph[value];
    if (const auto* source = node.as<op::Input>()) {
      const Input& input = graph.inputs()[source->position];
      if (!input.is_weight || !is_fixed(input.strides)) continue;
    }
    frozen[value] = has_fixed_sizes(node) &&
                    std::ranges::all_of(node.operands, [&](Value v) -> bool { return frozen[v]; });
  }
  return frozen;
}

bool updates_may_meet(const Graph& graph, const Node& scatter, int axis) {
  if (std::ranges::count(scatter.as<op::Scatter>()->from, axis) > 0) return false;
  const Shape index = generic_index(graph.shape(scatter.operands[1]));
  return std::ranges::none_of(std::span(scatter.operands).subspan(2), [&](Value positions) {
    return count_at(graph, positions, index) == index[axis];
  });
}

}  // namespace vitrify
