// What the stand-in keeps in the 128 bytes of a CUtensorMap, which are opaque on a card.
#pragma once

#include <cstdint>

namespace ptx {

struct TensorMap {
  static constexpr uint32_t mark = 0x70616d74;

  uint64_t address;
  uint64_t strides[5];  // In bytes.
  uint32_t sizes[5];
  uint32_t seal = mark;
  uint16_t box[5];
  uint16_t rank;
  // With no pixels it is of tiles, and these are unused. They belong to the axes from 1 on.
  uint16_t pixels;
  int16_t lower[3], upper[3];
  uint8_t steps[3];
};
static_assert(sizeof(TensorMap) <= 128);

}  // namespace ptx
