#include "passes/encoders.h"

#include <array>
#include <cmath>

#include "graph/build.h"

namespace vitrify::passes {
namespace {

using enum ElementOp;
using build::map;
using build::with_number;

/// Cuts an axis into pieces, and adds an axis after it that runs within one.
Value cut(Graph& graph, Value value, int axis, int64_t piece) {
  Shape shape = graph.shape(value);
  shape[axis] = floor_div(shape[axis], piece);
  shape.insert(shape.begin() + axis + 1, piece);
  return build::reshape(graph, value, shape);
}

/// Undoes `cut`.
Value merge(Graph& graph, Value value, int axis) {
  Shape shape = graph.shape(value);
  shape[axis] *= shape[axis + 1];
  shape.erase(shape.begin() + axis + 1);
  return build::reshape(graph, value, shape);
}

Encoded encode_with_offsets(Graph& graph, Format format, Value value, const Axes& axes) {
  const double highest = info(format).highest;
  const Value least = build::reduce(graph, Min, value, axes);
  const Value span = map(graph, Sub, {build::reduce(graph, Max, value, axes), least});
  const Value scales = with_number(graph, Max, with_number(graph, Div, span, highest), least_scale);
  // The offset is the value of the middle code.
  const double middle = (highest + 1) / 2;
  const Value half = with_number(graph, Mul, scales, middle);
  const Value offsets = map(graph, Add, {least, half});
  const Value above = map(graph, Sub, {value, map(graph, Sub, {offsets, half})});
  return {format, build::encode(graph, format, map(graph, Div, {above, scales})), scales, offsets,
          static_cast<int64_t>(middle)};
}

}  // namespace

Value peak(Graph& graph, Value value, const Axes& axes) {
  return build::reduce(graph, Max, map(graph, Abs, {value}), axes);
}

Value scale_for(Graph& graph, Format format, Value peaks) {
  const double reach = (info(format).highest - info(format).lowest) / 2;
  return with_number(graph, Max, with_number(graph, Div, peaks, reach), least_scale);
}

Encoded encode_symmetric(Graph& graph, Format format, Value value, const Axes& axes) {
  const Value scales = scale_for(graph, format, peak(graph, value, axes));
  const Value one = build::constant(graph, DType::F32, 1);
  const Value scaled = info(format).is_integer()
                           ? map(graph, Mul, {value, map(graph, Div, {one, scales})})
                           : map(graph, Div, {value, scales});
  return {format, build::encode(graph, format, scaled), scales};
}

Encoded encode_in_groups(Graph& graph, Format format, Value value, int axis, int64_t group) {
  const Extent length = graph.shape(value)[axis];
  // Repeating the last element leaves the range of a short group as it is.
  const Extent missing = ceil_div(length, group) * group - length;
  if (missing != 0) value = graph.add(op::Extend{axis, 0, missing}, {value});
  const auto encode = info(format).lowest < 0 ? encode_symmetric : encode_with_offsets;
  Encoded encoded = encode(graph, format, cut(graph, value, axis, group), {axis + 1});

  encoded.codes = build::slice(graph, merge(graph, encoded.codes, axis), axis, 0, length);
  const auto repeat = [&](Value each) {
    return build::repeat_in_groups(graph, merge(graph, each, axis), axis, group, length);
  };
  encoded.scales = repeat(encoded.scales);
  if (encoded.offsets) encoded.offsets = repeat(*encoded.offsets);
  return encoded;
}

Value round_to(Graph& graph, Format format, Value value, Value scales) {
  constexpr int exponent_field = 0x7f800000;
  constexpr int single_fraction_bits = 23;
  const FormatInfo& row = info(format);
  value = with_number(graph, Max, map(graph, Div, {value, scales}), row.lowest);
  value = with_number(graph, Min, value, row.highest);
  // Adding a number whose last bit is worth one step of the format rounds to that step.
  const Value bits =
      with_number(graph, And, build::bit_cast(graph, value, DType::I32), exponent_field);
  const Value power = with_number(graph, Max, build::bit_cast(graph, bits, DType::F32),
                                  std::ldexp(1, 1 - row.bias()));
  const Value large =
      with_number(graph, Mul, power, std::ldexp(1.5, single_fraction_bits - row.fraction_bits()));
  return map(graph, Mul, {map(graph, Sub, {map(graph, Add, {value, large}), large}), scales});
}

Pruned prune_two_of_four(Graph& graph, Value weights) {
  const int axis = graph.rank(weights) - 2;
  const Value fours = cut(graph, weights, axis, 4);
  std::array<Value, 4> members;
  std::array<Value, 4> sizes;
  std::array<Value, 4> places;
  for (int i = 0; i < 4; ++i) {
    members[i] = build::slice(graph, fours, axis + 1, i, 1);
    sizes[i] = map(graph, Abs, {build::cast(graph, members[i], DType::F32)});
    places[i] = build::constant(graph, DType::U8, i);
  }
  const auto stays = [&](int i) {
    Value betters = build::constant(graph, DType::I32, 0);
    for (int other = 0; other < 4; ++other) {
      if (other == i) continue;
      const Value is_better = map(graph, other < i ? LessEqual : Less, {sizes[i], sizes[other]});
      betters = map(graph, Add, {betters, build::cast(graph, is_better, DType::I32)});
    }
    return with_number(graph, Less, betters, 2);
  };
  const auto first_and_last = [&](const std::array<Value, 4>& of) {
    const auto pick = [&](int best, int next, int rest) {
      const Value otherwise = map(graph, Select, {stays(next), of[next], of[rest]});
      return map(graph, Select, {stays(best), of[best], otherwise});
    };
    return merge(graph, build::concat(graph, {pick(0, 1, 2), pick(3, 2, 1)}, axis + 1), axis);
  };
  return {first_and_last(members), first_and_last(places)};
}

}  // namespace vitrify::passes
