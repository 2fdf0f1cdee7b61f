#pragma once

#include <optional>
#include <vector>

#include "cuda/arch.h"
#include "kernel/kernel.h"

/// Hopper's copy engine (TMA) brings a whole *box* of a tensor to shared memory, swizzled, and with
/// zeros for whatever lies outside the tensor. The host describes each tensor to it in a map.
namespace vitrify::cuda {

/// The depth of every box, which is the widest that can be swizzled.
inline constexpr int bulk_chunks = 8;
/// The bytes of a box's row.
inline constexpr int box_pitch = bulk_chunks * chunk_bytes;
/// The columns of a product that four lanes share, so that each has a vector of 8.
inline constexpr int piece_columns = 32;

struct TensorMap {
  struct Axis {
    Extent size;
    Extent stride;  ///< In elements.
    int box = 1;
    Extent coordinate;  ///< Of the box, with each of the kernel's variables at its first value.
    auto operator<=>(const Axis&) const = default;
  };

  /// A spatial axis of a convolution.
  struct Window {
    /// A window starts from `lower` on, and at most `upper` past the axis's last element.
    int lower;
    int upper;
    int step;
    Extent tap;  ///< Its element that the box takes.
    auto operator<=>(const Window&) const = default;
  };

  Access origin;           ///< Its offset has no variable.
  std::vector<Axis> axes;  ///< The innermost first, whose stride is 1.
  /// If there are any, the box's rows are `pixels` windows in turn (im2col). They belong to the
  /// axes from 1 on.
  std::vector<Window> windows;
  int pixels = 0;

  void for_each_extent(const std::function<void(const Extent&)>& visit) const;
  auto operator<=>(const TensorMap&) const = default;
};

// Each gives nothing if no map can describe the operand.

/// For boxes of `count` trips of `rows`, which lie along `depth`.
std::optional<TensorMap> map_matrix(const Access& matrix, const Loop& rows, const Loop& depth,
                                    int count);

/// The same, but the rows of each piece arrive in such an order that a lane's sums are neighbours:
/// row 8 t + 2 j + e lies at 8 j + 2 t + e.
std::optional<TensorMap> map_interleaved(const Access& matrix, const Loop& rows, const Loop& depth,
                                         int count);

/// For the left side of a convolution's kernel.
std::optional<TensorMap> map_windows(const Kernel& kernel, int count);

}  // namespace vitrify::cuda
