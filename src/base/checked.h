#pragma once

#include <cstdint>

#include "base/error.h"

/// Integer arithmetic on sizes, which throws where the result would be wrong.
namespace vitrify::checked {

inline int64_t add(int64_t a, int64_t b) {
  int64_t result = 0;
  require(!__builtin_add_overflow(a, b, &result), "a size overflows: {} + {}", a, b);
  return result;
}

inline int64_t multiply(int64_t a, int64_t b) {
  int64_t result = 0;
  require(!__builtin_mul_overflow(a, b, &result), "a size overflows: {} * {}", a, b);
  return result;
}

inline int64_t floor_div(int64_t a, int64_t b) {
  require(b != 0, "a size is divided by zero");
  if (b == -1) return multiply(a, -1);
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

inline int64_t ceil_div(int64_t a, int64_t b) { return floor_div(add(a, b - 1), b); }

inline int64_t round_up(int64_t a, int64_t multiple) {
  return multiply(ceil_div(a, multiple), multiple);
}

}  // namespace vitrify::checked
