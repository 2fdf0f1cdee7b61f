#include "cpu/select/convolution.h"

#include <bit>

#include "base/checked.h"
#include "cpu/packing.h"
#include "cpu/select/integer_matmul.h"
#include "cpu/select/matmul.h"
#include "cpu/select/winograd.h"
#include "graph/build.h"
#include "passes/select.h"

namespace vitrify::cpu {
namespace {

/// Filling few channels up must leave the dot product this much faster than float32.
constexpr double least_gain_by_filling = 1.4;

using Product = std::function<Value(Value left, Value right)>;

/// `value` in row-major order, with its last axis lengthened where rows of that length would crowd
/// into a few sets of the L1 cache.
Value spread_out(Graph& graph, Value value) {
  constexpr int64_t crowding_bytes = 512;
  const int last = graph.rank(value) - 1;
  const Extent length = graph.shape(value)[last];
  const int64_t bytes = size_in_bytes(graph.dtype(value));
  if (!divide_exactly(length * bytes, crowding_bytes)) return graph.add(op::Materialize{}, {value});
  op::Pad pad{Shape(last + 1, 0), Shape(last + 1, 0), Scalar::integer(graph.dtype(value), 0)};
  if (const auto* halo = graph[value].as<op::Pad>(); halo && halo->fill == pad.fill) {
    pad = *halo;
    value = graph[value].operands[0];
  }
  pad.after[last] += cache_line_bytes / bytes;
  return build::slice(graph, graph.add(op::Materialize{}, {graph.add(pad, {value})}), last, 0,
                      length);
}

/// [batch, spatial..., channels] in memory, within a halo of `fill` that is `extra` wider at its
/// end, along each axis after the batch.
Value padded_channels_last(Graph& graph, const op::Convolution& convolution, Value input,
                           const Shape& extra, int64_t fill = 0, bool spread = false) {
  const int rank = graph.rank(input);
  Shape before(rank, 0);
  Shape after(rank, 0);
  after.back() = extra.back();
  for (int axis = 1; axis < rank - 1; ++axis) {
    before[axis] = convolution.before[axis - 1];
    after[axis] = convolution.after[axis - 1] + extra[axis - 1];
  }
  const Value moved = build::move_axis(graph, input, 1, rank - 1);
  const Value padded =
      build::pad(graph, moved, before, after, Scalar::integer(graph.dtype(input), fill));
  return padded == moved || !spread ? graph.add(op::Materialize{}, {padded})
                                    : spread_out(graph, padded);
}

/// A matmul for each group, whose rows are the windows, read where they lie.
Value implicit_matmul(Graph& graph, int64_t groups, Value windows, Value weights,
                      const Product& product_of) {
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
  return build::move_axis(graph, product_of(left, right), 0, 1);
}

/// `result`, which has an element for each window and filter, as [batch, filters, positions...].
Value as_images(Graph& graph, Value result, Value windows, const Shape& filter) {
  const int last = static_cast<int>(filter.size()) - 1;
  Shape shape = graph.shape(windows);
  shape.resize(last);
  shape.push_back(filter[0]);
  return build::move_axis(graph, build::reshape(graph, result, shape), last, 1);
}

/// The parts of `images`, if they are integers that only need a scale for each channel.
std::optional<Encoded> as_scaled_bytes(Graph& graph, Value images) {
  std::optional<Encoded> encoded = as_encoded(graph, images);
  if (!encoded || !info(encoded->format).is_integer() || encoded->offsets || encoded->zero != 0) {
    return std::nullopt;
  }
  for (int axis = 2; axis < graph.rank(images); ++axis) {
    if (group_along(graph, encoded->scales, axis) != 0) return std::nullopt;
    encoded->scales = build::slice(graph, encoded->scales, axis, 0, 1);
  }
  return encoded;
}

/// Each channel on its own: a sum over the taps, with vectors along the channels. Codes stay bytes
/// until they are read.
Value depthwise(Graph& graph, const op::Convolution& convolution, Value input, Value weights) {
  const Shape filter = graph.shape(weights);
  const int spatial = graph.rank(weights) - 2;
  const std::optional<Encoded> bytes = as_scaled_bytes(graph, input);
  const Value padded = padded_channels_last(graph, convolution, bytes ? bytes->codes : input,
                                            Shape(spatial + 1, 0), 0, /*spread=*/true);
  const Value windows = build::cast(graph, passes::windows_of(graph, convolution, padded, filter),
                                    graph.dtype(input));
  const Value by_tap = spread_out(graph, build::move_axis(graph, weights, 0, spatial + 1));
  Axes taps = build::all_axes(spatial);
  for (int& axis : taps) axis += spatial + 1;
  const Value products = build::map(graph, ElementOp::Mul, {windows, by_tap});
  const Value sums =
      as_images(graph, build::reduce(graph, ElementOp::Add, products, taps), windows, filter);
  return bytes ? build::map(graph, ElementOp::Mul, {sums, bytes->scales}) : sums;
}

/// By implicit matmuls, with the channels filled up to a multiple of `multiple`.
Value directly(Graph& graph, const op::Convolution& convolution, Value input, Value weights,
               const Product& product_of, int64_t multiple = 1, int64_t fill = 0) {
  weights = build::pad_to_multiple(graph, weights, 1, multiple);
  const Shape filter = graph.shape(weights);
  Shape extra(filter.size() - 1, 0);
  extra.back() = filter[1] * convolution.groups - graph.shape(input)[1];
  const Value padded = padded_channels_last(graph, convolution, input, extra, fill);
  const Value windows = passes::windows_of(graph, convolution, padded, filter);
  return as_images(graph, implicit_matmul(graph, convolution.groups, windows, weights, product_of),
                   windows, filter);
}

/// Whether a group's channels fill whole steps, or can be filled up at little cost.
bool fills_steps(const Graph& graph, const op::Convolution& convolution, Value weights,
                 int64_t step) {
  const int64_t channels = graph.shape(weights)[1].constant().value_or(0);
  return channels >= step && (convolution.groups == 1 || channels % step == 0);
}

/// What the channels, and the taps in a line of the filter, are filled up to multiples of.
struct Filling {
  int64_t channels;
  int64_t taps = 1;
};

/// A step may take several neighbouring pixels of few channels, such as a picture's three.
std::optional<Filling> filling_for(const Graph& graph, const Target& target,
                                   const op::Convolution& convolution, Value weights) {
  const int64_t step = Packing{.dot = target.isa.integer_dot()}.step_depth();
  if (fills_steps(graph, convolution, weights, step)) return Filling{step};
  const Shape filter = graph.shape(weights);
  const int64_t channels = filter[1].constant().value_or(0);
  const int64_t taps = filter.back().constant().value_or(0);
  if (convolution.groups > 1 || convolution.dilations.back() > 1 || channels * taps == 0) {
    return std::nullopt;
  }
  const auto filled = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(channels)));
  const double growth = static_cast<double>(checked::round_up(filled * taps, step)) /
                        static_cast<double>(channels * taps);
  if (growth * least_gain_by_filling > target.fastest(DType::I8).value().speed) return std::nullopt;
  return Filling{filled, step / filled};
}

std::optional<Value> by_integers(Graph& graph, const Target& target,
                                 const op::Convolution& convolution, Value input, Value weights) {
  const std::optional<Encoded> images = as_encoded(graph, input);
  const std::optional<Encoded> filters = as_encoded(graph, weights);
  const Shape filter = graph.shape(weights);
  if (!images || !filters || images->offsets || filters->offsets || filters->zero != 0 ||
      !suits_integer_dot(graph, target, *images, *filters, product(std::span(filter).subspan(1)))) {
    return std::nullopt;
  }
  const std::optional<Filling> filling = filling_for(graph, target, convolution, weights);
  if (!filling) return std::nullopt;
  Values scales{images->scales, filters->scales};
  for (Value& each : scales) {
    for (int axis = 1; axis < graph.rank(input); ++axis) {
      if (group_along(graph, each, axis) != 0) return std::nullopt;
      each = build::slice(graph, each, axis, 0, 1);
    }
  }
  scales[1] = build::move_axis(graph, scales[1], 0, 1);

  const DotOperand codes =
      for_integer_dot(graph, target, images->codes, images->zero, filters->format);
  const auto sums = [&](Value left, Value right) {
    return sum_codes(graph, target, {left, codes.zero}, filters->format, right);
  };
  const Value taps =
      build::pad_to_multiple(graph, filters->codes, graph.rank(weights) - 1, filling->taps);
  op::Convolution wider = convolution;
  wider.after.back() += (graph.shape(taps).back() - filter.back()).constant_term();
  const Value result =
      directly(graph, wider, codes.value, taps, sums, filling->channels, codes.zero);
  return build::map(
      graph, ElementOp::Mul,
      {build::cast(graph, result, DType::F32), build::map(graph, ElementOp::Mul, scales)});
}

std::optional<Value> by_bfloat16(Graph& graph, const Target& target,
                                 const op::Convolution& convolution, Value input, Value weights) {
  const std::optional<Packing> packing = bfloat16_packing(target, INT64_MAX);
  const std::optional<Value> images = as_bfloat16(graph, input);
  const std::optional<Value> filters = as_bfloat16(graph, weights);
  if (!packing || !images || !filters ||
      !fills_steps(graph, convolution, weights, packing->step_depth())) {
    return std::nullopt;
  }
  return directly(graph, convolution, *images, *filters,
                  std::bind_front(multiply_bfloat16, std::ref(graph), target, *packing),
                  packing->step_depth());
}

Value by_winograd(Graph& graph, const Target& target, const op::Convolution& convolution,
                  const WinogradVariant& variant, Value input, Value weights) {
  const WinogradForm& form = winograd_form(variant.form);
  Shape result;
  Shape extra;
  for (int i = 0; i < 2; ++i) {
    const int64_t padding = convolution.before[i] + convolution.after[i];
    result.push_back(graph.shape(input)[i + 2] + padding - 2);
    if (form.doubles()) input = build::slice(graph, input, i + 2, 0, floor_div(result[i], 2), 2);
    extra.push_back(ceil_div(result[i], form.patch) * form.step + 2 - padding -
                    graph.shape(input)[i + 2]);
  }
  extra.emplace_back(0);
  const Value padded = padded_channels_last(graph, convolution, input, extra);
  return winograd_convolve(graph, target, variant, padded, weights, result[0], result[1]);
}

}  // namespace

Value convolve(Graph& graph, const Target& target, const op::Convolution& convolution, Value input,
               Value weights, std::optional<WinogradVariant> variant) {
  const Shape filter = graph.shape(weights);
  const int last = graph.rank(input) - 1;
  if (variant) {
    return build::move_axis(
        graph, by_winograd(graph, target, convolution, *variant, input, weights), last, 1);
  }
  if (filter[0] == convolution.groups && filter[1] == 1) {
    return depthwise(graph, convolution, input, weights);
  }
  for (const auto way : {by_integers, by_bfloat16}) {
    if (const std::optional<Value> result = way(graph, target, convolution, input, weights)) {
      return *result;
    }
  }
  return directly(graph, convolution, input, weights,
                  std::bind_front(multiply, std::ref(graph), target));
}

}  // namespace vitrify::cpu
