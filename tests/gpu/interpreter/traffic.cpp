#include "traffic.h"

#include <algorithm>

namespace ptx {
namespace {

constexpr unsigned sector_bytes = 32, banks = 32, bank_bytes = 4;

// Leaves the distinct values of address / unit in `found`, and returns their number.
unsigned distinct(const uint64_t* addresses, Mask mask, unsigned unit, uint64_t* found) {
  unsigned count = 0;
  FOR_LANES(lane, mask) {
    const uint64_t value = addresses[lane] / unit;
    if (std::find(found, found + count, value) == found + count) found[count++] = value;
  }
  return count;
}

}  // namespace

void count_global(Block& block, const uint64_t* addresses, unsigned size, Mask mask) {
  block.counts.global_bytes[std::countr_zero(size)] += size * std::popcount(mask);
  if (!block.options.count_traffic || mask == 0) return;
  uint64_t sectors[lanes];
  ++block.counts.global_requests;
  block.counts.global_sectors += distinct(addresses, mask, sector_bytes, sectors);
}

void count_shared(Block& block, const uint64_t* addresses, unsigned size, Mask mask) {
  block.counts.shared_bytes[std::countr_zero(size)] += size * std::popcount(mask);
  if (!block.options.count_traffic || mask == 0) return;
  ++block.counts.shared_requests;
  // Wide accesses are served a half or a quarter of the warp at a time.
  const unsigned unit = std::max(size, bank_bytes), together = banks * bank_bytes / unit;
  for (unsigned first = 0; first < lanes; first += together) {
    uint64_t units[lanes];
    unsigned depths[banks] = {}, deepest = 1;
    const Mask phase = mask & (all_lanes >> (lanes - together) << first);
    for (unsigned i = distinct(addresses, phase, unit, units); i-- > 0;) {
      deepest = std::max(deepest, ++depths[units[i] % together]);
    }
    block.counts.bank_conflicts += deepest - 1;
  }
}

}  // namespace ptx
