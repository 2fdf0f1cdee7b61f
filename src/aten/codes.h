#pragma once

#include <optional>

#include "aten/tensor.h"

/// What keeps the products of a model that is quantized already on its codes.
namespace vitrify::aten {

inline bool is_byte(DType dtype) { return dtype == DType::I8 || dtype == DType::U8; }

/// The float32 `(codes - zero) * scales`.
Tensor decode(const Tensor& codes, Tensor scales, const std::optional<Tensor>& zero);

/// The right side of a matmul, as a decoded tensor if it is spelled `(int8 weights - zero) *
/// scale`.
Tensor recognise_codes(const Tensor& right);

/// If both sides are codes and either has offsets: a convolution of the codes without them, which
/// suits an integer dot product, plus the offsets' terms, which take a fraction of its work.
std::optional<Tensor> convolve_apart_from_offsets(const Tensor& x, const Tensor& weights,
                                                  const std::optional<Tensor>& bias,
                                                  const op::Convolution& convolution);

}  // namespace vitrify::aten
