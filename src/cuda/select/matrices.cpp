#include "cuda/select/matrices.h"

#include <algorithm>

#include <cmath>

#include "base/checked.h"
#include "cuda/select/assemblies.h"
#include "graph/build.h"
#include "graph/views.h"
#include "kernel/kernel.h"
#include "passes/hoist.h"
#include "passes/select.h"

namespace vitrify::cuda {
namespace {

bool is_read_in_place(const Graph& graph, Value matrix) {
  Shape index = generic_index(graph.shape(matrix));
  Value source = matrix;
  for (; is_view(graph[source]); source = graph[source].operands[0]) {
    index = source_index(graph, graph[source], index);
  }
  const auto* input = graph[source].as<op::Input>();
  return input &&
         lies_in_chunks(graph[matrix].type, dot(index, graph.inputs()[input->position].strides));
}

/// As where attention's heads are joined. Its producer can as well write it in that order, and the
/// copy engine can then read it.
bool joins_far_axes(const Graph& graph, Value matrix) {
  Value source = matrix;
  while (is_rearrangement(graph[source])) source = graph[source].operands[0];
  return !is_view(graph[source]) && !graph[source].is<op::Input>() &&
         !stride_along(element_shown(graph, matrix), graph.rank(matrix) - 1);
}

}  // namespace

Value transposed(Graph& graph, Value matrix) {
  const int last = graph.rank(matrix) - 1;
  return build::move_axis(graph, matrix, last, last - 1);
}

bool fits_any_float(const Scalar& number) {
  return number.as_real() == 0 || std::isinf(number.as_real());
}

std::optional<Value> narrowed(Graph& graph, Value value, DType half) {
  Node node = graph[value];
  if (node.type.dtype == half) return value;
  if (size_in_bytes(node.type.dtype) == 1) return build::cast(graph, value, half);
  if (is_widening_cast(graph, node)) return narrowed(graph, node.operands[0], half);
  if (auto* pad = std::get_if<op::Pad>(&node.operation)) {
    if (pad->fill != Scalar::integer(node.type.dtype, 0)) return std::nullopt;
    pad->fill = Scalar::integer(half, 0);
  } else if (!is_view(node) && !node.is<op::Concat, op::Materialize>()) {
    return std::nullopt;
  }
  for (Value& operand : node.operands) {
    const std::optional<Value> narrow = narrowed(graph, operand, half);
    if (!narrow) return std::nullopt;
    operand = *narrow;
  }
  return graph.add(node.operation, node.operands);
}

Values as_multiplied(Graph& graph, Values operands) {
  const DType dtype = graph.dtype(operands[0]);
  if (dtype != DType::F32) {
    // The low bits of a sum do not depend on its width.
    const DType wide = size_in_bytes(dtype) < 4 ? DType::I32 : dtype;
    for (Value& operand : operands) operand = build::cast(graph, operand, wide);
    return operands;
  }
  for (const DType half : {DType::F16, DType::BF16}) {
    Values narrow;
    for (const Value operand : operands) {
      if (const std::optional<Value> each = narrowed(graph, operand, half)) narrow.push_back(*each);
    }
    if (narrow.size() == operands.size()) return narrow;
  }
  return operands;
}

Value in_whole_chunks(Graph& graph, Value value) {
  constexpr int64_t most_selected = 4;
  const int length = chunk_length(graph.dtype(value));
  if (divide_exactly(graph.shape(value).back(), length)) return value;
  const int last = graph.rank(value) - 1;
  Shape shape = graph.shape(value);
  if (!shape[last].is_constant() || shape[last].constant_term() > most_selected) {
    return graph.add(op::Materialize{}, {build::pad_to_multiple(graph, value, last, length)});
  }
  // So few, such as a picture's colours, that one thread writes the whole chunk.
  const int64_t count = std::exchange(shape[last], 1).constant_term();
  Values parts(checked::round_up(count, length),
               build::full(graph, shape, Scalar::integer(graph.dtype(value), 0)));
  for (int64_t i = 0; i < count; ++i) parts[i] = build::slice(graph, value, last, i, 1);
  return graph.add(op::Materialize{}, {concat_by_selects(graph, parts, last)});
}

Value add_parts(Graph& graph, Value parts) {
  const Shape shape = graph.shape(parts);
  Value sum = build::slice(graph, parts, 0, 0, 1);
  for (int64_t part = 1; part < shape[0].constant_term(); ++part) {
    sum = build::map(graph, ElementOp::Add, {sum, build::slice(graph, parts, 0, part, 1)});
  }
  return build::reshape(graph, sum, {shape.begin() + 1, shape.end()});
}

bool Selection::is_from_weights(const Graph& graph, Value value) {
  const auto passes_on = [&](Value operand) -> bool {
    return from_weights_[operand.index] && !passes::stops_hoisting(graph[operand]);
  };
  while (std::ssize(from_weights_) <= value.index) {
    const Node& node = graph[{static_cast<int>(from_weights_.size())}];
    const auto* input = node.as<op::Input>();
    from_weights_.push_back(input ? graph.inputs()[input->position].is_weight
                                  : std::ranges::all_of(node.operands, passes_on));
  }
  return from_weights_[value.index];
}

Value Selection::as_matrix(Graph& graph, Value matrix) {
  Shape shape = graph.shape(matrix);
  Value once = in_whole_chunks(graph, passes::without_repeats(graph, matrix));
  const bool moves = is_from_weights(graph, once)
                         ? !graph[once].is<op::Materialize>() && !is_read_in_place(graph, once)
                         : joins_far_axes(graph, once);
  if (moves) once = graph.add(op::Materialize{}, {once});
  if (without_views(graph, once) == without_views(graph, matrix)) return matrix;
  shape.back() = graph.shape(once).back();
  return build::broadcast(graph, once, shape);
}

}  // namespace vitrify::cuda
