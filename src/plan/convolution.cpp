#include "plan/convolution.h"

#include "graph/build.h"
#include "plan/panels.h"
#include "plan/winograd.h"

namespace vitrify::plan {
namespace {

/// `value` in row-major order, with its last axis lengthened where rows of that length would crowd
/// into a few sets of the L1 cache.
Value spread_out(Graph& graph, Value value) {
  constexpr int64_t crowding_bytes = 512;
  const int last = graph.rank(value) - 1;
  const Extent length = graph.shape(value)[last];
  const int64_t bytes = size_in_bytes(graph.dtype(value));
  if (!divide_exactly(length * bytes, crowding_bytes)) return graph.add(op::Dense{}, {value});
  op::Pad pad{Shape(last + 1, 0), Shape(last + 1, 0), Scalar::integer(graph.dtype(value), 0)};
  if (const auto* halo = graph[value].as<op::Pad>(); halo && halo->fill == pad.fill) {
    pad = *halo;
    value = graph[value].operands[0];
  }
  pad.after[last] += cache_line_bytes / bytes;
  return build::slice(graph, graph.add(op::Dense{}, {graph.add(pad, {value})}), last, 0, length);
}

/// [batch, spatial..., channels] in memory, within a halo of zeros that is `extra` wider at its
/// end.
Value padded_channels_last(Graph& graph, const op::Convolution& convolution, Value input,
                           const Shape& extra, bool spread = false) {
  const int rank = graph.rank(input);
  Shape before(rank, 0);
  Shape after(rank, 0);
  for (int axis = 1; axis < rank - 1; ++axis) {
    before[axis] = convolution.before[axis - 1];
    after[axis] = convolution.after[axis - 1] + extra[axis - 1];
  }
  const Value moved = build::move_axis(graph, input, 1, rank - 1);
  const Value padded =
      build::pad(graph, moved, before, after, Scalar::integer(graph.dtype(input), 0));
  return padded == moved || !spread ? graph.add(op::Dense{}, {padded}) : spread_out(graph, padded);
}

/// The view [batch, positions..., taps..., channels] of a padded channels-last input.
Value windows_of(Graph& graph, const op::Convolution& convolution, Value input,
                 const Shape& weights) {
  const int spatial = graph.rank(input) - 2;
  for (int i = 0; i < spatial; ++i) {
    input = graph.add(
        op::Unfold{i + 1, weights[i + 2], convolution.strides[i], convolution.dilations[i]},
        {input});
  }
  return build::move_axis(graph, input, spatial + 1, 2 * spatial + 1);
}

/// Each channel on its own: a sum over the taps, with vectors along the channels.
Value depthwise(Graph& graph, Value windows, Value weights) {
  const int spatial = graph.rank(weights) - 2;
  const Value by_tap = spread_out(graph, build::move_axis(graph, weights, 0, spatial + 1));
  Axes taps = build::all_axes(spatial);
  for (int& axis : taps) axis += spatial + 1;
  const Value products = build::map(graph, ElementOp::Mul, {windows, by_tap});
  return build::reduce(graph, ElementOp::Add, products, taps);
}

/// A matmul for each group, whose rows are the windows, read where they lie.
Value implicit_matmul(Graph& graph, const Target& target, int64_t groups, Value windows,
                      Value weights) {
  const Shape filter = graph.shape(weights);
  const Shape shape = graph.shape(windows);
  const size_t spatial = filter.size() - 2;
  const Extent positions = product(std::span(shape).first(spatial + 1));
  const Extent taps = product(std::span(filter).last(spatial));
  const Extent& inputs = filter[1];
  const Extent outputs = floor_div(filter[0], groups);

  Value left = build::reshape(graph, windows, {positions, taps, groups, inputs});
  left = build::reshape(graph, build::move_axis(graph, left, 2, 0),
                        {groups, positions, taps * inputs});
  Value right = build::reshape(graph, weights, {groups, outputs, inputs, taps});
  right = build::reshape(graph, build::permute(graph, right, {0, 3, 2, 1}),
                         {groups, taps * inputs, outputs});
  return build::move_axis(graph, multiply_by_panels(graph, target, left, right), 0, 1);
}

Value by_winograd(Graph& graph, const Target& target, const op::Convolution& convolution,
                  int number, Value input, Value weights) {
  const WinogradForm& form = winograd_form(number);
  Shape result;
  Shape extra;
  for (int i = 0; i < 2; ++i) {
    const int64_t padding = convolution.before[i] + convolution.after[i];
    result.push_back(graph.shape(input)[i + 2] + padding - 2);
    if (form.doubles()) input = build::slice(graph, input, i + 2, 0, floor_div(result[i], 2), 2);
    extra.push_back(ceil_div(result[i], form.patch) * form.step + 2 - padding -
                    graph.shape(input)[i + 2]);
  }
  const Value padded = padded_channels_last(graph, convolution, input, extra);
  return winograd_convolve(graph, target, number, padded, weights, result[0], result[1]);
}

}  // namespace

Value convolve(Graph& graph, const Target& target, const op::Convolution& convolution, Value input,
               Value weights, std::optional<int> form) {
  const Shape filter = graph.shape(weights);
  const int last = graph.rank(input) - 1;
  if (form) {
    return build::move_axis(graph, by_winograd(graph, target, convolution, *form, input, weights),
                            last, 1);
  }
  const bool is_depthwise = filter[0] == convolution.groups && filter[1] == 1;
  const Value padded =
      padded_channels_last(graph, convolution, input, Shape(last - 1, 0), is_depthwise);
  const Value windows = windows_of(graph, convolution, padded, filter);

  const Value result = is_depthwise
                           ? depthwise(graph, windows, weights)
                           : implicit_matmul(graph, target, convolution.groups, windows, weights);
  Shape shape = graph.shape(windows);
  shape.resize(last);
  shape.push_back(filter[0]);
  return build::move_axis(graph, build::reshape(graph, result, shape), last, 1);
}

}  // namespace vitrify::plan
