#include "cuda/select/packing.h"

#include "graph/build.h"

namespace vitrify::cuda {
namespace {

using enum ElementOp;
using build::map;
using build::with_number;

/// The rows that one load of a warp's takes from each matrix.
constexpr int64_t band_rows = 8;

/// [N, K] codes as bytes.
Value pack_codes(Graph& graph, Value codes, int bits) {
  const Extent rows = graph.shape(codes)[0];
  const Extent steps = floor_div(graph.shape(codes)[1], 16);
  const auto flat = [&](Value bytes) {
    return build::reshape(graph, bytes, {rows, floor_div(product(graph.shape(bytes)), rows)});
  };
  codes = build::bit_cast(graph, codes, DType::U8);
  if (bits == 4) {
    // [row, pair of steps, step, r, t, h]
    codes = build::reshape(graph, codes, {rows, floor_div(steps, 2), 2, 2, 4, 2});
    codes = build::permute(graph, codes, {0, 1, 4, 5, 2, 3});
    const Value high = with_number(graph, ShiftLeft, build::slice(graph, codes, 5, 1, 1), 4);
    return flat(map(graph, Or, {build::slice(graph, codes, 5, 0, 1), high}));
  }
  codes = build::move_axis(graph, build::reshape(graph, codes, {rows, steps, 2, 4, 2}), 2, 4);
  if (bits == 8) return flat(codes);
  codes = build::reshape(graph, codes, {rows, floor_div(steps, 4), 4, chunk_bytes});
  Values chunks;
  for (int step = 0; step < 3; ++step) {
    const Value rest =
        with_number(graph, ShiftRight, build::slice(graph, codes, 2, 3, 1), 4 - 2 * step);
    const Value own = with_number(graph, ShiftLeft, build::slice(graph, codes, 2, step, 1), 2);
    chunks.push_back(map(graph, Or, {own, with_number(graph, And, rest, 3)}));
  }
  return flat(build::concat(graph, chunks, 2));
}

Value as_words(Graph& graph, Value words, int64_t groups_in_slice) {
  words = build::pad_to_multiple(graph, words, 0, groups_in_slice);
  return graph.add(op::Materialize{},
                   {build::pad_to_multiple(graph, words, 1, chunk_length(DType::I32))});
}

}  // namespace

Value pack_rows(Graph& graph, const Matmul& how, Value elements, int64_t slice_depth) {
  const Extent count = graph.shape(elements)[1];
  Value rows = build::pad_to_multiple(graph, build::move_axis(graph, elements, 1, 0), 1,
                                      slice_depth / (how.is_sparse ? 2 : 1));
  if (how.codes) rows = pack_codes(graph, rows, info(*how.codes).bits);
  rows = build::cut(graph, rows, 1, how.stored_length(slice_depth));
  rows = build::cut(graph, build::pad_to_multiple(graph, rows, 0, band_rows), 0, band_rows);
  rows = graph.add(op::Materialize{}, {build::move_axis(graph, rows, 1, 2)});
  rows = build::merge(graph, build::merge(graph, build::move_axis(graph, rows, 2, 1), 2), 0);
  return build::slice(graph, rows, 0, 0, count);
}

std::pair<Value, Value> in_order(Graph& graph, Value kept, Value places) {
  const auto member = [&](Value pairs, int which) {
    return build::slice(graph, build::cut(graph, pairs, 0, 2), 1, which, 1);
  };
  const Value is_ordered = map(graph, Less, {member(places, 0), member(places, 1)});
  const auto ordered = [&](Value pairs) {
    const Value first = member(pairs, 0);
    const Value second = member(pairs, 1);
    const Values both{map(graph, Select, {is_ordered, first, second}),
                      map(graph, Select, {is_ordered, second, first})};
    return build::merge(graph, build::concat(graph, both, 1), 0);
  };
  return {ordered(kept), ordered(places)};
}

Value pack_places(Graph& graph, Value places, int64_t slice_depth) {
  constexpr int in_word = Matmul::places_group / 2;
  places = build::pad_to_multiple(graph, places, 1, chunk_length(DType::I32));
  places = build::cut(graph, build::pad_to_multiple(graph, places, 0, slice_depth / 2), 0, in_word);
  Value words = build::constant(graph, DType::I32, 0);
  for (int i = 0; i < in_word; ++i) {
    Value place = build::cast(graph, build::slice(graph, places, 1, i, 1), DType::I32);
    // The two must differ, even in the padding.
    if (i % 2 == 1) place = with_number(graph, Max, place, 1);
    words = map(graph, Or, {words, with_number(graph, ShiftLeft, place, 2 * i)});
  }
  return as_words(graph, build::merge(graph, words, 0), 1);
}

Value pack_factors(Graph& graph, const Encoded& encoded, int64_t group, DType half,
                   int64_t slice_depth) {
  const Shape shape = graph.shape(encoded.codes);
  const auto bits_of = [&](Value factors) {
    factors = build::broadcast(graph, one_per_group(graph, factors, 0, group),
                               {ceil_div(shape[0], group), shape[1]});
    const Value bits = build::bit_cast(graph, build::cast(graph, factors, half), DType::I16);
    return with_number(graph, And, build::cast(graph, bits, DType::I32), 0xffff);
  };
  Value words = bits_of(encoded.scales);
  if (encoded.offsets) {
    words = map(graph, Or, {words, with_number(graph, ShiftLeft, bits_of(*encoded.offsets), 16)});
  }
  return as_words(graph, words, std::max<int64_t>(slice_depth / group, 1));
}

}  // namespace vitrify::cuda
