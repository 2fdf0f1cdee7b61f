#pragma once

#include <optional>

#include "base/extent.h"

namespace vitrify::aten {

/// The position that a Python index names in an axis of the given size.
inline Extent position(const Extent& index, const Extent& size) {
  if (provably_less_equal(0, index)) return index;
  const Extent is_negative = provably_less_equal(index, -1) ? 1 : min(max(-index, 0), 1);
  return index + is_negative * size;
}

/// Where a Python slice begins. An empty slice may begin beyond the end.
inline Extent slice_start(const std::optional<Extent>& start, const Extent& size) {
  if (!start) return 0;
  const Extent first = position(*start, size);
  return provably_less_equal(0, *start) ? first : max(first, 0);
}

}  // namespace vitrify::aten
