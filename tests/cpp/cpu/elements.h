#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <vector>

#include "base/dtype.h"

/// Elements of any dtype in memory, handled without any of the code under test.
namespace vitrify::cpu::harness {

inline constexpr double infinity = std::numeric_limits<double>::infinity();
inline constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();

inline double value_of_float16(uint16_t bits) {
  const int exponent = bits >> 10 & 31;
  const int fraction = bits & 1023;
  const double magnitude = exponent == 31  ? (fraction == 0 ? infinity : not_a_number)
                           : exponent == 0 ? std::ldexp(fraction, -24)
                                           : std::ldexp(1024 + fraction, exponent - 25);
  return bits >> 15 != 0 ? -magnitude : magnitude;
}

class Elements {
 public:
  explicit Elements(DType dtype, size_t count = 0)
      : dtype_(dtype), width_(size_in_bytes(dtype)), bytes_(count * width_) {}

  size_t size() const { return bytes_.size() / width_; }
  void* data() { return bytes_.data(); }

  void push_bits(uint64_t bits) {
    bytes_.resize(bytes_.size() + width_);
    std::memcpy(&bytes_[bytes_.size() - width_], &bits, width_);
  }

  /// For any dtype but the 16-bit floats.
  void push(Scalar value) {
    push_bits(dtype_ == DType::F64   ? std::bit_cast<uint64_t>(value.as_real())
              : dtype_ == DType::F32 ? std::bit_cast<uint32_t>(static_cast<float>(value.as_real()))
                                     : value.as_integer());
  }

  uint64_t bits(size_t index) const {
    uint64_t result = 0;
    std::memcpy(&result, &bytes_[index * width_], width_);
    return result;
  }

  Scalar operator[](size_t index) const {
    const uint64_t raw = bits(index);
    const auto low = static_cast<uint32_t>(raw);
    switch (dtype_) {
      case DType::F16: return Scalar::real(dtype_, value_of_float16(low));
      case DType::BF16: return Scalar::real(dtype_, std::bit_cast<float>(low << 16));
      case DType::F32: return Scalar::real(dtype_, std::bit_cast<float>(low));
      case DType::F64: return Scalar::real(dtype_, std::bit_cast<double>(raw));
      default: return Scalar::integer(dtype_, static_cast<int64_t>(raw));
    }
  }

 private:
  DType dtype_;
  size_t width_;
  std::vector<uint8_t> bytes_;
};

/// Equal in every bit, or both NaN.
inline bool same(Scalar a, Scalar b) {
  return a == b || (std::isnan(a.as_real()) && std::isnan(b.as_real()));
}

/// The error in units of the last place of a float32. It is infinite for a wrong NaN, infinity or
/// sign.
inline double ulp_error(float actual, double exact) {
  if (std::isnan(actual) || std::isnan(exact)) {
    return std::isnan(actual) && std::isnan(exact) ? 0 : infinity;
  }
  if (std::signbit(actual) != std::signbit(exact)) return infinity;
  if (exact == 0 || std::isinf(actual) || std::isinf(static_cast<float>(exact))) {
    return actual == static_cast<float>(exact) ? 0 : infinity;
  }
  return std::ldexp(std::abs(actual - exact), 23 - std::max(std::ilogb(exact), -126));
}

}  // namespace vitrify::cpu::harness
