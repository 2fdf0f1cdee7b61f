#include "codegen/half.h"

#include "codegen/arithmetic.h"

namespace vitrify::codegen {
namespace {

// float32 has 13 more bits of fraction than float16, and its exponent's bias is 112 greater.
constexpr int extra_bits = 13;
constexpr int32_t extra_bias = 112 << 23;

Value bits_of_half(const Value& half) { return convert(bit_cast(half, DType::I16), DType::I32); }

Value half_from_bits(const Value& bits, DType dtype) {
  return bit_cast(convert(bits, DType::I16), dtype);
}

/// `bits >> count`, rounded to nearest even.
Value shift_and_round(const Value& bits, int count) {
  const Value odd = (bits >> count) & 1;
  return (bits + ((1 << (count - 1)) - 1) + odd) >> count;
}

}  // namespace

Value round_to_odd(const Value& wide) {
  const Value nearest = convert(wide, DType::F32);
  const Value rounded = abs(convert(nearest, DType::F64));
  const Value bits = bit_cast(nearest, DType::I32);
  return bit_cast(
      select(rounded > abs(wide), (bits - 1) | 1, select(rounded < abs(wide), bits | 1, bits)),
      DType::F32);
}

Value widen_bfloat16(const Value& half) { return bit_cast(bits_of_half(half) << 16, DType::F32); }

Value narrow_to_bfloat16(const Value& single) {
  constexpr int quiet_nan = 0x7fc0;
  const Value rounded = shift_and_round(bit_cast(single, DType::I32), 16);
  return half_from_bits(select(not_equal(single, single), quiet_nan, rounded), DType::BF16);
}

Value widen_float16(const Value& half) {
  constexpr int lowest_normal = 0x0400;
  constexpr int infinity = 0x7c00;
  const Value bits = bits_of_half(half);
  const Value magnitude = bits & 0x7fff;
  const Value normal = (magnitude << extra_bits) + extra_bias;
  const Value large = select(magnitude >= infinity, normal + extra_bias, normal);
  const Value denormal = convert(magnitude, DType::F32) * 0x1p-24;
  return copy_sign(select(magnitude < lowest_normal, denormal, bit_cast(large, DType::F32)),
                   bit_cast(bits, DType::F32));
}

Value narrow_to_float16(const Value& single) {
  constexpr int quiet_nan = 0x7e00;
  constexpr int32_t bits_of_one_half = 0x3f000000;
  // 2^16 has the exponent of float16's infinity.
  const Value magnitude = min(abs(single), 0x1p16);
  const Value normal = shift_and_round(bit_cast(magnitude, DType::I32) - extra_bias, extra_bits);
  // The last place of 0.5 is worth the smallest denormal, so the addition does the rounding.
  const Value denormal = bit_cast(magnitude + 0.5, DType::I32) - bits_of_one_half;
  const Value number = select(magnitude < 0x1p-14, denormal, normal);
  const Value sign = (bit_cast(single, DType::I32) >> 16) & 0x8000;
  return half_from_bits(select(not_equal(single, single), quiet_nan, number) | sign, DType::F16);
}

}  // namespace vitrify::codegen
