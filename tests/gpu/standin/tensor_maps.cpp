// The driver's descriptions of tensors for the copy engine, with the limits that cuda.h states.
#include <cstring>

#include "interpreter/tensor_map.h"
#include "state.h"

using namespace standin;

namespace {

void check(bool holds, const char* what) {
  if (!holds) refuse(invalid_value, what);
}

ptx::TensorMap start_map(const void* to, int type, uint32_t rank, uint64_t address,
                         const uint64_t* sizes, const uint64_t* strides, uint32_t depth,
                         int interleave, int swizzle, int fill) {
  use_device();
  if (card().major < 9) refuse(not_supported, "the card has no copy engine for tensors");
  check(reinterpret_cast<uintptr_t>(to) % 64 == 0, "a tensor map must be aligned to 64 bytes");
  check(rank >= 1 && rank <= 5, "a tensor has 1 to 5 axes");
  check(address % 16 == 0, "a tensor must be aligned to 16 bytes");
  constexpr int swizzle_128 = 3;
  if (type > 1 || interleave != 0 || swizzle != swizzle_128 || depth << type != 128 || fill != 0)
    refuse(not_supported, "only swizzled rows of 128 bytes are modelled");
  ptx::TensorMap map{.address = address, .strides = {uint64_t{1} << type}};
  map.rank = rank;
  for (unsigned axis = 0; axis < rank; ++axis) {
    check(sizes[axis] > 0 && sizes[axis] <= UINT32_MAX, "an axis is empty or too long");
    map.sizes[axis] = sizes[axis];
    if (axis == 0) continue;
    map.strides[axis] = strides[axis - 1];
    check(map.strides[axis] % 16 == 0 && map.strides[axis] >> 40 == 0,
          "a stride is misaligned or too long");
  }
  return map;
}

}  // namespace

STANDIN_EXPORT int cuTensorMapEncodeTiled(void* to, int type, uint32_t rank, uint64_t address,
                                          const uint64_t* sizes, const uint64_t* strides,
                                          const uint32_t* box, const uint32_t* steps,
                                          int interleave, int swizzle, int /*promotion*/,
                                          int fill) {
  return call(__func__, Interface::driver, [&] {
    ptx::TensorMap map =
        start_map(to, type, rank, address, sizes, strides, box[0], interleave, swizzle, fill);
    for (unsigned axis = 0; axis < rank; ++axis) {
      check(box[axis] > 0 && box[axis] <= 256, "a box has 1 to 256 elements on each axis");
      if (steps[axis] != 1) refuse(not_supported, "tiles with steps are not modelled");
      map.box[axis] = box[axis];
    }
    std::memcpy(to, &map, sizeof map);
  });
}

STANDIN_EXPORT int cuTensorMapEncodeIm2col(void* to, int type, uint32_t rank, uint64_t address,
                                           const uint64_t* sizes, const uint64_t* strides,
                                           const int* lower, const int* upper, uint32_t channels,
                                           uint32_t pixels, const uint32_t* steps, int interleave,
                                           int swizzle, int /*promotion*/, int fill) {
  return call(__func__, Interface::driver, [&] {
    ptx::TensorMap map =
        start_map(to, type, rank, address, sizes, strides, channels, interleave, swizzle, fill);
    check(rank >= 3 && pixels > 0 && pixels <= 1024,
          "im2col takes 3 to 5 axes and 1 to 1024 pixels");
    map.pixels = pixels;
    const int limit = 1 << (16 / (rank - 2) - 1);
    for (unsigned i = 0; i + 2 < rank; ++i) {
      check(std::min(lower[i], upper[i]) >= -limit && std::max(lower[i], upper[i]) < limit,
            "a corner is too far");
      check(lower[i] < int64_t{map.sizes[i + 1]} + upper[i], "the bounding box is empty");
      check(steps[i + 1] >= 1 && steps[i + 1] <= 8, "a step is 1 to 8");
      map.lower[i] = static_cast<int16_t>(lower[i]);
      map.upper[i] = static_cast<int16_t>(upper[i]);
      map.steps[i] = steps[i + 1];
    }
    std::memcpy(to, &map, sizeof map);
  });
}
