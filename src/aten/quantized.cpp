// Models that torchao or PT2E has quantized. Dequantizing becomes `op::Decode`, which a product
// reads without making floats of it.

#include "aten/quantized.h"

#include <algorithm>

#include "aten/table.h"
#include "graph/encoded.h"
#include "graph/views.h"

namespace vitrify::aten {
namespace {

using std::optional;

/// With fewer codes than this to a scale and an offset, little memory would be saved.
constexpr int64_t least_group = 16;

bool is_byte(DType dtype) { return dtype == DType::I8 || dtype == DType::U8; }

/// A number, or the one element of a tensor, as a tensor of rank 0.
Tensor one_number(const Site& site, const Operand& operand, DType dtype) {
  return operand.to(site.graph, dtype).reshape({});
}

/// The dtype in which eager combines float32 data with a tensor of scales.
DType arithmetic_for(const Tensor& scales) { return std::max(scales.dtype(), DType::F32); }

/// The float32 `(codes - zero) * scales`.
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

/// As `decode`, but eager subtracts a zero point of the codes' own dtype in that dtype, and wraps.
Tensor dequantize(const Site& site, const Tensor& codes, const Tensor& scales,
                  const optional<Tensor>& zero) {
  support_only(scales.dtype() >= DType::F32, "the scales are {}", name(scales.dtype()));
  const DType result = site.traced().dtype;
  if (result == DType::F64 || (scales.dtype() == DType::F64 && !is_byte(codes.dtype()))) {
    const Tensor wide = codes.to(DType::F64);
    return ((zero ? wide - zero->to(DType::F64) : wide) * scales.to(DType::F64)).to(result);
  }
  const bool wraps = zero && zero->dtype() == codes.dtype();
  return wraps ? decode(codes - *zero, scales, {}) : decode(codes, scales, zero);
}

Tensor to_codes(const Site& site, const Tensor& x, int64_t lowest, int64_t highest) {
  return clamp(x, lowest, highest).to(site.traced().dtype);
}

Tensor quantize_per_tensor(const Site& site, Wide x, const Operand& scale, const Operand& zero,
                           const Operand& lowest, const Operand& highest) {
  const auto single = [&](const Operand& number) { return one_number(site, number, DType::F32); };
  // Python takes the reciprocal, in float64.
  const optional<Scalar> known = scale.scalar(DType::F64);
  const Tensor inverse =
      known ? single(1 / known->as_real()) : single(1 / one_number(site, scale, DType::F64));
  return clamp(round(x * inverse) + single(zero), single(lowest), single(highest))
      .to(site.traced().dtype);
}

Tensor dequantize_per_tensor(const Site& site, Tensor codes, const Operand& scale,
                             const Operand& zero) {
  const DType result = site.traced().dtype;
  const Tensor point = one_number(site, zero, DType::I64);
  if (result == DType::F32) return decode(codes, one_number(site, scale, result), point);
  const Tensor centred = (codes.to(result).widen() - point.to(widened(result))).to(result);
  return centred.widen() * one_number(site, scale, widened(result));
}

Tensor quantize_per_channel(const Site& site, Wide x, Tensor scales, Tensor zeros, int64_t dim,
                            int64_t lowest, int64_t highest) {
  const DType dtype = arithmetic_for(scales);
  const auto spread = [&](const Tensor& each) {
    return each.to(dtype).along(x.axis(dim), x.rank());
  };
  const Tensor inverse = (1 / scales.widen()).to(scales.dtype());
  return to_codes(site, round(x.to(dtype) * spread(inverse)) + spread(zeros), lowest, highest);
}

Tensor dequantize_per_channel(const Site& site, Tensor codes, Tensor scales, optional<Tensor> zeros,
                              int64_t dim) {
  if (zeros) zeros = zeros->along(codes.axis(dim), codes.rank());
  return dequantize(site, codes, scales.along(codes.axis(dim), codes.rank()), zeros);
}

/// Unlike the others, this adds the zero point before it rounds.
Tensor quantize_per_token(const Site& site, Tensor x, Tensor scales, Tensor zeros, int64_t lowest,
                          int64_t highest) {
  support_only(scales.dtype() >= DType::F32, "the scales are {}", name(scales.dtype()));
  const DType dtype = std::max(x.dtype(), scales.dtype());
  return to_codes(site, round(x.to(dtype) * (1 / scales).to(dtype) + zeros.to(dtype)), lowest,
                  highest);
}

/// A matrix as [rows, groups, members]. A group is no longer than a row.
Tensor in_groups(const Tensor& x, int64_t group) {
  require(x.rank() == 2 && group > 0, "groups are runs within the rows of a matrix");
  group = std::min(group, known(x.size(1), "the length of a row of groups"));
  return x.reshape({x.size(0), floor_div(x.size(1), std::max<int64_t>(group, 1)), group});
}

Tensor for_each_group(const Tensor& values, const Tensor& grouped) {
  return values.reshape({grouped.size(0), grouped.size(1), 1});
}

Tensor quantize_groups(const Site& site, Tensor x, Tensor scales, Tensor zeros, int64_t lowest,
                       int64_t highest, Ignored /*dtype*/, int64_t group) {
  const Tensor grouped = in_groups(x, group);
  return quantize_per_token(site, grouped, for_each_group(scales, grouped),
                            for_each_group(zeros, grouped), lowest, highest)
      .reshape(x.shape());
}

Tensor dequantize_groups(const Site& site, Tensor codes, Tensor scales, optional<Tensor> zeros,
                         Ignored /*lowest*/, Ignored /*highest*/, Ignored /*dtype*/,
                         int64_t group) {
  const Tensor grouped = in_groups(codes, group);
  if (zeros) zeros = for_each_group(*zeros, grouped);
  return dequantize(site, grouped, for_each_group(scales, grouped), zeros).reshape(codes.shape());
}

/// The least and the greatest of 0 and the elements along `axes`.
std::pair<Tensor, Tensor> range_with_zero(const Tensor& x, const Axes& axes) {
  return {minimum(x.widen().min(axes), 0), maximum(x.widen().max(axes), 0)};
}

/// The two results of a `choose_qparams`, of the types that were traced.
Results as_parameters(const Site& site, const Tensor& scale, const Tensor& zero) {
  Results results{scale, zero.broadcast(scale.shape())};
  for (size_t i = 0; i < results.size(); ++i) {
    if (!site.uses(i)) continue;
    results[i] = results[i]->to(site.call.results[i]->dtype).reshape(site.call.results[i]->shape);
  }
  return results;
}

/// `width / steps`, rounded at each step as eager does for data of `dtype`.
Tensor step_size(const Tensor& width, double steps, DType dtype, double least) {
  return maximum((width.to(dtype).widen() / steps).to(dtype).widen(), least);
}

Results choose_affine(const Site& site, Tensor x, int64_t lowest, int64_t highest, double least) {
  const auto [low, high] = range_with_zero(x, x.axes_from(0));
  const Tensor scale =
      step_size(high - low, static_cast<double>(highest - lowest), x.dtype(), least);
  return as_parameters(site, scale, clamp(lowest - round(low / scale), lowest, highest));
}

Results choose_symmetric(const Site& site, Tensor x, int64_t lowest, int64_t highest, double least,
                         Ignored /*dtype*/) {
  const auto* dtype = std::get_if<DType>(&site.call.arguments[4].value);
  require(dtype != nullptr, "an argument is not a dtype");
  const auto [low, high] = range_with_zero(x, x.axes_from(0));
  const double steps = static_cast<double>(highest - lowest) / 2;
  return as_parameters(site, step_size(maximum(-low, high), steps, x.dtype(), least),
                       Operand(*dtype == DType::U8 ? 128 : 0).to(site.graph, DType::I64));
}

Results choose_per_token(const Site& site, Tensor x) {
  support_only(x.dtype() == DType::F32, "its input is {}", name(x.dtype()));
  return as_parameters(site, maximum(abs(x).max({x.axis(-1)}), 1e-5) / 127,
                       Operand(0).to(site.graph, DType::I64));
}

Results choose_affine_per_token(const Site& site, Tensor x) {
  support_only(x.dtype() == DType::F32, "its input is {}", name(x.dtype()));
  const auto [low, high] = range_with_zero(x, {x.axis(-1)});
  const Tensor scale = step_size(high - low, 255, x.dtype(), 0x1p-23);
  const Tensor from_low = low / scale;
  const Tensor from_high = high / scale;
  const Tensor zero =
      where((from_low - 128) + (from_high + 127) > 0, -128 - from_low, 127 - from_high);
  return as_parameters(site, scale, round(clamp(zero, -128, 127)));
}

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

void add_quantized(Table& table) {
  const auto add = [&](std::string_view name, auto function) {
    table.add(fmt::format("quantized_decomposed::{}", name), function);
  };
  for (const char* overload : {"default", "tensor", "tensor2"}) {
    add(fmt::format("quantize_per_tensor.{}", overload), quantize_per_tensor);
    add(fmt::format("dequantize_per_tensor.{}", overload), dequantize_per_tensor);
  }
  add("quantize_per_channel", quantize_per_channel);
  add("dequantize_per_channel", dequantize_per_channel);
  add("quantize_per_token", quantize_per_token);
  add("dequantize_per_token", [](const Site& site, Tensor codes, Tensor scales, Tensor zeros) {
    return dequantize(site, codes, scales, zeros);
  });
  add("quantize_per_channel_group", quantize_groups);
  add("dequantize_per_channel_group", dequantize_groups);
  add("choose_qparams.tensor", choose_affine);
  add("choose_qparams_symmetric.tensor", choose_symmetric);
  add("choose_qparams_per_token", choose_per_token);
  add("choose_qparams_per_token_asymmetric", choose_affine_per_token);
  add("convert_element_type.no_fuse",
      [](const Site& site, Tensor x) { return x.to(site.traced().dtype); });
}

}  // namespace vitrify::aten
