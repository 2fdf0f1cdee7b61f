#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "base/dtype.h"

namespace vitrify {

/// A way to hold a number in a few bits, as a *code*: one row of the table in formats.cpp.
enum class Format : uint8_t { Int8, Int4, Fp8, Fp6 };

/// All that the encoder and the decoders know of a format. It is an integer, or a small float with
/// a sign, subnormal numbers, and no infinity or NaN.
struct FormatInfo {
  Format format;
  std::string_view name;
  DType dtype;  ///< Of a tensor of codes, which holds one in each element.
  int bits;
  int exponent_bits;  ///< 0 for an integer, and at most 4.
  double lowest;
  double highest;

  bool is_integer() const { return exponent_bits == 0; }
  int fraction_bits() const { return bits - 1 - exponent_bits; }
  int bias() const { return (1 << (exponent_bits - 1)) - 1; }

  // A small float is decoded by laying its fields over those of a float16.

  /// Where the fraction's lowest bit then lies.
  int shift_in_half() const { return 10 - fraction_bits(); }
  /// A code's value, over that of the float16. It is 1 for an integer.
  double unit() const { return is_integer() ? 1 : 1 << (15 - bias()); }
};

std::span<const FormatInfo> formats();
const FormatInfo& info(Format format);

}  // namespace vitrify
