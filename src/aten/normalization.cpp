// Softmax and the normalisation layers.

#include <cmath>
#include <limits>

#include "aten/table.h"

namespace vitrify::aten {
namespace {

using std::optional;
/// A weight, bias or running statistic, which may be absent.
using Parameter = optional<Wide>;

Tensor softmax(Promoted x, int64_t dim) {
  const Axes axes = x.axes({dim});
  const Tensor weights = exp(x - x.max(axes));
  return weights * (1 / weights.sum(axes));
}

Tensor log_softmax(Promoted x, int64_t dim) {
  const Axes axes = x.axes({dim});
  const Tensor shifted = x - x.max(axes);
  return shifted - log(exp(shifted).sum(axes));
}

/// A row that is masked throughout gives zeros.
Tensor safe_softmax(Promoted x, int64_t dim) {
  const Tensor is_masked = equal(x.max(x.axes({dim})), -std::numeric_limits<double>::infinity());
  return where(is_masked, 0, softmax(x, dim));
}

Tensor affine(Tensor x, const Parameter& weight, const Parameter& bias) {
  if (weight) x = x * *weight;
  return bias ? x + *bias : x;
}

Tensors layer_norm(Wide x, const Shape& normalized, Parameter weight, Parameter bias, double eps) {
  const Axes axes = x.axes_from(x.rank() - std::ssize(normalized));
  const Tensor mean = x.mean(axes);
  const Tensor scale = rsqrt(square(x - mean).mean(axes) + eps);
  return {affine((x - mean) * scale, weight, bias), mean, scale};
}

Tensors rms_norm(Wide x, const Shape& normalized, Parameter weight, optional<double> eps) {
  const double machine_eps = x.dtype() == DType::F64 ? std::numeric_limits<double>::epsilon()
                                                     : std::numeric_limits<float>::epsilon();
  const Axes axes = x.axes_from(x.rank() - std::ssize(normalized));
  const Tensor scale = rsqrt(square(x).mean(axes) + eps.value_or(machine_eps));
  return {affine(x * scale, weight, std::nullopt), scale};
}

/// Flattened pixels are cut into rows again, since a row for each channel is too few to share out.
Tensor in_rows(const Tensor& x) {
  constexpr int64_t row = 128;
  constexpr int64_t least_rows = 32;
  if (x.rank() == 2) return x.unsqueeze(-1);
  const optional<Extent> rows = divide_exactly(x.size(-1), row);
  return x.rank() == 3 && rows && provably_less_equal(least_rows, *rows)
             ? x.reshape_axes(2, 1, {*rows, row})
             : x;
}

/// The channels are never reshaped, since they are innermost in memory. Each row gives its
/// mean and its centred sum of squares, and those are combined for each group by Chan's formula.
Tensors group_norm(Wide input, Parameter weight, Parameter bias, Ignored /*batch*/,
                   Ignored /*channels*/, Ignored /*pixels*/, int64_t groups, double eps) {
  const Tensor x = in_rows(input);
  const Axes row = x.axes({-1});
  const Extent members = floor_div(x.size(1), groups);
  const auto grouped = [&](const Tensor& rows) {
    return rows.reshape_axes(1, 1, {groups, members});
  };
  const Tensor row_means = grouped(x.mean(row));
  const Tensor row_squares = grouped(square(x - x.mean(row)).sum(row));

  const Axes group = row_means.axes_from(2);
  const Tensor mean = row_means.mean(group);
  const Tensor squares = (row_squares + square(row_means - mean) * x.size(-1)).sum(group);
  const Tensor scale = rsqrt(squares / (members * x.count(x.axes_from(2))) + eps);

  const auto by_channel = [&](const Tensor& y) { return y.squeeze({2}).repeat_each(1, members); };
  const Tensor gain = weight ? by_channel(scale) * weight->along(1, x.rank()) : by_channel(scale);
  Tensor y = (x - by_channel(mean)) * gain;
  if (bias) y = y + bias->along(1, x.rank());
  return {y.reshape(input.shape()), mean.squeeze(group), scale.squeeze(group)};
}

/// One multiplication and one addition by vectors, which a convolution before them can absorb.
Tensor frozen_batch_norm(Wide x, Parameter weight, Parameter bias, Parameter mean,
                         Parameter variance, Ignored /*momentum*/, double eps) {
  require(mean && variance, "the running statistics are missing");
  const Tensor scale = affine(rsqrt(*variance + eps), weight, std::nullopt);
  const Tensor shift = bias ? *bias - *mean * scale : -(*mean * scale);
  return x * scale.along(1, x.rank()) + shift.along(1, x.rank());
}

/// With the mean and the inverse deviation, which are empty on the CPU and not on a GPU.
Results saving_batch_norm(Wide x, Parameter weight, Parameter bias, Parameter mean,
                          Parameter variance, Ignored /*momentum*/, double eps) {
  const Tensor y = frozen_batch_norm(x, weight, bias, mean, variance, {}, eps);
  return {y, *mean, rsqrt(*variance + eps)};
}

/// Normalises by the statistics of the batch, as instance norm does even in inference. Gives the
/// output, the mean, the inverse deviation and the unbiased variance.
Tensors measured_batch_norm(const Tensor& x, const Parameter& weight, const Parameter& bias,
                            double eps) {
  Axes axes = x.axes_from(2);
  axes.insert(axes.begin(), 0);
  const Tensor mean = x.mean(axes);
  const Tensor squares = square(x - mean).sum(axes);
  const Tensor scale = rsqrt(squares / x.count(axes) + eps);
  Tensor y = (x - mean) * (weight ? scale * weight->along(1, x.rank()) : scale);
  if (bias) y = y + bias->along(1, x.rank());
  return {y, mean.flatten(), scale.flatten(), (squares / (x.count(axes) - 1)).flatten()};
}

Results updating_batch_norm(Wide x, Parameter weight, Parameter bias, Wide mean, Wide variance,
                            bool training, double momentum, double eps) {
  if (!training) {
    return {frozen_batch_norm(x, weight, bias, mean, variance, {}, eps), mean,
            rsqrt(variance + eps), mean, variance};
  }
  const Tensors batch = measured_batch_norm(x, weight, bias, eps);
  return {batch[0], batch[1], batch[2], momentum * batch[1] + (1 - momentum) * mean,
          momentum * batch[3] + (1 - momentum) * variance};
}

Tensors weight_norm(Wide direction, Wide length, int64_t dim) {
  Axes axes = direction.axes_from(0);
  axes.erase(axes.begin() + direction.axis(dim));
  const Tensor norm = sqrt(square(direction).sum(axes));
  return {direction * (length / norm), norm};
}

}  // namespace

void add_normalization(Table& table) {
  table.add("_softmax", softmax);
  table.add("_log_softmax", log_softmax);
  table.add("_safe_softmax", safe_softmax);
  table.add("native_layer_norm", layer_norm);
  table.add("rms_norm _fused_rms_norm", rms_norm);
  table.add("native_group_norm", group_norm);
  table.add("_native_batch_norm_legit_no_training _batch_norm_no_update", saving_batch_norm);
  table.add("cudnn_batch_norm",
            [](Wide x, Parameter weight, Parameter bias, Parameter mean, Parameter variance,
               bool training, Ignored /*momentum*/, double eps) {
              if (!training) return frozen_batch_norm(x, weight, bias, mean, variance, {}, eps);
              support_only(!mean, "it updates the running statistics");
              return measured_batch_norm(x, weight, bias, eps)[0];
            });
  table.add("_native_batch_norm_legit_functional", updating_batch_norm);
  table.add("_native_batch_norm_legit.no_stats",
            [](Wide x, Parameter weight, Parameter bias, bool training, Ignored /*momentum*/,
               double eps) {
              require(training, "the running statistics are missing");
              return measured_batch_norm(x, weight, bias, eps);
            });
  table.add("_weight_norm_interface", weight_norm);
}

}  // namespace vitrify::aten
