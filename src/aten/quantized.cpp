// Models that torchao or PT2E has quantized. Dequantizing becomes `op::Decode`, which a product
// reads without making floats of it.

#include <algorithm>

#include "aten/codes.h"
#include "aten/table.h"

namespace vitrify::aten {
namespace {

using std::optional;

/// A number, or the one element of a tensor, as a tensor of rank 0.
Tensor one_number(const Site& site, const Operand& operand, DType dtype) {
  return operand.to(site.graph, dtype).reshape({});
}

/// The dtype in which eager combines float32 data with a tensor of scales.
DType arithmetic_for(const Tensor& scales) { return std::max(scales.dtype(), DType::F32); }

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

}  // namespace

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
