#pragma once

#include "cpu/schedule/kernel.h"

/// A kernel's results, seen as *images* of *lines*. Those are a convolution's own, and for any
/// other kernel just two outer loops.
namespace vitrify::cpu {

struct Lines {
  Extent images;
  int64_t count;  ///< In each image.
  auto operator<=>(const Lines&) const = default;
};

// The variables of those two loops, which no kernel's own reach.
inline constexpr int image_variable = 1 << 10;
inline constexpr int line_variable = image_variable + 1;

/// The lines that a kernel's loops and indices suggest, if any.
std::optional<Lines> natural_lines(const Kernel& kernel);

/// Leaves the kernel only one of `count` equal parts of its outermost loop over results, which
/// `variable` picks. Fails if that loop has no such parts.
bool peel(Kernel& kernel, int variable, const Extent& count);

}  // namespace vitrify::cpu
