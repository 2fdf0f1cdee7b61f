#include "cpu/select/panels.h"

#include "base/checked.h"
#include "graph/build.h"
#include "graph/views.h"
#include "passes/select.h"

namespace vitrify::cpu {
namespace {

using enum ElementOp;

/// Shorter groups would hold more bytes of scales than the filling that they save.
constexpr int64_t least_halved_group = 64;

/// Packs each column of a matrix of integers into words.
Value pack_bits(Graph& graph, Value matrix, const BitStream& stream) {
  const int axis = graph.rank(matrix) - 2;
  const int period = stream.period();
  matrix = build::cut(graph, matrix, axis, period);

  Values words(stream.words_for(period), build::constant(graph, DType::I32, 0));
  for (int i = 0; i < period; ++i) {
    const Value element =
        build::cast(graph, build::slice(graph, matrix, axis + 1, i, 1), DType::I32);
    const Value field = build::with_number(graph, And, element, (1 << stream.bits) - 1);
    const auto place = [&](int word, ElementOp direction, int count) {
      words[word] =
          build::map(graph, Or, {words[word], build::with_number(graph, direction, field, count)});
    };
    const int word = i / stream.ways * stream.bits / stream.lane_bits();
    const int shift = i / stream.ways * stream.bits % stream.lane_bits();
    place(word, ShiftLeft, i % stream.ways * stream.lane_bits() + shift);
    if (shift + stream.bits > stream.lane_bits()) {
      place(word + 1, ShiftRight, stream.lane_bits() - shift);
    }
  }
  for (Value& word : words) word = build::cast(graph, word, stream.word);
  return build::merge(graph, build::concat(graph, words, axis + 1), axis);
}

/// The first or the second of each two rows.
Value of_each_pair(Graph& graph, Value matrix, int which) {
  const int axis = graph.rank(matrix) - 2;
  return build::slice(graph, build::cut(graph, matrix, axis, 2), axis + 1, which, 1);
}

/// The elements that 2:4 sparsity keeps, each two in the order of their places.
Value in_order(Graph& graph, Value kept, Value places) {
  const int axis = graph.rank(kept) - 2;
  const Value is_swapped =
      build::map(graph, Less, {of_each_pair(graph, places, 1), of_each_pair(graph, places, 0)});
  const Value first = of_each_pair(graph, kept, 0);
  const Value second = of_each_pair(graph, kept, 1);
  const Values pair{build::map(graph, Select, {is_swapped, second, first}),
                    build::map(graph, Select, {is_swapped, first, second})};
  return build::merge(graph, build::concat(graph, pair, axis + 1), axis);
}

Value masks_of(Graph& graph, Value places) {
  const Value bits =
      build::map(graph, ShiftLeft,
                 {build::constant(graph, DType::I32, 1), build::cast(graph, places, DType::I32)});
  const Value masks =
      build::map(graph, Or, {of_each_pair(graph, bits, 0), of_each_pair(graph, bits, 1)});
  return build::merge(graph, masks, graph.rank(places) - 2);
}

/// Packs what `transform` makes of a matrix, once along each batch axis that repeats it.
Value pack_transformed(Graph& graph, Value matrix, int64_t width,
                       const std::function<Value(Value)>& transform) {
  const int last = graph.rank(matrix) - 1;
  Shape batch = graph.shape(matrix);
  batch.resize(last - 1);

  matrix = transform(passes::without_repeats(graph, as_stored(graph, matrix)));
  Shape shape = graph.shape(matrix);
  const Extent panels = ceil_div(shape[last], width);
  // The lanes past the last column are computed and never stored, so any finite filler serves.
  if (const Extent filler = panels * width - shape[last]; filler != 0) {
    matrix = graph.add(op::Extend{last, 0, filler}, {matrix});
  }
  shape[last] = panels;
  shape.emplace_back(width);
  const Value cut = build::move_axis(graph, build::reshape(graph, matrix, shape), last, last - 1);
  batch.insert(batch.end(), {panels, shape[last - 1], width});
  return build::broadcast(graph, graph.add(op::Materialize{}, {cut}), batch);
}

}  // namespace

Value pack_panels(Graph& graph, Value matrix, int64_t width) {
  return pack_transformed(graph, matrix, width, std::identity());
}

Values pack_right_side(Graph& graph, const Packing& packing, Value matrix, int64_t multiple,
                       int64_t width) {
  const int axis = graph.rank(matrix) - 2;
  const auto pack = [&](Value part, int64_t rows, const std::optional<BitStream>& stream,
                        const std::function<Value(Value)>& first = std::identity()) {
    return pack_transformed(graph, part, width, [&](Value once) {
      once = first(once);
      if (stream && is_half(graph.dtype(once))) once = build::bit_cast(graph, once, DType::I16);
      const Value filled = build::pad_to_multiple(graph, once, axis, rows);
      return stream ? pack_bits(graph, filled, *stream) : filled;
    });
  };
  if (!packing.sparse) return {pack(matrix, multiple, packing.stream())};
  const Values parts = graph[matrix].operands;
  if (packing.dot) {
    return {pack(parts[0], multiple / 2, std::nullopt),
            pack(parts[1], multiple / 2, Packing::positions)};
  }
  const Value places = passes::without_repeats(graph, parts[1]);
  return {pack(parts[0], multiple / 2, std::nullopt,
               [&](Value kept) { return in_order(graph, kept, places); }),
          pack(parts[1], multiple / 4, Packing::masks, std::bind_front(masks_of, std::ref(graph)))};
}

int64_t group_to_use(int64_t group, int64_t depth, int64_t step) {
  if (group == 0) return checked::round_up(depth, step);
  // Repeating each scale once costs less than filling up both sides to whole groups.
  const int64_t half = group / 2;
  return depth % group == half && half % step == 0 && half >= least_halved_group ? half : group;
}

int64_t most_rows(const Graph& graph, Value left) {
  return graph.shape(left).end()[-2].range().high;
}

PanelMatmul plan_matmul(const Target& target, const Packing& packing, const Extent& rows,
                        const Extent& columns) {
  PanelMatmul matmul{packing.tile_rows(target.isa), columns, packing};
  const Extent tiles = ceil_div(rows, matmul.tile_rows);
  for (int vectors = target.isa.tile_vectors; vectors > 1 && packing.unit == Unit::Lanes;) {
    const Extent panels = ceil_div(columns, vectors * target.loop_lanes());
    if (panels == 1 || !provably_less_equal(tiles * panels + 1, target.least_tasks())) break;
    matmul.narrow_vectors = vectors /= 2;
  }
  return matmul;
}

int64_t panel_width(const Target& target, const PanelMatmul& matmul, DType sums) {
  return matmul.narrow_vectors > 0 ? matmul.narrow_vectors * target.tile_lanes(sums)
                                   : target.panel_width(sums);
}

Extent all_rows(const Graph& graph, Value left) {
  return product(std::span(graph[left].type.shape).first(graph.rank(left) - 1));
}

Value fill_left_side(Graph& graph, Value matrix, int64_t multiple, int64_t fill) {
  if (multiple == 1) return matrix;
  return graph.add(op::Materialize{},
                   {build::pad_to_multiple(graph, matrix, graph.rank(matrix) - 1, multiple, fill)});
}

}  // namespace vitrify::cpu
