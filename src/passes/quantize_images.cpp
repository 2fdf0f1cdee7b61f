#include "passes/quantize_images.h"

#include <algorithm>
#include <utility>

#include "graph/analysis.h"
#include "graph/build.h"
#include "graph/views.h"
#include "passes/encoders.h"

namespace vitrify::passes {
namespace {

using enum ElementOp;
using build::map;

/// A channel with a range of its own gets this many times what the samples showed, as it may have
/// been nearly silent.
constexpr double headroom = 4;

Axes but_the_first(const Graph& graph, Value value) {
  Axes axes = build::all_axes(graph.rank(value));
  axes.erase(axes.begin());
  return axes;
}

Value rounded_filters(Graph& graph, Value filters) {
  return build::decode(
      graph, encode_symmetric(graph, Format::Int8, filters, but_the_first(graph, filters)));
}

/// A range for each channel of a thin convolution, whose weights lie along `axis` of `filters`. One
/// that adds little to the result can spare still more of its bits. None exceeds the widest.
Value ranges_of(Graph& graph, Value peaks, Value filters, int axis) {
  Axes others = build::all_axes(graph.rank(filters));
  others.erase(others.begin() + axis);
  const Value gains = build::with_number(
      graph, Max, build::reshape(graph, peak(graph, filters, others), graph.shape(peaks)),
      least_scale);
  const Value greatest_share = peak(graph, map(graph, Mul, {peaks, gains}), {0});
  const Value least =
      map(graph, Div, {greatest_share, build::with_number(graph, Mul, gains, headroom)});
  const Value own = map(graph, Max, {build::with_number(graph, Mul, peaks, headroom), least});
  return build::along_axis(graph, map(graph, Min, {own, peak(graph, peaks, {0})}), 1,
                           graph.rank(filters));
}

}  // namespace

Value quantize_convolution(Graph& graph, const Operation& convolution, Values operands) {
  // A large reduction is shared out along its first axis, and images lie channels-last.
  const Value pixels = build::move_axis(graph, operands[0], 1, graph.rank(operands[0]) - 1);
  operands[0] =
      through_bytes(graph, operands[0], peak(graph, pixels, but_the_first(graph, pixels)));
  operands[1] = rounded_filters(graph, operands[1]);
  return graph.add(convolution, operands);
}

Value CalibratedImages::convolve(Graph& graph, const op::Convolution& convolution, Values operands,
                                 Value peaks, bool is_thin) {
  const Value images = operands[0];
  if (is_thin && convolution.groups > 1) {
    // No sum mixes the channels, so each keeps its scale. The few weights stay exact.
    operands[0] = through_bytes(graph, images, ranges_of(graph, peaks, operands[1], 0));
  } else if (is_thin) {
    // Such channels may be in different units, as colours and a depth are. The weights take the
    // scales.
    Encoded bytes =
        as_encoded(graph, through_bytes(graph, images, ranges_of(graph, peaks, operands[1], 1)))
            .value();
    const Value scales = std::exchange(bytes.scales, build::constant(graph, DType::F32, 1));
    operands[0] = build::decode(graph, bytes);
    operands[1] =
        rounded_filters(graph, map(graph, Mul, {operands[1], without_broadcast(graph, scales)}));
  } else {
    if (!rounded_.contains(images)) {
      rounded_.emplace(images, through_bytes(graph, images, peak(graph, peaks, {0})));
    }
    operands[0] = rounded_.at(images);
    operands[1] = rounded_filters(graph, operands[1]);
  }
  const Value flag = flags_.of(graph, images);
  const Value flagged = map(graph, Mul, {graph.add(convolution, operands), flag});
  flags_.note(flagged, flag);
  return flagged;
}

std::optional<Value> CalibratedImages::add_shortcut(Graph& graph, const Values& operands) {
  const auto [images, branch] = std::minmax(operands[0], operands[1]);
  const auto found = rounded_.find(images);
  if (found == rounded_.end()) return std::nullopt;
  const Value rounded = found->second;
  const Encoded bytes = as_encoded(graph, rounded).value();
  const Values work = ancestors(graph, {branch}, [&](Value value) { return value <= rounded; });
  // A stream that no ReLU cuts may carry fine detail, as in super-resolution.
  if (graph.dtype(bytes.codes) != DType::U8 || std::ranges::count(work, rounded) == 0) {
    return std::nullopt;
  }
  const Value flag = flags_.of(graph, images);
  const Value scale = map(graph, Mul, {without_broadcast(graph, bytes.scales), flag});
  const Value codes = build::cast(graph, bytes.codes, DType::F32);
  flags_.note(codes, flag);
  flags_.note(scale, flag);
  return map(graph, MulAdd, {codes, scale, branch});
}

}  // namespace vitrify::passes
