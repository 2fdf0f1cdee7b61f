#include "cpu/select/attention.h"

#include "cpu/select/integer_matmul.h"
#include "cpu/select/matmul.h"
#include "cpu/select/operations.h"
#include "graph/build.h"
#include "passes/encoders.h"
#include "passes/select.h"

namespace vitrify::cpu {
namespace {

/// With fewer panels of queries, copying keys and values costs more than it saves.
constexpr int64_t many_query_panels = 16;
/// A loop for each query is faster than a vector that they fill only this part of. If their number
/// is unknown there is no narrower panel, so a whole panel is what they must fill. Both hold with
/// AVX2 and with AVX-512.
constexpr int64_t least_part_of_vector = 2;
constexpr int64_t least_part_of_panel = 4;
/// With fewer keys or a shorter depth, narrowing the operands takes as long as it saves.
constexpr int64_t least_narrowed_keys = 64;
constexpr int64_t least_narrowed_depth = 16;

using enum ElementOp;

/// `operands` are those of `DotAttention`, but for their padding, and with V as it was given.
Value attend_by_dots(Graph& graph, const Packing& packing, const op::Attention& attention,
                     Values operands) {
  const int last = graph.rank(operands[0]) - 1;
  const Shape values = graph.shape(operands[2]);
  const AttentionPadding padding = attention_padding(packing);
  operands[2] = build::move_axis(graph, operands[2], last, last - 1);
  for (const int i : {0, 1, 2}) {
    Shape after(last + 1, 0);
    for (const auto& [axis, multiple] :
         {std::pair(last - 1, i == 0 ? 1 : padding.rows), {last, padding.depth}}) {
      const Extent length = graph.shape(operands[i])[axis];
      after[axis] = ceil_div(length, multiple) * multiple - length;
    }
    const Scalar zero = Scalar::integer(graph.dtype(operands[i]), 0);
    operands[i] = graph.add(op::Materialize{},
                            {build::pad(graph, operands[i], Shape(last + 1, 0), after, zero)});
  }
  return graph.add(operation(DotAttention{attention, values[last - 1], values[last]}), operands);
}

std::optional<Value> attend_in_bfloat16(Graph& graph, const Target& target,
                                        const op::Attention& attention, Values operands) {
  const std::optional<Packing> packing = bfloat16_packing(target, INT64_MAX);
  if (!packing) return std::nullopt;
  for (Value& matrix : std::span(operands).first(3)) {
    const std::optional<Value> half = as_bfloat16(graph, matrix);
    if (!half) return std::nullopt;
    matrix = *half;
  }
  return attend_by_dots(graph, *packing, attention, operands);
}

/// For each key, whether some query sees it, as [batch..., keys, 1].
Value find_seen_keys(Graph& graph, const op::Attention& attention, const Values& operands) {
  const int last = graph.rank(operands[0]) - 1;
  const Extent keys = graph.shape(operands[1])[last - 1];
  const Value limit =
      graph.add(op::Size{attention.causal ? graph.shape(operands[0])[last - 1] : keys});
  const Value places = build::along_axis(graph, graph.add(op::Iota{keys}), last - 1, last + 1);
  const Value is_reached = build::map(graph, Less, {places, limit});
  if (operands.size() < 4) return is_reached;
  const Value bias = passes::without_repeats(graph, operands[3]);
  const Value most =
      build::move_axis(graph, build::reduce(graph, Max, bias, {last - 1}), last, last - 1);
  const Value hiding = build::constant(graph, DType::F32, op::Attention::hiding_bias);
  return build::map(graph, And, {is_reached, build::map(graph, Less, {hiding, most})});
}

/// With a scale for each query, each key, and each column of the values. As in SageAttention, the
/// keys first lose their mean: it is often most of a key, and adds the same to all of a query's
/// scores. Keys that are hidden, which may hold anything, have no say in that or in a scale.
Value attend_in_int8(Graph& graph, const Target& target, op::Attention attention, Values operands) {
  const int last = graph.rank(operands[0]) - 1;
  Shape scores = graph.shape(operands[0]);
  scores[last] = graph.shape(operands[1])[last - 1];
  const Value is_seen = find_seen_keys(graph, attention, operands);
  const auto if_seen = [&](Value matrix) {
    return build::map(graph, Select, {is_seen, matrix, build::constant(graph, DType::F32, 0)});
  };
  const Value count = build::with_number(
      graph, Max, build::reduce(graph, Add, build::cast(graph, is_seen, DType::F32), {last - 1}),
      1);
  const Value mean =
      build::map(graph, Div, {build::reduce(graph, Add, if_seen(operands[1]), {last - 1}), count});
  const auto encode = [&](Value matrix, int axis) {
    return passes::encode_symmetric(graph, Format::Int8, matrix, {axis});
  };
  const Encoded queries = encode(operands[0], last);
  const Encoded keys = encode(if_seen(build::map(graph, Sub, {operands[1], mean})), last);
  const Encoded values = encode(if_seen(operands[2]), last - 1);
  const DotOperand left = for_integer_dot(graph, target, keys.codes, 0, Format::Int8);
  const Value totals =
      build::reduce(graph, Add, build::cast(graph, queries.codes, DType::F32), {last});

  std::ranges::copy(Values{queries.codes, left.value, values.codes}, operands.begin());
  for (const Value each :
       {build::with_number(graph, Mul, totals, static_cast<double>(left.zero)),
        build::with_number(graph, Mul, queries.scales, attention.scale.as_real()),
        build::move_axis(graph, keys.scales, last, last - 1)}) {
    operands.push_back(build::broadcast(graph, graph.add(op::Materialize{}, {each}), scores));
  }
  attention.scale = Scalar::real(DType::F32, 1);
  const Packing packing = packing_for_dot(target, graph.dtype(left.value));
  return build::map(graph, Mul,
                    {attend_by_dots(graph, packing, attention, operands), values.scales});
}

std::optional<Value> attend_narrowly(Graph& graph, const Target& target,
                                     const op::Attention& attention, const Values& operands,
                                     bool may_quantize) {
  const Shape keys = graph.shape(operands[1]);
  if (graph.dtype(operands[0]) != DType::F32 || keys.end()[-2].range().high < least_narrowed_keys ||
      keys.back().constant().value_or(0) < least_narrowed_depth) {
    return std::nullopt;
  }
  // Without VNNI, x86 multiplies bytes too slowly to pay for the rounding.
  if (may_quantize && target.isa.integer_dot().value_or(DType::I16) != DType::I16) {
    return attend_in_int8(graph, target, attention, operands);
  }
  return attend_in_bfloat16(graph, target, attention, operands);
}

}  // namespace

Value attend(Graph& graph, const Target& target, const op::Attention& attention, Values operands,
             bool may_quantize) {
  const Extent queries = graph.shape(operands[0]).end()[-2];
  const int64_t width = target.panel_width(graph.dtype(operands[0]));
  const int64_t few = queries.is_constant()
                          ? target.tile_lanes(graph.dtype(operands[0])) / least_part_of_vector
                          : width / least_part_of_panel;
  if (!attention.causal && queries.range().high <= few && graph.shape(operands[0]).back() != 0) {
    // Decoding: there are too few queries to fill the lanes, so vectors lie along the depth and the
    // columns instead. The scores are stored, but are far smaller than the keys.
    return passes::attend_row_by_row(graph, attention, operands);
  }
  if (const auto result = attend_narrowly(graph, target, attention, operands, may_quantize)) {
    return *result;
  }
  // Every panel of queries reads all the keys and values. Where there are many panels, it pays to
  // copy each head's into one run of memory, which suits the caches and the prefetcher.
  if (graph.estimate(queries) >= many_query_panels * width) {
    for (const int i : {1, 2}) operands[i] = graph.add(op::Materialize{}, {operands[i]});
  }
  return graph.add(attention, operands);
}

}  // namespace vitrify::cpu
