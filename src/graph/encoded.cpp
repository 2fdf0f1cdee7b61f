#include "graph/encoded.h"

#include <cmath>
#include <numeric>

#include "graph/build.h"
#include "graph/views.h"

namespace vitrify {
namespace {

using enum ElementOp;

constexpr int single_bias = 127;

Value encode_float(Graph& graph, const FormatInfo& format, Value value) {
  using build::with_number;
  const auto bits_of = [&](Value x) { return build::bit_cast(graph, x, DType::I32); };
  const Value magnitude = with_number(graph, Min, build::map(graph, Abs, {value}), format.highest);

  const int dropped = single_fraction_bits - format.fraction_bits();
  const Value bits = with_number(graph, Sub, bits_of(magnitude),
                                 (single_bias - format.bias()) << single_fraction_bits);
  const Value odd = with_number(graph, And, with_number(graph, ShiftRight, bits, dropped), 1);
  const Value nudged =
      build::map(graph, Add, {with_number(graph, Add, bits, (1 << (dropped - 1)) - 1), odd});
  const Value normal = with_number(graph, Min, with_number(graph, ShiftRight, nudged, dropped),
                                   (1 << (format.bits - 1)) - 1);

  const double least_normal = std::ldexp(1, 1 - format.bias());
  const Value steps =
      with_number(graph, Mul, magnitude, (1 << format.fraction_bits()) / least_normal);
  const Value subnormal = build::cast(graph, build::map(graph, Round, {steps}), DType::I32);

  const Value code = build::map(
      graph, Select, {with_number(graph, Less, magnitude, least_normal), subnormal, normal});
  const Value sign = with_number(graph, And, with_number(graph, ShiftRight, bits_of(value), 31),
                                 1 << (format.bits - 1));
  return build::map(graph, Or, {code, sign});
}

}  // namespace

Value build::encode(Graph& graph, Format format, Value value) {
  const FormatInfo& row = info(format);
  if (!row.is_integer()) return cast(graph, encode_float(graph, row, value), row.dtype);
  const Value within =
      with_number(graph, Min, with_number(graph, Max, value, row.lowest), row.highest);
  return cast(graph, map(graph, Round, {within}), row.dtype);
}

Value build::decode(Graph& graph, const Encoded& encoded) {
  const Shape shape = graph.shape(encoded.codes);
  Values operands{encoded.codes, broadcast(graph, encoded.scales, shape)};
  if (encoded.offsets) operands.push_back(broadcast(graph, *encoded.offsets, shape));
  return graph.add(op::Decode{encoded.format, encoded.zero}, operands);
}

Value build::repeat_in_groups(Graph& graph, Value value, int axis, int64_t group,
                              const Extent& length) {
  value = cut(graph, value, axis, 1);
  Shape repeated = graph.shape(value);
  repeated[axis + 1] = group;
  return slice(graph, merge(graph, broadcast(graph, value, repeated), axis), axis, 0, length);
}

std::optional<Encoded> as_encoded(Graph& graph, Value value) {
  const Node node = graph[value];
  if (const auto* decode = node.as<op::Decode>()) {
    const Values& parts = node.operands;
    return Encoded{decode->format, parts[0], parts[1],
                   parts.size() > 2 ? std::optional(parts[2]) : std::nullopt, decode->zero};
  }
  std::optional<Encoded> encoded =
      is_view(node) ? as_encoded(graph, node.operands[0]) : std::nullopt;
  if (!encoded) return std::nullopt;
  encoded->codes = graph.add(node.operation, {encoded->codes});
  encoded->scales = graph.add(node.operation, {encoded->scales});
  if (encoded->offsets) encoded->offsets = graph.add(node.operation, {*encoded->offsets});
  return encoded;
}

int64_t group_along(const Graph& graph, Value value, int axis) {
  const Extent element = element_shown(graph, value);
  if (!element.depends_on(axis)) return 0;
  const Extent length = graph.shape(value)[axis];
  const int within = graph.rank(value);
  int64_t longest = 1;
  element.for_each_atom([&](const Atom& atom) {
    if (atom.kind != Atom::Kind::FloorDiv) return;
    const int64_t group = atom.right.constant().value_or(0);
    if (group <= longest) return;
    const Extent index =
        Extent::variable(axis, ceil_div(length, group)) * group + Extent::variable(within, group);
    if (!element.substitute(axis, index).depends_on(within)) longest = group;
  });
  return longest;
}

int64_t group_along(const Graph& graph, const Encoded& encoded, int axis) {
  return std::gcd(group_along(graph, encoded.scales, axis),
                  encoded.offsets ? group_along(graph, *encoded.offsets, axis) : 0);
}

Value one_per_group(Graph& graph, Value value, int axis, int64_t group) {
  const Extent element = element_shown(graph, value);
  for (int each = 0; const Extent& length : graph.shape(value)) {
    if (!element.depends_on(each) && length.range().low > 0) {
      value = build::slice(graph, value, each, 0, 1);
    } else if (each == axis && group > 0) {
      value = build::slice(graph, value, each, 0, ceil_div(length, group), group);
    }
    ++each;
  }
  return value;
}

}  // namespace vitrify
