#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "base/dtype.h"

namespace vitrify::cuda {

inline constexpr int warp_size = 32;
/// The widest access to memory, and the unit in which tiles are copied. Every buffer starts at a
/// multiple of it.
inline constexpr int chunk_bytes = 16;
/// Ampere's, which brought `cp.async` and bfloat16. All code is PTX for it, which the driver
/// compiles for any later card.
inline constexpr int least_capability = 80;
/// CUDA 11.0, the first that reads that PTX.
inline constexpr int least_driver = 11000;

inline int chunk_length(DType dtype) { return chunk_bytes / size_in_bytes(dtype); }

/// All that code generation knows about a card, and how exact the caller wants products.
struct Target {
  int multiprocessors;
  int64_t shared_bytes;  ///< The most that a block may have.
  /// Whether float32 may be rounded to TF32, for the tensor cores.
  bool tf32_matmul = false;
  bool tf32_convolution = true;
  /// The device on which the code is loaded. With none, it is only generated.
  std::optional<int> ordinal;
};

/// A tensor core's product of 16 rows by 8 columns, two chunks deep, summed in float32.
struct MatrixInstruction {
  DType operand;
  std::string_view type;   ///< As PTX spells it.
  std::string_view shape;  ///< Likewise.
};

/// That for `operand`, or null if plain multiply-adds must do.
const MatrixInstruction* matrix_instruction(DType operand, bool allow_tf32);

}  // namespace vitrify::cuda
