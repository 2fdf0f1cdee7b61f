#include "aten/codes.h"

#include "graph/encoded.h"
#include "graph/views.h"

namespace vitrify::aten {
namespace {

using std::optional;

/// With fewer codes than this to a scale and an offset, little memory would be saved.
constexpr int64_t least_group = 16;

/// What casts that keep every byte's value made `value` from.
Value before_casts(const Graph& graph, Value value) {
  while (graph[value].is(ElementOp::Cast) && size_in_bytes(graph.dtype(value)) > 1) {
    value = graph[value].operands[0];
  }
  return value;
}

bool is_int8_weight(const Graph& graph, Value value) {
  const auto* input = graph[without_views(graph, value)].as<op::Input>();
  return input && graph.inputs()[input->position].is_weight && graph.dtype(value) == DType::I8;
}

/// `centred * scales` as a decoded tensor, if `centred` is int8 weights, perhaps less a zero point.
optional<Tensor> decode_product(Graph& graph, Value centred, Value scales) {
  const auto compact = [&](Value value) { return Tensor(graph, without_broadcast(graph, value)); };
  optional<Tensor> zero;
  // A difference of int32 reaches float32 through one cast.
  const Value difference =
      graph[centred].is(ElementOp::Cast) ? graph[centred].operands[0] : centred;
  if (graph[difference].is(ElementOp::Sub) && size_in_bytes(graph.dtype(difference)) >= 4) {
    centred = graph[difference].operands[0];
    zero = compact(graph[difference].operands[1]);
  }
  const Value codes = before_casts(graph, centred);
  if (!is_int8_weight(graph, codes)) return std::nullopt;
  return decode({graph, codes}, compact(scales), zero);
}

optional<Tensor> decode_through_views(Graph& graph, Value value) {
  const Node node = graph[value];
  if (is_view(node)) {
    const optional<Tensor> source = decode_through_views(graph, node.operands[0]);
    return source ? optional(source->apply(node.operation)) : std::nullopt;
  }
  if (!node.is(ElementOp::Mul) || node.type.dtype != DType::F32) return std::nullopt;
  const optional<Tensor> decoded = decode_product(graph, node.operands[0], node.operands[1]);
  return decoded ? decoded : decode_product(graph, node.operands[1], node.operands[0]);
}

/// Takes the offsets out of `encoded`, as [first axis, 1...], if they change along no other axis.
optional<Tensor> take_offsets(Graph& graph, Encoded& encoded) {
  if (!encoded.offsets) return std::nullopt;
  Tensor offsets(graph, *encoded.offsets);
  for (int axis = 1; axis < offsets.rank(); ++axis) {
    if (group_along(graph, offsets.value(), axis) != 0) return std::nullopt;
    offsets = offsets.slice(axis, 0, 1);
  }
  encoded.offsets.reset();
  return offsets;
}

}  // namespace

Tensor decode(const Tensor& codes, Tensor scales, const optional<Tensor>& zero) {
  scales = scales.to(DType::F32);
  if (!is_byte(codes.dtype())) {
    return (zero ? codes.to(DType::F32) - zero->to(DType::F32) : codes.to(DType::F32)) * scales;
  }
  Encoded encoded{Format::Int8, codes.value(), scales.value()};
  if (zero && zero->constant() && is_integer(zero->dtype())) {
    encoded.zero = static_cast<int64_t>(*zero->constant());
  } else if (zero) {
    encoded.offsets = (-zero->to(DType::F32) * scales).value();
  }
  return {codes.graph(), build::decode(codes.graph(), encoded)};
}

Tensor recognise_codes(const Tensor& right) {
  Graph& graph = right.graph();
  const optional<Tensor> decoded = decode_through_views(graph, right.value());
  if (!decoded) return right;
  const int64_t group = group_along(graph, *as_encoded(graph, decoded->value()), right.axis(-2));
  return group == 0 || group >= least_group ? *decoded : right;
}

optional<Tensor> convolve_apart_from_offsets(const Tensor& x, const Tensor& weights,
                                             const optional<Tensor>& bias,
                                             const op::Convolution& convolution) {
  Graph& graph = x.graph();
  optional<Encoded> images = as_encoded(graph, x.value());
  optional<Encoded> filters = as_encoded(graph, weights.value());
  // With one channel to a group, the terms would be as much work as the whole.
  if (!images || !filters || weights.size(1) == 1) return std::nullopt;
  const optional<Tensor> by_image = take_offsets(graph, *images);
  const optional<Tensor> by_filter = take_offsets(graph, *filters);
  if (!by_image && !by_filter) return std::nullopt;

  const Tensor centred(graph, build::decode(graph, *images));
  Tensors operands{{graph, build::decode(graph, *filters)}};
  if (bias) operands.push_back(*bias);
  Tensor result = centred.apply(convolution, operands);

  const int64_t groups = convolution.groups;
  const Tensor sums = centred.reshape_axes(1, 1, {groups, weights.size(1)}).sum({2}).squeeze({2});
  if (by_filter) {
    // Each filter's offset, times the sum of its window.
    Shape taps = weights.shape();
    taps[0] = groups;
    taps[1] = 1;
    const Tensor windows =
        sums.apply(convolution, {Operand(1).to(graph, DType::F32).broadcast(taps)});
    result = result + windows.repeat_each(1, floor_div(weights.size(0), groups)) *
                          by_filter->transpose(0, 1);
  }
  if (by_image) {
    // Each image's offset, times the sum of the taps that miss the padding.
    result = result + by_image->broadcast(sums.shape()).apply(convolution, {weights.sum({1})});
  }
  return result;
}

}  // namespace vitrify::aten
