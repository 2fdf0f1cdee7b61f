#include "graph/views.h"

#include "base/error.h"

namespace vitrify {
namespace {

/// The index in `to` of the element that has `index` in `from`. Runs of axes with the same number
/// of elements are mapped one by one, which keeps divisions away from the axes that a reshape
/// leaves.
Shape reshape_index(const Shape& from, const Shape& to, const Shape& index) {
  std::vector<Extent> leading{1};
  for (const Extent& size : to) leading.push_back(leading.back() * size);

  Shape result(to.size(), 0);
  size_t first = 0;
  Extent elements = 1;
  Extent flat = 0;
  for (size_t axis = 0; axis < from.size(); ++axis) {
    elements *= from[axis];
    flat = flat * from[axis] + index[axis];
    size_t end = first + 1;
    while (end <= to.size() && leading[end] != elements) ++end;
    if (axis + 1 == from.size()) end = to.size();
    if (end > to.size() || end == first) continue;
    while (first + 1 < end && to[first] == 1) ++first;
    for (size_t target = end - 1; target > first; --target) {
      result[target] = mod(flat, to[target]);
      flat = floor_div(flat, to[target]);
    }
    result[first] = to[first] == 1 ? 0 : flat;
    first = end;
    flat = 0;
  }
  return result;
}

}  // namespace

bool is_rearrangement(const Node& node) { return node.is<op::Reshape, op::Permute>(); }

bool repeats_elements(const Node& node) { return node.is<op::Broadcast, op::Extend, op::Unfold>(); }

bool is_view(const Node& node) {
  return is_rearrangement(node) || repeats_elements(node) || node.is<op::Slice>();
}

Shape generic_index(const Shape& shape) {
  Shape index;
  for (const Extent& size : shape) {
    index.push_back(Extent::variable(static_cast<int>(index.size()), size));
  }
  return index;
}

Extent at_index(const Extent& expression, const Shape& index) {
  return expression.substitute([&](const Atom& atom) {
    return atom.kind == Atom::Kind::Variable ? std::optional(index.at(atom.id)) : std::nullopt;
  });
}

Shape source_index(const Graph& graph, const Node& node, const Shape& index) {
  const Shape& source = graph[node.operands.at(0)].type.shape;
  if (node.is<op::Reshape>()) return reshape_index(node.type.shape, source, index);

  Shape result = index;
  if (const auto* permute = node.as<op::Permute>()) {
    for (size_t axis = 0; axis < index.size(); ++axis) result[permute->order[axis]] = index[axis];
  } else if (const auto* slice = node.as<op::Slice>()) {
    result[slice->axis] = slice->start + index[slice->axis] * slice->step;
  } else if (const auto* extend = node.as<op::Extend>()) {
    const int axis = extend->axis;
    result[axis] = min(max(index[axis] - extend->before, 0), source[axis] - 1);
  } else if (const auto* unfold = node.as<op::Unfold>()) {
    result[unfold->axis] = index[unfold->axis] * unfold->stride + index.back() * unfold->dilation;
    result.pop_back();
  } else {
    expect(node.is<op::Broadcast>(), "only a view has a source index");
  }
  for (size_t axis = 0; axis < source.size(); ++axis) {
    if (source[axis] == 1) result[axis] = 0;
  }
  return result;
}

Shape result_index(const Graph& graph, const Node& node, const Shape& index) {
  if (node.is<op::Reshape>()) {
    return reshape_index(graph[node.operands[0]].type.shape, node.type.shape, index);
  }
  Shape result;
  for (const int axis : std::get<op::Permute>(node.operation).order) result.push_back(index[axis]);
  return result;
}

Extent element_shown(const Graph& graph, Value value) {
  Shape index = generic_index(graph.shape(value));
  for (; is_view(graph[value]); value = graph[value].operands[0]) {
    index = source_index(graph, graph[value], index);
  }
  return dot(index, row_major_strides(graph.shape(value)));
}

Value without_views(const Graph& graph, Value value) {
  while (is_view(graph[value])) value = graph[value].operands[0];
  return value;
}

Value without_broadcast(const Graph& graph, Value value) {
  while (graph[value].is<op::Broadcast>()) value = graph[value].operands[0];
  return value;
}

std::optional<Scalar> uniform_value(const Graph& graph, Value value) {
  const auto* constant = graph[without_views(graph, value)].as<op::Constant>();
  return constant ? std::optional(constant->value) : std::nullopt;
}

bool is_all_zeros(const Graph& graph, Value value) {
  const Node& node = graph[without_views(graph, value)];
  if (node.is(ElementOp::Cast)) return is_all_zeros(graph, node.operands[0]);
  return node.is<op::Constant>() && node.as<op::Constant>()->value.as_real() == 0;
}

bool is_widening_cast(const Graph& graph, const Node& node) {
  if (!node.is(ElementOp::Cast)) return false;
  const DType from = graph.dtype(node.operands[0]);
  const DType to = node.type.dtype;
  return size_in_bytes(to) > size_in_bytes(from) && (is_float(to) || !is_float(from));
}

bool is_stored_narrow(const Graph& graph, Value value) {
  const Node& node = graph[without_views(graph, value)];
  return node.is<op::Decode, op::Spread>() || is_widening_cast(graph, node);
}

Value as_stored(Graph& graph, Value value) {
  const Node node = graph[value];
  if (is_widening_cast(graph, node)) return as_stored(graph, node.operands[0]);
  return is_view(node) ? graph.add(node.operation, {as_stored(graph, node.operands[0])}) : value;
}

}  // namespace vitrify
