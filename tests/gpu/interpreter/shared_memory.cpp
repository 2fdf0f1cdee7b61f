#include "shared_memory.h"

#include <algorithm>
#include <cinttypes>
#include <span>
#include <string>
#include <utility>

#include "fault.h"

namespace ptx {

SharedMemory::SharedMemory(uint32_t size, bool check_unwritten)
    : size_(size),
      check_unwritten_(check_unwritten),
      bytes_(size, 0xff),
      states_(size / granule_bytes * granule_bytes + granule_bytes),
      granules_(size / granule_bytes + 1) {}

void SharedMemory::start_block() {
  for (uint16_t& state : states_) state = unwritten;
  for (Granule& granule : granules_) granule = closed;
  logged_ = 0;
}

void SharedMemory::barrier() {
  logged_ = 0;
  uint16_t* states = states_.data();
  for (Granule& granule : granules_) {
    uint16_t least = settled;
    if (granule == closed) {
#pragma GCC unroll 1
      for (unsigned i = 0; i < granule_bytes; ++i) {
        states[i] = std::min<uint16_t>(states[i], settled);
        least = std::min(least, states[i]);
      }
    }
    granule = least == settled ? open : closed;
    states += granule_bytes;
  }
}

const uint8_t* SharedMemory::read_together(const uint64_t* addresses, unsigned count, unsigned size,
                                           unsigned first) {
  // Bounds the log of a kernel that seldom has a barrier.
  constexpr size_t longest_log = 1 << 16;
  if (logged_ == longest_log) replay_log();
  if (logged_ == log_.size()) log_.emplace_back();
  Granule* granules = granules_.data();
  const uint64_t limit = size_;
#pragma GCC unroll 4
  for (unsigned i = 0; i < count; ++i) {
    const uint64_t address = addresses[i];
    if (address >= limit || granules[address / granule_bytes] == closed) return nullptr;
    granules[address / granule_bytes] = logged;
  }
  Reads& reads = log_[logged_++];
  reads.count = count, reads.size = size, reads.first = first;
  for (unsigned i = 0; i < std::size(reads.addresses); ++i) reads.addresses[i] = addresses[i];
  return bytes_.data();
}

void SharedMemory::replay_log() {
  for (Granule& granule : granules_) granule = granule == logged ? closed : granule;
  for (const Reads& reads : std::span(log_).first(std::exchange(logged_, 0))) {
    for (unsigned i = 0; i < reads.count; ++i) {
      const uint32_t address = reads.addresses[i];
      const unsigned thread = reads.first + i;
      switch (reads.size) {
        case 1: read<1>(address, thread); break;
        case 2: read<2>(address, thread); break;
        case 4: read<4>(address, thread); break;
        case 8: read<8>(address, thread); break;
        default: read<16>(address, thread);
      }
    }
  }
}

void SharedMemory::warp_barrier(unsigned warp) {
  replay_log();
  for (uint16_t& state : states_) {
    const uint16_t kind = state & kind_bits, thread = state & thread_bits;
    const uint16_t ordered =
        kind >= written_by_thread ? written_before_warp_barrier : read_before_warp_barrier;
    state = kind >= read_by_thread && thread / 32 == warp ? ordered | thread : state;
  }
}

void SharedMemory::land(uint32_t address, unsigned size, unsigned thread) {
  uint16_t* states = states_.data() + address;
  if (size == 16) return fill<16>(states, written_by_thread | thread);
  for (unsigned i = 0; i < size; ++i) states[i] = written_by_thread | thread;
}

uint8_t* SharedMemory::unordered(uint64_t address, unsigned size, unsigned thread, bool reads) {
  if (address + size > size_ || address > size_) out_of_bounds(address, size, thread);
  for (uint64_t i = address; i < address + size; ++i) {
    if (states_[i] != unwritten) continue;
    if (reads && check_unwritten_) conflict(unwritten, i, thread, "read");
    states_[i] = settled;
  }
  return bytes_.data() + address;
}

uint16_t SharedMemory::after_rare_read(uint16_t state, uint64_t address, unsigned reader) const {
  const unsigned thread = reader & thread_bits;
  const bool same_warp = (state & thread_bits) / 32 == thread / 32;
  switch (state & kind_bits) {
    case read_by_many: return state;
    case read_before_warp_barrier:
      return same_warp ? after_read(settled, address, reader) : uint16_t{read_by_many};
    case written_by_thread:
      if ((state & thread_bits) == reader) return state;
      break;
    case written_before_warp_barrier:
      if (same_warp) return (reader & whole_warp ? passed_to_warp : passed_to_thread) | thread;
      break;
    case passed_to_thread:
    case passed_to_warp:
      if (same_warp) return (state & thread_bits) == reader ? state : passed_to_warp | thread;
      break;
    case unwritten:
      if (!check_unwritten_) return state;
      break;
    default: break;
  }
  conflict(state, address, thread, "read");
}

void SharedMemory::check_write(uint64_t address, unsigned size, unsigned thread) const {
  for (uint64_t i = address; i < address + size; ++i) {
    const unsigned other = states_[i] & thread_bits;
    switch (states_[i] & kind_bits) {
      case unwritten:
      case settled: continue;
      case read_by_thread:
      case passed_to_thread:
      case written_by_thread:
        if (other == thread) continue;
        break;
      case read_before_warp_barrier:
      case written_before_warp_barrier:
        if (other / 32 == thread / 32) continue;
        break;
      default: break;
    }
    conflict(states_[i], i, thread, "write");
  }
}

void SharedMemory::out_of_bounds(uint64_t address, unsigned size, unsigned thread) const {
  fail_thread(thread & thread_bits,
              "out of bounds: %u bytes at %" PRId64 " of %" PRIu64 " bytes of shared memory", size,
              static_cast<int64_t>(address), size_);
}

void SharedMemory::conflict(uint16_t state, uint64_t address, unsigned thread, const char* verb) {
  const unsigned kind = state & kind_bits, other = state & thread_bits;
  if (kind == unwritten) {
    fail_thread(thread, "read of unwritten shared memory at %" PRIu64, address);
  }
  if (kind == in_flight) {
    fail_thread(thread,
                "%s of shared memory at %" PRIu64 " while thread %u's cp.async is in flight", verb,
                address, other);
  }
  const bool passed = kind >= passed_to_thread;
  const bool wrote = passed ? other / 32 != thread / 32 : kind >= written_by_thread;
  const bool by_warp = kind == read_by_warp || kind == passed_to_warp || (passed && wrote);
  const std::string who = kind == read_by_many ? "several warps"
                          : by_warp            ? "warp " + std::to_string(other / 32)
                                               : "thread " + std::to_string(other);
  fail_thread(thread,
              "race in shared memory: %s at %" PRIu64
              " of a byte that %s %s since the last barrier",
              verb, address, who.c_str(), wrote ? "wrote" : "read");
}

}  // namespace ptx
