#include "passes/encoders.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "graph/analysis.h"
#include "graph/build.h"
#include "graph/views.h"

namespace vitrify::passes {
namespace {

using enum ElementOp;
using build::cut;
using build::map;
using build::merge;
using build::with_number;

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

Value times_reciprocal(Graph& graph, Value value, Value scales) {
  return map(graph, Mul, {value, map(graph, Div, {build::constant(graph, DType::F32, 1), scales})});
}

Value nearest_number(Graph& graph, Format format, Value value) {
  constexpr int exponent_field = 0x7f800000;
  const FormatInfo& row = info(format);
  value = with_number(graph, Min, with_number(graph, Max, value, row.lowest), row.highest);
  // Adding a number whose last bit is worth one step of the format rounds to that step.
  const Value bits =
      with_number(graph, And, build::bit_cast(graph, value, DType::I32), exponent_field);
  const Value power = with_number(graph, Max, build::bit_cast(graph, bits, DType::F32),
                                  std::ldexp(1, 1 - row.bias()));
  const Value large =
      with_number(graph, Mul, power, std::ldexp(1.5, single_fraction_bits - row.fraction_bits()));
  return map(graph, Sub, {map(graph, Add, {value, large}), large});
}

bool is_never_negative(const Graph& graph, Value root) {
  PerValue<bool> known(graph);
  const auto is_known = [&](Value value) -> bool { return known[value]; };
  for (const Value value : ancestors(graph, {root})) {
    const Node& node = graph[value];
    if (!is_float(node.type.dtype)) continue;
    if (const auto* constant = node.as<op::Constant>()) {
      known[value] = constant->value.as_real() >= 0;
    } else if (const auto* pad = node.as<op::Pad>()) {
      // Pooling pads with minus infinity, which no code could stand for anyway.
      const double fill = pad->fill.as_real();
      known[value] = is_known(node.operands[0]) && (fill >= 0 || std::isinf(fill));
    } else if (node.is(Max)) {
      known[value] = std::ranges::any_of(node.operands, is_known);
    } else if (is_view(node) || node.is<op::Concat, op::Reduce>() || node.is(Cast) ||
               node.is(Min) || node.is(Add) || node.is(Mul) || node.is(Div)) {
      known[value] = std::ranges::all_of(node.operands, is_known);
    }
  }
  return known[root];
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
  const Value scaled = info(format).is_integer() ? times_reciprocal(graph, value, scales)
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

Value through_bytes(Graph& graph, Value value, Value peaks) {
  constexpr double highest = 255;
  const bool is_unsigned = is_never_negative(graph, value);
  const Value scales =
      scale_for(graph, Format::Int8, is_unsigned ? with_number(graph, Mul, peaks, 0.5) : peaks);
  const Value scaled = times_reciprocal(graph, value, scales);
  const Value codes =
      is_unsigned
          ? build::cast(graph, map(graph, Round, {with_number(graph, Min, scaled, highest)}),
                        DType::U8)
          : build::encode(graph, Format::Int8, scaled);
  return build::decode(graph, {Format::Int8, codes, scales});
}

Value round_to(Graph& graph, Format format, Value value, Value scales) {
  return map(graph, Mul, {nearest_number(graph, format, map(graph, Div, {value, scales})), scales});
}

std::optional<Rounded> as_rounded(Graph& graph, Format format, Value value) {
  Value source = value;
  for (const ElementOp function : {Mul, Sub, Add, Min, Max}) {
    if (!graph[source].is(function)) return std::nullopt;
    source = graph[source].operands[0];
  }
  // Equal work has equal values, so building it again finds what is there.
  const Rounded parts{graph[value].operands[0], graph[value].operands[1]};
  if (graph.dtype(source) != DType::F32 || nearest_number(graph, format, source) != parts.numbers) {
    return std::nullopt;
  }
  return parts;
}

Pruned prune_two_of_four(Graph& graph, Value weights) {
  const int axis = graph.rank(weights) - 2;
  const Value fours = cut(graph, weights, axis, 4);
  std::array<Value, 4> members;
  std::array<Value, 4> sizes;
  std::array<Value, 4> places;
  for (int i = 0; i < 4; ++i) {
    members[i] = build::slice(graph, fours, axis + 1, i, 1);
    // By their bits, a NaN is the largest of all, and stays.
    const Value size = map(graph, Abs, {build::cast(graph, members[i], DType::F32)});
    sizes[i] = build::bit_cast(graph, size, DType::I32);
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
