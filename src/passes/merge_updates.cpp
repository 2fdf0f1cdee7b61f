#include "passes/merge_updates.h"

#include <algorithm>

#include "base/error.h"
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

/// An expression that is not negative, as a tensor, given those for its variables.
Value as_tensor(Graph& graph, const Extent& expression, const std::map<int, Value>& variables) {
  if (!expression.has_variables()) return graph.add(op::Size{expression});
  if (const Atom* atom = expression.as_atom()) {
    if (atom->kind == Atom::Kind::Variable) return variables.at(atom->id);
    expect(atom->kind == Atom::Kind::FloorDiv, "rearrangements and slices only divide");
    return build::map(graph, ElementOp::Div,
                      {as_tensor(graph, atom->left, variables),
                       as_tensor(graph, max(atom->right, 1), variables)});
  }
  Value sum = graph.add(op::Size{expression.constant_term()});
  for (const Term& term : expression.terms()) {
    Value part = graph.add(op::Size{term.coefficient});
    for (const AtomPointer& factor : term.factors) {
      part = build::map(graph, ElementOp::Mul,
                        {part, as_tensor(graph, Extent::of(factor), variables)});
    }
    sum = build::map(graph, ElementOp::Add, {sum, part});
  }
  return sum;
}

/// `position`, or -1 wherever one of `indices` lies outside its axis of `shape`.
Value unless_outside(Graph& graph, Value position, const std::map<int, Value>& indices,
                     const Shape& shape) {
  for (const auto& [axis, index] : indices) {
    const Value inside = build::map(
        graph, ElementOp::And,
        {build::map(graph, ElementOp::LessEqual, {build::constant(graph, DType::I64, 0), index}),
         build::map(graph, ElementOp::Less, {index, graph.add(op::Size{shape[axis]})})});
    position = build::map(graph, ElementOp::Select,
                          {inside, position, build::constant(graph, DType::I64, -1)});
  }
  return position;
}

/// The scatter `node`, made straight into `whole`, in which its operand's elements lie at `where`.
/// Each axis of the whole must stay put, run along one axis of the part, or follow the indices.
std::optional<Value> retarget(Graph& graph, const Node& node, Value whole, const Shape& where) {
  const auto& inner = std::get<op::Scatter>(node.operation);
  const Shape& part = node.type.shape;
  std::map<int, Value> indices;
  for (int axis = 0; axis < node.type.rank(); ++axis) {
    if (inner.from[axis] == indexed) indices.emplace(axis, node.operands[2 + indices.size()]);
  }
  const auto is_index = [&](int axis) { return indices.contains(axis); };

  Shape updates = graph.shape(node.operands[1]);
  op::Scatter merged{.function = inner.function};
  const auto add_axis = [&](int from, const Extent& start, int64_t step) {
    merged.from.push_back(from);
    merged.starts.push_back(start);
    merged.steps.push_back(step);
  };
  Values operands{whole, node.operands[1]};
  // Indices that the whole's own bounds do not check. An axis of size 1 appears nowhere in `where`.
  std::map<int, Value> unchecked = indices;
  const bool follows_none =
      !indices.empty() && std::ranges::none_of(where, [&](const Extent& each) {
        return std::ranges::any_of(each.variables(), is_index);
      });
  for (int axis = 0; axis < graph.rank(whole); ++axis) {
    const std::vector<int> variables = where[axis].variables();
    if (variables.empty() && !(follows_none && operands.size() == 2)) {
      add_axis(static_cast<int>(updates.size()), where[axis], 1);
      updates.emplace_back(1);
    } else if (std::ranges::all_of(variables, is_index)) {
      add_axis(indexed, 0, 1);
      operands.push_back(as_tensor(graph, where[axis], indices));
      if (!variables.empty() &&
          where[axis] == Extent::variable(variables[0], graph.shape(whole)[axis]))
        unchecked.erase(variables[0]);
    } else {
      const int along = variables.front();
      const Extent start = where[axis].substitute(along, 0);
      const std::optional<int64_t> step = (where[axis].substitute(along, 1) - start).constant();
      if (variables.size() > 1 || !step ||
          where[axis] != start + Extent::variable(along, part[along]) * *step)
        return std::nullopt;
      add_axis(inner.from[along], start + inner.starts[along] * *step, inner.steps[along] * *step);
    }
  }
  if (!indices.empty()) {
    if (operands.size() == 2) return std::nullopt;
    operands[2] = unless_outside(graph, operands[2], unchecked, part);
  }
  for (Value& operand : std::span(operands).subspan(1)) {
    operand = build::reshape(graph, build::broadcast(graph, operand, graph.shape(node.operands[1])),
                             updates);
  }
  return graph.add(merged, operands);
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
  if (!node.is<op::Scatter>() || descend(graph, node.operands[0], index, whole) != whole ||
      index != replaced) {
    return std::nullopt;
  }

  index = generic_index(node.type.shape);
  descend(graph, node.operands[0], index, whole);
  return retarget(graph, node, whole, index);
}

}  // namespace vitrify::passes
