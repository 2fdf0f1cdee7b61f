#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/dtype.h"

namespace vitrify::cuda {

inline constexpr int warp_size = 32;
/// The warps of a warp group.
inline constexpr int group_warps = 4;
/// The rows of a matrix instruction that one warp holds.
inline constexpr int fragment_rows = 16;
/// The widest access to memory, and the unit in which tiles are copied. Every buffer starts at a
/// multiple of it.
inline constexpr int chunk_bytes = 16;
/// Ampere's, which brought `cp.async` and bfloat16. A kernel is PTX for it, which the driver
/// compiles for any later card, unless its instructions need more.
inline constexpr int least_capability = 80;
/// CUDA 12.0, the oldest that any supported PyTorch runs on.
inline constexpr int least_driver = 12000;
inline constexpr int least_driver_to_start_early = 12030;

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
  int capability = least_capability;  ///< Such as 90 for 9.0.
  int driver = least_driver;          ///< The newest CUDA that it supports: 13020 is 13.2.
  /// For tests and for fitting the model of time: the row of its table that every bulk tile takes,
  /// and the parts of every product's depth, wherever those are possible.
  std::optional<int> pinned_tile;
  std::optional<int> pinned_parts;

  /// Whether a kernel of a graph can start before the last has ended: programmatic dependent
  /// launch.
  bool starts_kernels_early() const {
    return capability >= 90 && driver >= least_driver_to_start_early;
  }
};

/// What the tensor cores multiply. Unsigned bytes meet signed ones.
enum class Element : uint8_t { F16, BF16, TF32, S8, U8, E4M3 };

/// As PTX spells it.
std::string_view name(Element element);
/// That of a 16-bit float, or of float32 if it may be rounded.
std::optional<Element> element_of(DType dtype, bool allow_tf32 = false);

/// A row of the table in arch.cpp. Each warp multiplies 16 rows that are two chunks deep, and sums
/// in 32 bits.
struct MatrixInstruction {
  enum class Kind : uint8_t {
    Warp,       ///< `mma`, by 8 columns, from registers.
    Sparse,     ///< `mma.sp`: the same, with rows that keep two of every four elements.
    WarpGroup,  ///< `wgmma`: four warps at once, by many columns that are in shared memory.
  };

  Kind kind;
  Element element;
  /// Its multiply-adds in a cycle, over those of `mma` on an A100 for elements of that size.
  int speed = 1;
  int least_capability = cuda::least_capability;
  int most_capability = INT32_MAX;
  int least_driver = cuda::least_driver;

  std::string_view mnemonic() const;
};

/// Null if the card or its driver lacks it.
const MatrixInstruction* find_instruction(const Target& target, MatrixInstruction::Kind kind,
                                          Element element);

/// The oldest version and target of PTX that a kernel can have. `instruction` may be null.
std::string directives_for(const MatrixInstruction* instruction, bool starts_early);

}  // namespace vitrify::cuda
