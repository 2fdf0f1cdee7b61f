// Matrix products and attention.

#include <cmath>
#include <limits>

#include "aten/codes.h"
#include "aten/table.h"

namespace vitrify::aten {
namespace {

using std::optional;

Tensor matmul(const Tensor& a, const Tensor& b, const optional<Tensor>& bias = std::nullopt) {
  require(a.dtype() == b.dtype(), "{} cannot multiply {}", name(a.dtype()), name(b.dtype()));
  // Eager has no kernel for bools, but needs none if an operand is empty.
  if (a.dtype() == DType::Bool && !bias && product(a.shape()) * product(b.shape()) == 0) {
    return matmul(a.to(DType::U8), b.to(DType::U8)).to(DType::Bool);
  }
  Tensors operands{recognise_codes(b.widen())};
  if (bias) operands.push_back(*bias);
  return a.widen().apply(op::Matmul{}, operands);
}

Tensor matrix_times_vector(Tensor matrix, Tensor vector) {
  return matmul(vector.unsqueeze(0), matrix.transpose(0, 1)).flatten();
}

/// With a `beta` of zero, `x` is not read, so its NaNs do not spread.
Tensor scaled_sum(const Tensor& x, const Tensor& product, const Tensor& beta, const Tensor& alpha) {
  return beta.constant() == 0.0 ? product * alpha : product * alpha + x * beta;
}

Tensor add_matmul(Wide x, Tensor a, Tensor b, Precise beta, Precise alpha) {
  const bool is_bias = x.rank() > 0 && x.size(-1) == b.size(-1) && product(x.shape()) == b.size(-1);
  if (is_bias && beta.constant() == 1.0 && alpha.constant() == 1.0) {
    return matmul(a, b, x.flatten());
  }
  return scaled_sum(x, matmul(a, b), beta, alpha);
}

Tensor cross(Promoted a, Promoted b, int64_t dim) {
  const auto turned = [dim](const Tensor& x, int by) {
    return concat({x.slice(dim, by, 3 - by), x.slice(dim, 0, by)}, dim);
  };
  return turned(a, 1) * turned(b, 2) - turned(a, 2) * turned(b, 1);
}

/// The operands are [batch, heads, positions, features]. Several query heads may share a key head.
Tensor attention(Wide query, Wide key, Wide value, double dropout, bool causal, optional<Wide> mask,
                 optional<double> scale) {
  support_only(dropout == 0, "random numbers come from PyTorch");
  const auto for_each_query_head = [&](const Tensor& x) {
    return x.repeat_each(1, floor_div(query.size(1), x.size(1)));
  };
  Tensors operands{for_each_query_head(key), for_each_query_head(value)};
  if (mask) {
    Tensor bias = *mask;
    if (bias.dtype() == DType::Bool) {
      const Tensor zero = Operand(0).to(bias.graph(), query.dtype());
      bias = where(bias, zero, -std::numeric_limits<double>::infinity());
    }
    const Shape scores{query.size(0), query.size(1), query.size(2), key.size(2)};
    operands.push_back(bias.to(query.dtype()).broadcast(scores));
  }
  const Extent features = query.size(-1);
  if (!scale && features.is_constant()) scale = 1 / std::sqrt(features.constant_term());
  // The primitive's scale is a constant, so one that depends on a symbol goes into the query.
  const Tensor scaled =
      scale ? query : query * rsqrt(Operand(features).to(query.graph(), query.dtype()));
  return scaled.apply(op::Attention{Scalar::real(query.dtype(), scale.value_or(1)), causal},
                      operands);
}

// The operations that only CUDA's traces hold. Their other results are for gradients.

Tensor flash_attention(Wide query, Wide key, Wide value, double dropout, bool causal,
                       Ignored /*debug_mask*/, optional<double> scale) {
  // Where the numbers differ, its diagonal ends at the last key. The others' starts at the first.
  support_only(!causal || query.size(2) == key.size(2), "a causal mask is aligned to the last key");
  return attention(query, key, value, dropout, causal, std::nullopt, scale);
}

Tensor efficient_attention(Wide query, Wide key, Wide value, optional<Wide> bias,
                           Ignored /*log_sum_exp*/, double dropout, bool causal,
                           optional<double> scale) {
  return attention(query, key, value, dropout, causal, bias, scale);
}

Tensor cudnn_attention(Wide query, Wide key, Wide value, optional<Wide> bias,
                       Ignored /*log_sum_exp*/, double dropout, bool causal, Ignored /*debug_mask*/,
                       optional<double> scale) {
  return attention(query, key, value, dropout, causal, bias, scale);
}

}  // namespace

void add_products(Table& table) {
  table.add("mm bmm", [](Tensor a, Tensor b) { return matmul(a, b); });
  table.add("addmm baddbmm", add_matmul);
  table.add("addbmm", [](Wide x, Tensor a, Tensor b, Precise beta, Precise alpha) {
    return scaled_sum(x, matmul(a, b).sum({0}).squeeze({0}), beta, alpha);
  });
  table.add("mv", matrix_times_vector);
  table.add("addmv", [](Wide x, Tensor matrix, Tensor vector, Precise beta, Precise alpha) {
    return scaled_sum(x, matrix_times_vector(matrix, vector), beta, alpha);
  });
  table.add("addr", [](Promoted x, Promoted a, Promoted b, Precise beta, Precise alpha) {
    return scaled_sum(x, a.unsqueeze(1) * b, beta, alpha);
  });
  table.add("dot vdot", [](Wide a, Wide b) { return (a * b).sum({0}).squeeze({0}); });
  table.add("linalg_cross", cross);
  table.add("_int_mm", [](Stored a, Stored b) { return matmul(a, b); });
  table.add("_weight_int8pack_mm", [](Wide x, Tensor weights, Wide scales) {
    return matmul(x, weights.transpose(0, 1).to(x.dtype())) * scales;
  });
  table.add("_scaled_dot_product_flash_attention_for_cpu", attention);
  table.add("_scaled_dot_product_flash_attention", flash_attention);
  table.add("_scaled_dot_product_efficient_attention", efficient_attention);
  table.add("_scaled_dot_product_cudnn_attention", cudnn_attention);
}

}  // namespace vitrify::aten
