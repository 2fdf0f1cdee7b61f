#include "graph/build.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"

namespace vitrify::build {

Value constant(Graph& graph, DType dtype, double value) {
  return graph.add(op::Constant{Scalar::real(dtype, value)});
}

Value full(Graph& graph, const Shape& shape, Scalar value) {
  return broadcast(graph, graph.add(op::Constant{value}), shape);
}

Value map(Graph& graph, ElementOp function, Values operands) {
  require(!operands.empty(), "{} needs an operand", info(function).name);
  const Shape shape = common_shape(graph, operands);
  for (Value& operand : operands) operand = broadcast(graph, operand, shape);
  const DType dtype = result_dtype(function, graph.dtype(operands.back()));
  return graph.add(op::Map{function, dtype}, std::move(operands));
}

Value with_number(Graph& graph, ElementOp function, Value value, double number) {
  return map(graph, function, {value, constant(graph, graph.dtype(value), number)});
}

Value cast(Graph& graph, Value value, DType dtype) {
  return graph.dtype(value) == dtype ? value : graph.add(op::Map{ElementOp::Cast, dtype}, {value});
}

Value bit_cast(Graph& graph, Value value, DType dtype) {
  return graph.dtype(value) == dtype ? value
                                     : graph.add(op::Map{ElementOp::BitCast, dtype}, {value});
}

Shape common_shape(Graph& graph, const Values& values) {
  Shape common;
  for (const Value value : values) {
    Shape shape = graph.shape(value);
    const size_t rank = std::max(common.size(), shape.size());
    common.insert(common.begin(), rank - common.size(), 1);
    shape.insert(shape.begin(), rank - shape.size(), 1);
    for (size_t axis = 0; axis < rank; ++axis) {
      if (shape[axis] == 1) continue;
      if (common[axis] != 1) graph.require_equal(common[axis], shape[axis], "sizes to broadcast");
      if (common[axis] == 1 || shape[axis].is_constant()) common[axis] = shape[axis];
    }
  }
  return common;
}

Value broadcast(Graph& graph, Value value, const Shape& shape) {
  Shape own = graph.shape(value);
  require(own.size() <= shape.size(), "{} cannot be broadcast to {}", to_string(own),
          to_string(shape));
  own.insert(own.begin(), shape.size() - own.size(), 1);
  value = reshape(graph, value, own);
  return own == shape ? value : graph.add(op::Broadcast{shape}, {value});
}

Value along_axis(Graph& graph, Value vector, int axis, int rank) {
  Shape shape(rank, 1);
  shape.at(axis) = product(graph.shape(vector));
  return reshape(graph, vector, shape);
}

Value reshape(Graph& graph, Value value, const Shape& shape) {
  return graph[value].type.shape == shape ? value : graph.add(op::Reshape{shape}, {value});
}

Value cut(Graph& graph, Value value, int axis, int64_t piece) {
  Shape shape = graph.shape(value);
  shape[axis] = floor_div(shape[axis], piece);
  shape.insert(shape.begin() + axis + 1, piece);
  return reshape(graph, value, shape);
}

Value merge(Graph& graph, Value value, int axis) {
  Shape shape = graph.shape(value);
  shape[axis] *= shape[axis + 1];
  shape.erase(shape.begin() + axis + 1);
  return reshape(graph, value, shape);
}

Value permute(Graph& graph, Value value, const Axes& order) {
  return order == all_axes(graph.rank(value)) ? value : graph.add(op::Permute{order}, {value});
}

Value move_axis(Graph& graph, Value value, int from, int to) {
  Axes order = all_axes(graph.rank(value));
  require(std::min(from, to) >= 0 && std::max(from, to) < graph.rank(value),
          "axis {} cannot move to {} in {}", from, to, to_string(graph.shape(value)));
  order.erase(order.begin() + from);
  order.insert(order.begin() + to, from);
  return permute(graph, value, order);
}

Value slice(Graph& graph, Value value, int axis, const Extent& start, const Extent& length,
            int64_t step) {
  const bool whole = start == 0 && step == 1 && axis >= 0 && axis < graph.rank(value) &&
                     length == graph[value].type.shape[axis];
  return whole ? value : graph.add(op::Slice{axis, start, length, step}, {value});
}

Value pad(Graph& graph, Value value, const Shape& before, const Shape& after, Scalar fill) {
  const Shape none(graph.rank(value), 0);
  return before == none && after == none ? value : graph.add(op::Pad{before, after, fill}, {value});
}

Value pad_to_multiple(Graph& graph, Value value, int axis, int64_t multiple, int64_t fill) {
  const Shape none(graph.rank(value), 0);
  const Extent length = graph.shape(value).at(axis);
  Shape after = none;
  after[axis] = ceil_div(length, multiple) * multiple - length;
  return pad(graph, value, none, after, Scalar::integer(graph.dtype(value), fill));
}

Value concat(Graph& graph, const Values& values, int axis) {
  return values.size() == 1 ? values.front() : graph.add(op::Concat{axis}, values);
}

Value update_slice(Graph& graph, Value value, Value part, int axis, const Extent& start,
                   int64_t step) {
  if (step == 1 && graph.shape(part) == graph.shape(value) && start == 0) return part;
  const int rank = graph.rank(value);
  op::Scatter update{all_axes(rank), Shape(rank, 0), Integers(rank, 1), std::nullopt};
  update.starts.at(axis) = start;
  update.steps.at(axis) = step;
  return graph.add(update, {value, part});
}

Value scatter(Graph& graph, Value value, const Axes& from, const Values& operands,
              std::optional<ElementOp> function) {
  Values all{value};
  all.insert(all.end(), operands.begin(), operands.end());
  return graph.add(op::Scatter{from, Shape(from.size(), 0), Integers(from.size(), 1), function},
                   all);
}

Value reduce(Graph& graph, ElementOp function, Value value, Axes axes) {
  std::ranges::sort(axes);
  return axes.empty() ? value : graph.add(op::Reduce{function, std::move(axes)}, {value});
}

Axes all_axes(int rank) {
  Axes axes(rank);
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

Axes inverse(const Axes& order) {
  Axes undone(order.size());
  for (size_t i = 0; i < order.size(); ++i) undone.at(order[i]) = static_cast<int>(i);
  return undone;
}

}  // namespace vitrify::build
