#pragma once

#include <optional>

#include "aten/tensor.h"

namespace vitrify::aten {

/// The position that a Python index names in an axis of the given size.
inline Extent position(Graph& graph, const Extent& index, const Extent& size) {
  return decide_less_equal(graph, 0, index) ? index : index + size;
}

/// Where a Python slice begins. An empty slice may begin beyond the end.
inline Extent slice_start(Graph& graph, const std::optional<Extent>& start, const Extent& size) {
  if (!start) return 0;
  const Extent first = position(graph, *start, size);
  return provably_less_equal(0, *start) ? first : max(first, 0);
}

}  // namespace vitrify::aten
