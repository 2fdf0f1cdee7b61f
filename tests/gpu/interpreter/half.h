#pragma once

#include <bit>
#include <cstdint>

namespace ptx {

// These use the low 16 bits, and have no branches so that loops over them vectorise.
inline float from_bfloat16(uint32_t bits) { return std::bit_cast<float>(bits << 16); }

inline float from_float16(uint32_t bits) {
  const auto size = static_cast<int32_t>(bits & 0x7fff);
  const auto small = std::bit_cast<uint32_t>(static_cast<float>(size) * 0x1p-24F);
  const uint32_t large = (size << 13) + (size >= 0x7c00 ? 0x70000000 : 0x38000000);
  return std::bit_cast<float>((size < 0x400 ? small : large) | (bits & 0x8000) << 16);
}

// These round to the nearest even number.
inline uint32_t to_bfloat16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline uint32_t to_float16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const auto size = static_cast<int32_t>(bits & 0x7fffffff);
  // Adding a half leaves exactly the bits that a subnormal keeps.
  const uint32_t small = std::bit_cast<uint32_t>(std::bit_cast<float>(size) + 0.5F) - 0x3f000000;
  const uint32_t large = (size - 0x38000000U + 0xfff + (size >> 13 & 1)) >> 13;
  const uint32_t rounded = size >= 0x47800000 ? 0x7c00 : size < 0x38800000 ? small : large;
  return size > 0x7f800000 ? 0x7fff : rounded | (bits >> 16 & 0x8000);
}

}  // namespace ptx
