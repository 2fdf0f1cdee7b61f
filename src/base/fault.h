#pragma once

#include <cstdint>

#include "base/error.h"

namespace vitrify {

/// Bits of the error word, by which a kernel reports what would raise in PyTorch.
enum class Fault : uint32_t { IndexRange = 1, DivisionByZero = 2 };

/// Throws if any bit of an error word is set.
inline void throw_faults(uint32_t word) {
  if ((word & static_cast<uint32_t>(Fault::IndexRange)) != 0) {
    fail(ErrorKind::IndexRange, "index out of range");
  }
  if ((word & static_cast<uint32_t>(Fault::DivisionByZero)) != 0) {
    fail(ErrorKind::DivisionByZero, "ZeroDivisionError: an integer was divided by zero");
  }
}

}  // namespace vitrify
