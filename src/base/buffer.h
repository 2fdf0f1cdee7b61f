#pragma once

#include <cstdint>

#include "base/extent.h"

namespace vitrify {

inline constexpr int64_t cache_line_bytes = 64;

/// Memory that the steps of a program share.
struct Buffer {
  enum class Kind : uint8_t { Input, Updated, Output, Arena };
  Kind kind;
  int position = 0;  ///< Of an output, or of an input, updated or not.
  Extent bytes;      ///< Of an arena buffer.
};

}  // namespace vitrify
