#pragma once

#include "graph/graph.h"

/// The products that only this target has. They read their operands as those are stored, in whole
/// chunks along the last axis, and give 16-bit floats' sums in float32.
namespace vitrify::cuda {

/// [batch..., M, K] times [batch..., N, K].
struct Matmul {
  static constexpr std::string_view name = "tiled_matmul";
  bool tf32;
  auto operator<=>(const Matmul&) const = default;
};

/// An implicit GEMM of [batch, spatial..., groups, C] with [groups, N, taps * C], giving
/// [batch * positions, groups, N]. The padding is never stored: it is read as zeros.
struct Convolution {
  static constexpr std::string_view name = "implicit_gemm";
  op::Convolution geometry;
  Shape taps;
  Shape positions;
  bool tf32;
  auto operator<=>(const Convolution&) const = default;
};

/// As `op::Attention`, with a bias in float32.
struct Attention {
  static constexpr std::string_view name = "flash_attention";
  op::Attention attention;
  auto operator<=>(const Attention&) const = default;
};

op::Target operation(Matmul attributes);
op::Target operation(Convolution attributes);
op::Target operation(Attention attributes);

inline DType sum_dtype(DType operand) { return is_half(operand) ? DType::F32 : operand; }

/// Whether a tensor at `offset` lies in aligned chunks along its last axis.
bool lies_in_chunks(const Type& type, const Extent& offset);

}  // namespace vitrify::cuda
