#include "passes/expand_encodings.h"

#include <algorithm>

#include "graph/build.h"
#include "graph/encoded.h"
#include "graph/rewrite.h"

namespace vitrify::passes {
namespace {

using enum ElementOp;
using build::with_number;

Value in_units(Graph& graph, const FormatInfo& format, Value codes) {
  if (format.is_integer()) return build::cast(graph, codes, DType::F32);
  const Value bits = build::cast(graph, codes, DType::I32);
  const int sign_bit = 1 << (format.bits - 1);
  const Value magnitude = with_number(graph, ShiftLeft, with_number(graph, And, bits, sign_bit - 1),
                                      format.shift_in_half());
  const Value sign =
      with_number(graph, ShiftLeft, with_number(graph, And, bits, sign_bit), 16 - format.bits);
  const Value half = build::cast(graph, build::map(graph, Or, {sign, magnitude}), DType::I16);
  return build::cast(graph, build::bit_cast(graph, half, DType::F16), DType::F32);
}

Value expand(Graph& graph, const Encoded& encoded) {
  const FormatInfo& format = info(encoded.format);
  Value value = in_units(graph, format, encoded.codes);
  if (!format.is_integer()) value = with_number(graph, Mul, value, format.unit());
  if (encoded.zero != 0) value = with_number(graph, Sub, value, static_cast<double>(encoded.zero));
  value = build::map(graph, Mul, {value, encoded.scales});
  return encoded.offsets ? build::map(graph, Add, {value, *encoded.offsets}) : value;
}

Value spread(Graph& graph, const Values& operands) {
  const int axis = graph.rank(operands[0]) - 2;
  const auto member = [&](Value value, int which) {
    return build::slice(graph, build::cut(graph, value, axis, 2), axis + 1, which, 1);
  };
  const Value place = build::along_axis(
      graph, build::cast(graph, graph.add(op::Iota{4}), DType::U8), axis + 1, axis + 3);
  Value dense = build::constant(graph, graph.dtype(operands[0]), 0);
  for (const int which : {0, 1}) {
    const Value is_here = build::map(graph, Equal, {member(operands[1], which), place});
    dense = build::map(graph, Select, {is_here, member(operands[0], which), dense});
  }
  return build::merge(graph, dense, axis);
}

/// Decodes only what is gathered, so that a table stays encoded.
Graph gather_codes(const Graph& graph) {
  return Rewriter::run(graph, [&](Rewriter& rewriter, Value value) -> std::optional<Value> {
    if (!graph[value].is<op::Gather>()) return std::nullopt;
    Graph& out = rewriter.graph();
    Values operands = rewriter.operands(value);
    std::optional<Encoded> table = as_encoded(out, operands[0]);
    if (!table) return std::nullopt;
    const auto gather = [&](Value& part) {
      operands[0] = part;
      part = out.add(graph[value].operation, operands);
    };
    gather(table->codes);
    gather(table->scales);
    if (table->offsets) gather(*table->offsets);
    return build::decode(out, *table);
  });
}

}  // namespace

Graph expand_encodings(const Graph& graph) {
  const auto is_encoded = [&](Value value) { return graph[value].is<op::Decode, op::Spread>(); };
  if (std::ranges::none_of(graph.values(), is_encoded)) return graph;
  const Graph old = gather_codes(graph);
  return Rewriter::run(old, [&](Rewriter& rewriter, Value value) -> std::optional<Value> {
    const Node& node = old[value];
    Graph& out = rewriter.graph();
    if (node.is<op::Spread>()) return spread(out, rewriter.operands(value));
    if (!node.is<op::Decode>()) return std::nullopt;
    return expand(out, *as_encoded(out, out.add(node.operation, rewriter.operands(value))));
  });
}

}  // namespace vitrify::passes
