#include "mbarriers.h"

#include <algorithm>

#include "fault.h"

namespace ptx {

void Mbarriers::start_block(uint32_t shared_bytes) {
  shared_bytes_ = shared_bytes;
  all_.clear();
  lines_.clear();
  clocks_ = {};
  for (unsigned warp = 0; warp < most_warps; ++warp) clocks_[warp][warp] = 1;
}

void Mbarriers::join(Clock& to, const Clock& from) {
  for (unsigned warp = 0; warp < most_warps; ++warp) to[warp] = std::max(to[warp], from[warp]);
}

unsigned Mbarriers::warp_of(unsigned thread) {
  if (thread / 32 >= most_warps) fail_thread(thread, "mbarriers of so many warps are not modelled");
  return thread / 32;
}

void Mbarriers::synchronize() {
  if (all_.empty()) return;
  Clock all{};
  for (const Clock& clock : clocks_) join(all, clock);
  for (unsigned warp = 0; warp < most_warps; ++warp) ++(clocks_[warp] = all)[warp];
}

void Mbarriers::create(uint32_t address, uint32_t arrivals, unsigned thread) {
  if (address % 8 != 0 || address + 8 > shared_bytes_ || is_filled(address))
    fail_thread(thread, "no mbarrier can be at %u", address);
  const unsigned warp = warp_of(thread);
  (all_[address] = {arrivals, arrivals}).created[warp] = clocks_[warp][warp];
}

Mbarriers::Mbarrier& Mbarriers::find(uint32_t address, unsigned thread) {
  const auto found = all_.find(address);
  if (found == all_.end() ||
      !std::ranges::equal(found->second.created, clocks_[warp_of(thread)], std::less_equal())) {
    fail_thread(thread, "the mbarrier at %u may not have been initialized", address);
  }
  return found->second;
}

void Mbarriers::advance(Mbarrier& mbarrier) {
  if (mbarrier.missing > 0 || mbarrier.bytes != 0) return;
  ++mbarrier.phase;
  mbarrier.missing = mbarrier.arrivals;
  mbarrier.ended = mbarrier.gathered;
}

void Mbarriers::arrive(uint32_t address, uint32_t announced, unsigned thread) {
  Mbarrier& mbarrier = find(address, thread);
  if (mbarrier.missing == 0)
    fail_thread(thread, "too many arrivals at the mbarrier at %u", address);
  const unsigned warp = warp_of(thread);
  join(mbarrier.gathered, clocks_[warp]);
  ++clocks_[warp][warp];
  mbarrier.bytes += announced;
  --mbarrier.missing;
  advance(mbarrier);
}

bool Mbarriers::try_wait(uint32_t address, uint32_t parity, unsigned thread) {
  Mbarrier& mbarrier = find(address, thread);
  if (parity > 1) fail_thread(thread, "a parity is 0 or 1");
  if (mbarrier.phase % 2 == parity) return false;
  join(clocks_[warp_of(thread)], mbarrier.ended);
  mbarrier.seen[warp_of(thread)] = mbarrier.phase;
  return true;
}

void Mbarriers::fill(uint32_t to, uint32_t bytes, uint32_t address, unsigned thread) {
  if (to % line_bytes != 0 || uint64_t{to} + bytes > shared_bytes_)
    fail_thread(thread, "out of bounds or misaligned: a box of %u bytes at %u", bytes, to);
  if (const auto next = all_.lower_bound(to); next != all_.end() && next->first < to + bytes)
    fail_thread(thread, "a box covers the mbarrier at %u", next->first);
  Mbarrier& mbarrier = find(address, thread);
  lines_.resize(shared_bytes_ / line_bytes);
  for (uint32_t at = to; at < to + bytes; at += line_bytes) {
    Line& line = lines_[at / line_bytes];
    if (line.source != nullptr && std::ranges::max(line.source->seen) <= line.phase)
      fail_thread(thread, "race in shared memory: a box at %u while another is in flight", at);
    for (unsigned warp = 0; warp < most_warps; ++warp) {
      if (line.reads[warp] <= clocks_[warp_of(thread)][warp]) continue;
      fail_thread(thread, "race in shared memory: a box at %u, which warp %u may still read", at,
                  warp);
    }
    line = {&mbarrier, mbarrier.phase};
  }
  mbarrier.bytes -= bytes;
  advance(mbarrier);
}

void Mbarriers::read(uint64_t address, unsigned thread) {
  if (!is_filled(address))
    fail_thread(thread, "read of shared memory at %u, which no box has filled",
                static_cast<unsigned>(address));
  Line& line = lines_[address / line_bytes];
  const unsigned warp = warp_of(thread);
  if (line.source->seen[warp] <= line.phase)
    fail_thread(thread, "read of shared memory at %u while its box is in flight",
                static_cast<unsigned>(address));
  line.reads[warp] = clocks_[warp][warp];
}

void Mbarriers::end_block() const {
  for (const Line& line : lines_) {
    if (line.source != nullptr && std::ranges::max(line.source->seen) <= line.phase)
      fail_thread(0, "the block ends while a box is in flight");
  }
}

}  // namespace ptx
