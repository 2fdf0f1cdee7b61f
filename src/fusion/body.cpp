#include "fusion/body.h"

#include <algorithm>

#include "base/checked.h"
#include "base/error.h"
#include "graph/views.h"

namespace vitrify::fusion {

BodyBuilder::BodyBuilder(const Graph& graph, const Groups& groups, int group, int first_variable)
    : graph_(graph), groups_(groups), group_(group), next_variable_(first_variable) {}

int BodyBuilder::add(Instruction instruction) {
  const auto [entry, is_new] = numbering_.emplace(instruction, kernel_.body.size());
  if (is_new) kernel_.body.push_back(std::move(instruction));
  return entry->second;
}

Access BodyBuilder::access(const Placement& placement, DType dtype, const Shape& index) {
  const auto slot = std::ranges::find(buffers_, placement.buffer) - buffers_.begin();
  const Extent offset = at_index(placement.offset, index);
  if (slot == std::ssize(buffers_)) {
    buffers_.push_back(placement.buffer);
    origins_.push_back(checked::multiply(offset.constant_term(), size_in_bytes(dtype)));
  }
  return {static_cast<int>(slot), dtype, offset - origins_[slot] / size_in_bytes(dtype)};
}

std::pair<int, Extent> BodyBuilder::bind(int position, const Extent& bound) {
  const int variable = next_variable_++;
  binds_[variable] = add({instruction::Bind{variable, bound}, DType::I64, {position}});
  return {binds_[variable], Extent::variable(variable, bound)};
}

int BodyBuilder::load(const Access& from) {
  return add({instruction::Load{from}, from.dtype, binds_of(from.offset)});
}

int BodyBuilder::compute(Value value, const Shape& index) {
  auto key = std::make_pair(value, index);
  if (const auto known = computed_.find(key); known != computed_.end()) return known->second;
  const int result = compute_once(value, index);
  computed_.emplace(std::move(key), result);
  return result;
}

int BodyBuilder::compute_once(Value value, const Shape& index) {
  const Node& node = graph_[value];
  const Assignment& assignment = groups_.assignments[value];
  const DType dtype = node.type.dtype;
  const bool is_member = assignment.group != no_group && assignment.group == group_;
  expect(!is_member || index == assignment.index, "a member is read where its kernel computes it");

  if (assignment.placement && !is_member) return load(access(*assignment.placement, dtype, index));
  if (is_view(node)) return compute(node.operands[0], source_index(graph_, node, index));
  if (node.is<op::Materialize>()) return compute(node.operands[0], index);
  if (node.is<op::Gather>()) return gather(node, index);
  if (const auto* constant = node.as<op::Constant>()) {
    return add({instruction::Constant{constant->value}, dtype, {}});
  }
  if (const auto* size = node.as<op::Size>())
    return add({instruction::Index{size->value}, dtype, {}});
  if (node.is<op::Iota>()) return add({instruction::Index{index[0]}, dtype, binds_of(index[0])});
  if (const auto* map = node.as<op::Map>()) {
    std::vector<int> operands;
    for (const Value operand : node.operands) operands.push_back(compute(operand, index));
    return add({instruction::Apply{map->function}, dtype, operands});
  }

  expect(is_member, "a reduction or a product has a kernel");
  if (const auto* reduce = node.as<op::Reduce>()) {
    const int operand = compute(node.operands[0], generic_index(groups_.groups[group_].domain));
    return add({instruction::Reduce{reduce->function}, dtype, {operand}});
  }
  if (node.is<op::ReduceRanges>()) return reduce_range(node, index);
  return add({instruction::Result{}, dtype, {}});
}

int BodyBuilder::reduce_range(const Node& node, Shape index) {
  const auto& [function, axis] = std::get<op::ReduceRanges>(node.operation);
  const Extent length = graph_.shape(node.operands[0])[axis];
  const auto end = [&, number = index[axis]](Value ends) {
    const auto limit = [&](ElementOp side, int position, const Extent& bound) {
      const int other = add({instruction::Index{bound}, DType::I64, {}});
      return add({instruction::Apply{side}, DType::I64, {position, other}});
    };
    return limit(ElementOp::Min, limit(ElementOp::Max, compute(ends, {number}), 0), length);
  };
  index[axis] = Extent::variable(range_variable(node), length);
  return add({instruction::Reduce{function},
              node.type.dtype,
              {compute(node.operands[0], index), end(node.operands[1]), end(node.operands[2])}});
}

int BodyBuilder::gather(const Node& node, const Shape& index) {
  const Shape& shape = graph_[node.operands[0]].type.shape;
  auto next = node.operands.begin() + 1;
  Shape source;
  std::vector<int> checks;
  for (const int from : node.as<op::Gather>()->from) {
    if (from != op::Gather::indexed) {
      source.push_back(index[from]);
      continue;
    }
    const auto [check, variable] = bind(compute(*next++, index), shape[source.size()]);
    checks.push_back(check);
    source.push_back(variable);
  }
  // An index must be checked even if the element does not depend on it, as in an axis of size 1.
  int element = compute(node.operands[0], source);
  for (const int check : checks) {
    if (std::ranges::count(kernel_.body[element].operands, check) > 0) continue;
    const int always = add({instruction::Apply{ElementOp::Equal}, DType::Bool, {check, check}});
    element =
        add({instruction::Apply{ElementOp::Select}, node.type.dtype, {always, element, element}});
  }
  return element;
}

std::vector<int> BodyBuilder::binds_of(const Extent& expression) const {
  std::vector<int> found;
  for (const auto& [variable, bind] : binds_) {
    if (expression.depends_on(variable)) found.push_back(bind);
  }
  return found;
}

std::optional<Placement> locate(const Graph& graph, const Groups& groups, Value value) {
  Shape index = generic_index(graph.shape(value));
  for (; !groups.assignments[value].placement; value = graph[value].operands[0]) {
    if (is_view(graph[value])) {
      index = source_index(graph, graph[value], index);
    } else if (!graph[value].is<op::Materialize>()) {
      return std::nullopt;
    }
  }
  const Placement& placement = *groups.assignments[value].placement;
  return Placement{placement.buffer, at_index(placement.offset, index)};
}

}  // namespace vitrify::fusion
