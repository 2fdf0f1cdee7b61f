// Convolutions, and transposed ones in terms of them.

#include <algorithm>

#include "aten/codes.h"
#include "aten/table.h"

namespace vitrify::aten {
namespace {

using std::optional;

Tensor convolve(const Tensor& x, const Tensor& weights, const optional<Tensor>& bias,
                const op::Convolution& convolution) {
  if (const auto result = convolve_apart_from_offsets(x, weights, bias, convolution))
    return *result;
  return x.apply(convolution, bias ? Tensors{weights, *bias} : Tensors{weights});
}

/// One spatial axis of a transposed convolution, where input `i` and tap `t` add to output
/// `i * stride + t * dilation - padding`.
struct Axis {
  int64_t stride;
  int64_t dilation;
  int64_t padding;
  int64_t output_padding;
};

/// Turns [groups * C, N, taps...] into [groups, phases..., N, C, taps...]. Phase `r` of an axis has
/// the taps `r`, `r + stride`, ... in reverse, after a zero if it has one fewer than phase 0.
Tensor weights_by_phase(Tensor weights, const std::vector<Axis>& axes, int64_t groups) {
  const auto spatial = static_cast<int>(axes.size());
  weights = weights.reshape_axes(0, 1, {groups, floor_div(weights.size(0), groups)});
  Axes order{0};
  for (int i = 0; i < spatial; ++i) {
    const int at = 3 + 2 * i;
    const int64_t stride = axes[i].stride;
    const Extent taps = ceil_div(weights.size(at), stride);
    const Scalar zero = Scalar::integer(weights.dtype(), 0);
    weights = weights.pad(at, 0, taps * stride - weights.size(at), zero)
                  .reshape_axes(at, 1, {taps, stride})
                  .flip(at);
    order.push_back(at + 1);
  }
  order.insert(order.end(), {2, 1});
  for (int i = 0; i < spatial; ++i) order.push_back(3 + 2 * i);
  return weights.permute(order);
}

/// Gives [batch, groups, phases..., N, positions...] for weights by phase, and a bias [groups, N].
///
/// The zero that fills a phase would make NaN of an infinity that no tap sees. So along each axis
/// from `first` on, the phases after its `full` ones are convolved apart, without that tap.
Tensor convolve_phases(const Tensor& x, const Tensor& weights, const optional<Tensor>& bias,
                       op::Convolution convolution, const Integers& full, int first = 0) {
  const auto spatial = static_cast<int>(full.size());
  const Shape shape = weights.shape();
  const Shape filters(shape.begin(), shape.begin() + spatial + 2);
  if (first == spatial) {
    optional<Tensor> repeated;
    if (bias)
      repeated = bias->repeat_each(0, product(std::span(filters).subspan(1, spatial))).flatten();
    return convolve(x, weights.reshape_axes(0, spatial + 2, {product(filters)}), repeated,
                    convolution)
        .reshape_axes(1, 1, filters);
  }
  const int phase = 1 + first;
  const int tap = 3 + spatial + first;
  const Extent rest = shape[phase] - full[first];
  const Tensor y =
      convolve_phases(x, weights.slice(phase, 0, full[first]), bias, convolution, full, first + 1);
  if (rest == 0) return y;
  if (shape[tap] == 1) {
    Shape untouched = y.shape();
    untouched[1 + phase] = rest;
    Shape laid(y.rank(), 1);
    laid[1] = filters.front();
    laid[2 + spatial] = filters.back();
    const Tensor fill = bias ? bias->reshape(laid) : Operand(0).to(x.graph(), x.dtype());
    return concat({y, fill.broadcast(untouched)}, 1 + phase);
  }
  --convolution.before[first];
  const Tensor shorter = weights.slice(phase, full[first], rest).slice(tap, 1, shape[tap] - 1);
  return concat({y, convolve_phases(x, shorter, bias, convolution, full, first + 1)}, 1 + phase);
}

/// Turns [batch, groups, phases..., N, positions...] into [batch, groups * N, outputs...].
Tensor interleave_phases(const Tensor& y, const std::vector<Axis>& axes) {
  const auto spatial = static_cast<int>(axes.size());
  Shape joined{y.size(0), y.size(1) * y.size(2 + spatial)};
  Axes order{0, 1, 2 + spatial};
  for (int i = 0; i < spatial; ++i) {
    joined.push_back(y.size(3 + spatial + i) * axes[i].stride);
    order.insert(order.end(), {3 + spatial + i, 2 + i});
  }
  return y.permute(order).reshape(joined);
}

/// The outputs whose positions leave one remainder by the stride (a phase) are a plain convolution
/// of the input. A convolution gives several phases as channels, with no work on inserted zeros.
Tensor convolve_transposed(Tensor x, const Tensor& weights, optional<Tensor> bias,
                           std::vector<Axis> axes, int64_t groups) {
  op::Convolution convolution{.groups = groups};
  Shape starts;
  Shape lengths;
  Integers full;
  for (int i = 0; i < std::ssize(axes); ++i) {
    Axis& axis = axes[i];
    require(axis.stride > 0 && axis.dilation > 0, "strides and dilations must be positive");
    if (axis.dilation > 1) x = x.spread(2 + i, std::exchange(axis.stride, 1));
    const int64_t span = (known(weights.size(2 + i), "a kernel's size") - 1) * axis.dilation + 1;
    const int64_t reach = (span - 1) / axis.stride;
    const int64_t tail = span - axis.padding + axis.output_padding;
    full.push_back((span - 1) % axis.stride + 1);
    // Positions that the padding would cut off whole are not computed, as far as all phases reach.
    const int64_t common_reach = std::max<int64_t>(span / axis.stride - 1, 0);
    const int64_t skipped = std::min(axis.padding / axis.stride, common_reach);
    convolution.strides.push_back(1);
    convolution.dilations.push_back(axis.dilation);
    convolution.before.push_back(reach - skipped);
    convolution.after.push_back(std::max<int64_t>(tail - 1, 0) / axis.stride);
    starts.push_back(axis.padding - skipped * axis.stride);
    lengths.push_back((x.size(2 + i) - 1) * axis.stride + tail - axis.padding);
  }
  if (bias) bias = bias->reshape({groups, weights.size(1)});
  Tensor y = convolve_phases(x, weights_by_phase(weights, axes, groups), bias, convolution, full);
  y = interleave_phases(y, axes);
  for (int i = 0; i < std::ssize(axes); ++i) y = y.slice(2 + i, starts[i], lengths[i]);
  return y;
}

Tensor convolution(Tensor x, Tensor weights, optional<Wide> bias, Integers strides,
                   Integers padding, Integers dilations, bool transposed, Integers output_padding,
                   int64_t groups) {
  require(x.dtype() == weights.dtype(), "the input is {}, and the weights are {}", name(x.dtype()),
          name(weights.dtype()));
  const int spatial = weights.rank() - 2;
  require(spatial > 0 && groups > 0, "there must be a spatial axis and a group");
  for (Integers* list : {&strides, &padding, &dilations}) *list = for_each_axis(*list, spatial);
  if (!transposed) {
    return convolve(x.widen(), weights.widen(), bias,
                    {strides, dilations, padding, padding, groups});
  }
  output_padding = for_each_axis(output_padding, spatial);
  std::vector<Axis> axes;
  for (int i = 0; i < spatial; ++i) {
    axes.push_back({strides[i], dilations[i], padding[i], output_padding[i]});
  }
  return convolve_transposed(x.widen(), weights.widen(), bias, axes, groups);
}

}  // namespace

void add_convolutions(Table& table) { table.add("convolution _convolution", convolution); }

}  // namespace vitrify::aten
