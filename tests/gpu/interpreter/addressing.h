// What all the instructions that access memory share.
#pragma once

#include "decoder.h"

namespace ptx {

// Generic addresses keep their space in the top byte, which is zero for global memory.
constexpr int window_shift = 56;
constexpr uint64_t window(Space space) {
  return space <= Space::global ? 0 : uint64_t{static_cast<uint8_t>(space)} << window_shift;
}

// The mode of an instruction that accesses memory.
struct Access {
  Space space;
  bool wide_base;
  bool unordered;
  uint8_t detail;  // Whether a load extends the sign, which atomic this is, or `trans`.
};

inline Access access_of(const Instruction& instruction) {
  return std::bit_cast<Access>(instruction.mode);
}

// Fills `addresses` for all the lanes, and checks the alignment of those in the mask.
void find_addresses(const Warp& warp, Value base, bool wide, int64_t offset, unsigned size,
                    Mask mask, uint64_t* addresses);

Space take_space(Decoder& decoder);
// Takes the space and the hints, which change nothing here.
Access take_access(Decoder& decoder, Value base);
void set_access(Instruction& instruction, Access access, int64_t offset);

}  // namespace ptx
