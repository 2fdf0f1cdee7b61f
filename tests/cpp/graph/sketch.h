#pragma once

#include <algorithm>

#include "graph/build.h"
#include "graph/print.h"
#include "graph/regions.h"

namespace vitrify {

/// A graph with shorthands for tests. Tensors are float32 and row-major unless they say otherwise.
struct Sketch : Graph {
  Extent symbol(int64_t hint, int64_t least = 0, int64_t most = INT64_MAX) {
    return add_symbol({{least, most}, hint});
  }
  Value input(const Shape& shape, DType dtype = DType::F32) {
    return add_input({dtype, shape}, row_major_strides(shape));
  }
  Value weight(const Shape& shape, DType dtype = DType::F32) {
    return add_input({dtype, shape}, row_major_strides(shape), /*is_weight=*/true);
  }
  void output(Value value) { add_output(value, row_major_strides(shape(value))); }

  Value constant(double value) { return build::constant(*this, DType::F32, value); }
  Value map(ElementOp function, const Values& operands) {
    return build::map(*this, function, operands);
  }
  Value plus(Value a, Value b) { return map(ElementOp::Add, {a, b}); }
  Value times(Value a, Value b) { return map(ElementOp::Mul, {a, b}); }
  Value tanh(Value x) { return map(ElementOp::Tanh, {x}); }
  Value relu(Value x) { return map(ElementOp::Max, {x, build::constant(*this, dtype(x), 0)}); }
  Value cast(Value x, DType to) { return build::cast(*this, x, to); }
  Value reshape(Value x, const Shape& to) { return build::reshape(*this, x, to); }
  Value permute(Value x, const Axes& order) { return build::permute(*this, x, order); }
  Value transpose(Value x) { return build::move_axis(*this, x, rank(x) - 1, rank(x) - 2); }
  Value sum(Value x, const Axes& axes) { return build::reduce(*this, ElementOp::Add, x, axes); }
  Value matmul(Value a, Value b) { return add(op::Matmul{}, {a, b}); }
  Value linear(Value x, const Extent& columns) {
    return add(op::Matmul{},
               {x, weight({shape(x).back(), columns}, dtype(x)), weight({columns}, dtype(x))});
  }

  Value integer(double value) { return build::constant(*this, DType::I64, value); }

  /// Applies `body` to a counter and to `carried`, `trips` times.
  Values repeat(Value trips, const Values& carried, const Values& operands,
                const std::function<Values(Value, const Values&)>& body) {
    Values initial{map(ElementOp::Less, {integer(0), trips}), integer(0)};
    initial.insert(initial.end(), carried.begin(), carried.end());
    Values parameters;
    for (const Value value : initial)
      parameters.push_back(build::parameter(*this, (*this)[value].type));
    Values next = body(parameters[1], {parameters.begin() + 2, parameters.end()});
    const Value count = plus(parameters[1], integer(1));
    next.insert(next.begin(), {map(ElementOp::Less, {count, trips}), count});
    const Values last = build::loop(*this, parameters, initial, operands, next);
    return {last.begin() + 2, last.end()};
  }

  Value softmax(Value x, int axis) {
    const Value most = build::reduce(*this, ElementOp::Max, x, {axis});
    const Value powers = map(ElementOp::Exp, {map(ElementOp::Sub, {x, most})});
    return map(ElementOp::Div, {powers, sum(powers, {axis})});
  }

  struct Filter {
    int64_t channels;
    int64_t taps = 1;
    int64_t stride = 1;
    int64_t padding = 0;
    int64_t dilation = 1;
    int64_t groups = 1;
  };

  /// With new weights and a bias, alike along each spatial axis.
  Value convolve(Value x, const Filter& filter) {
    const auto each = [&](int64_t value) { return Integers(rank(x) - 2, value); };
    Shape weights(rank(x), filter.taps);
    weights[0] = filter.channels;
    weights[1] = floor_div(shape(x)[1], filter.groups);
    return add(op::Convolution{each(filter.stride), each(filter.dilation), each(filter.padding),
                               each(filter.padding), filter.groups},
               {x, weight(weights, dtype(x)), weight({filter.channels}, dtype(x))});
  }
};

/// How many of a graph's nodes are this operation, as it is printed.
inline int count(const Graph& graph, std::string_view operation) {
  return static_cast<int>(std::ranges::count_if(
      graph.values(), [&](Value value) { return name(graph[value].operation) == operation; }));
}

inline const Node& result_of(const Graph& graph, int output = 0) {
  return graph[graph.outputs().at(output).value];
}

}  // namespace vitrify
