#include "addressing.h"

#include <cinttypes>

namespace ptx {

void find_addresses(const Warp& warp, Value base, bool wide, int64_t offset, unsigned size,
                    Mask mask, uint64_t* __restrict addresses) {
  uint64_t any = 0;
  if (wide) {
    const uint64_t* bases = warp.at<uint64_t>(base);
    for (unsigned lane = 0; lane < lanes; ++lane) any |= addresses[lane] = bases[lane] + offset;
  } else {
    const uint32_t* bases = warp.at(base);
    for (unsigned lane = 0; lane < lanes; ++lane) {
      any |= addresses[lane] = bases[lane] + static_cast<uint32_t>(offset);
    }
  }
  if ((any & (size - 1)) == 0) return;
  FOR_LANES(lane, mask) {
    if (addresses[lane] % size == 0) continue;
    fail_thread(warp.first_thread + lane, "misaligned access of %u bytes at %#" PRIx64, size,
                addresses[lane]);
  }
}

Space take_space(Decoder& decoder) {
  constexpr Space spaces[] = {Space::generic, Space::global, Space::global,    Space::shared,
                              Space::shared,  Space::local,  Space::parameter, Space::parameter};
  return spaces[1 + decoder.take_any({"global", "const", "shared", "shared::cta", "local", "param",
                                      "param::entry"})];
}

Access take_access(Decoder& decoder, Value base) {
  decoder.take("nc");
  decoder.take_any({"ca", "cg", "cs", "lu", "cv", "wb", "wt"});
  decoder.take_any({"L1::evict_first", "L1::evict_last", "L1::evict_normal", "L1::no_allocate"});
  decoder.take_any({"L2::64B", "L2::128B", "L2::256B"});
  const bool unordered = decoder.take_any({"volatile", "relaxed"}) >= 0;
  decoder.take_any({"cta", "gpu", "sys"});
  return {take_space(decoder), decoder.is_wide(base), unordered, 0};
}

void set_access(Instruction& instruction, Access access, int64_t offset) {
  instruction.mode = std::bit_cast<uint32_t>(access);
  instruction.immediate = offset;
}

}  // namespace ptx
