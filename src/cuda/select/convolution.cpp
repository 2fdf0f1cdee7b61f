#include "cuda/schedule/tiles.h"
#include "cuda/select/products.h"
#include "graph/build.h"
#include "passes/select.h"

namespace vitrify::cuda {
namespace {

using enum ElementOp;

/// Each channel on its own: a sum over the taps, with threads along the channels.
Value depthwise(Graph& graph, const op::Convolution& geometry, Value images, Value filters) {
  const int spatial = graph.rank(images) - 2;
  const DType dtype = graph.dtype(images);
  Shape before(spatial + 2, 0);
  Shape after = before;
  std::ranges::copy(geometry.before, before.begin() + 1);
  std::ranges::copy(geometry.after, after.begin() + 1);
  images = graph.add(op::Materialize{},
                     {build::pad(graph, images, before, after, Scalar::integer(dtype, 0))});
  const Value windows = passes::windows_of(graph, geometry, images, graph.shape(filters));
  const Value by_tap =
      graph.add(op::Materialize{}, {build::move_axis(graph, filters, 0, spatial + 1)});
  const Value terms = build::map(graph, ElementOp::Mul,
                                 {build::cast(graph, windows, sum_dtype(dtype)),
                                  build::cast(graph, by_tap, sum_dtype(dtype))});
  Axes taps = build::all_axes(spatial);
  for (int& axis : taps) axis += spatial + 1;
  return build::reduce(graph, ElementOp::Add, terms, taps);
}

/// [N, C, 3, 3] as [phases, N, C, 2, 2]. Two of each three taps meet the same pixel.
Value filters_of_phases(Graph& graph, Value filters) {
  const DType dtype = graph.dtype(filters);
  const auto in_phase = [&](Value all, int axis, int phase) {
    const auto tap = [&](int i) { return build::slice(graph, all, axis, i, 1); };
    const Value both = build::map(graph, Add, {tap(1), tap(phase == 0 ? 2 : 0)});
    return build::concat(graph, phase == 0 ? Values{tap(0), both} : Values{both, tap(2)}, axis);
  };
  Values phases;
  for (const int y : {0, 1}) {
    const Value rows = in_phase(build::cast(graph, filters, sum_dtype(dtype)), 2, y);
    for (const int x : {0, 1}) phases.push_back(in_phase(rows, 3, x));
  }
  return build::cast(graph, build::concat(graph, phases, 0), dtype);
}

/// `images` has its channels last. Gives [batch * positions, groups, N].
Value implicit_gemm(Selection& selection, Graph& graph, Convolution how, Value images,
                    Value filters) {
  const int64_t groups = how.geometry.groups;
  const int last = graph.rank(images) - 1;
  const Shape filter = graph.shape(filters);
  const int64_t phases = how.upsamples ? 4 : 1;
  how.taps.assign(filter.begin() + 2, filter.end());
  Shape grouped = graph.shape(images);
  grouped.back() = groups;
  grouped.push_back(filter[1]);
  images = in_whole_chunks(graph, build::reshape(graph, images, grouped));

  const Extent rows = grouped[0] * product(how.positions);
  const Extent columns = floor_div(filter[0], groups * phases);
  const Extent depth = product(how.taps) * graph.shape(images).back();
  Shape shape{groups, columns, depth};
  if (how.upsamples) shape.insert(shape.begin(), phases);
  filters = build::reshape(graph, in_whole_chunks(graph, build::move_axis(graph, filters, 1, last)),
                           shape);
  if ((rows * columns * depth).is_constant()) {
    const DType dtype = graph.dtype(images);
    const int64_t slice = int64_t{bulk_chunks} * chunk_length(dtype);
    how.parts = choose_parts(
        selection.target(), {how.element},
        {groups * phases, rows.constant_term(), columns.constant_term(), depth.constant_term(),
         dtype, divide_exactly(graph.shape(images).back(), slice).has_value()},
        slice);
  }
  return add_parts(graph, graph.add(operation(how), {images, selection.as_matrix(graph, filters)}));
}

/// Bytes with one scale for each element of the first axis, which is all that is left of `scales`.
std::optional<Encoded> as_scaled_bytes(Graph& graph, Value value) {
  std::optional<Encoded> encoded = as_encoded(graph, value);
  if (!encoded || !integer_element(graph, *encoded)) return std::nullopt;
  for (int axis = 1; axis < graph.rank(value); ++axis) {
    if (group_along(graph, encoded->scales, axis) != 0) return std::nullopt;
  }
  encoded->scales = one_per_group(graph, encoded->scales, -1, 0);
  return encoded;
}

}  // namespace

bool can_fold_upsampling(const Graph& graph, const op::Convolution& geometry, Value input,
                         Value weights) {
  const Integers ones{1, 1};
  if (!is_float(graph.dtype(input)) || geometry != op::Convolution{ones, ones, ones, ones})
    return false;
  return std::ranges::all_of(std::array{2, 3}, [&](int axis) {
    const int64_t repeats = group_along(graph, input, axis);
    return graph.shape(weights)[axis] == 3 && repeats > 0 && repeats % 2 == 0 &&
           divide_exactly(graph.shape(input)[axis], 2);
  });
}

Value convolve(Selection& selection, Graph& graph, const op::Convolution& geometry, Value input,
               Value weights, Shape result) {
  const int last = graph.rank(input) - 1;
  const Shape filter = graph.shape(weights);
  Convolution how{.geometry = geometry, .positions = {result.begin() + 2, result.end()}};
  std::rotate(result.begin() + 1, result.begin() + 2, result.end());
  const auto channels_last = [&](Value images) { return build::move_axis(graph, images, 1, last); };
  const auto channels_first = [&](Value sums) {
    return build::move_axis(graph, build::reshape(graph, sums, result), last, 1);
  };
  if (filter[0] == geometry.groups && filter[1] == 1) {
    const Values sides = as_multiplied(graph, {input, weights});
    return channels_first(depthwise(graph, geometry, channels_last(sides[0]), sides[1]));
  }

  const std::optional<Encoded> bytes = as_scaled_bytes(graph, input);
  const std::optional<Encoded> codes = as_scaled_bytes(graph, weights);
  if (bytes && codes && graph.dtype(codes->codes) == DType::I8 &&
      product(std::span(filter).subspan(1)).range().high <= most_integer_depth) {
    how.element = integer_element(graph, *bytes);
    const Value sums = channels_first(
        implicit_gemm(selection, graph, how, channels_last(bytes->codes), codes->codes));
    const Value scaled =
        build::map(graph, Mul, {build::cast(graph, sums, DType::F32), bytes->scales});
    return build::map(graph, Mul, {scaled, build::move_axis(graph, codes->scales, 0, 1)});
  }

  Values sides = as_multiplied(graph, {input, weights});
  how.element = element_of(graph.dtype(sides[0]), selection.target().tf32_convolution);
  how.upsamples = selection.is_from_weights(graph, weights) &&
                  can_fold_upsampling(graph, geometry, sides[0], weights);
  if (how.upsamples) {
    for (const int i : {0, 1}) {
      how.positions[i] = floor_div(how.positions[i], 2);
      sides[0] = build::slice(graph, sides[0], 2 + i, 0, how.positions[i], 2);
    }
    sides[1] = filters_of_phases(graph, sides[1]);
  }
  return channels_first(implicit_gemm(selection, graph, how, channels_last(sides[0]), sides[1]));
}

}  // namespace vitrify::cuda
