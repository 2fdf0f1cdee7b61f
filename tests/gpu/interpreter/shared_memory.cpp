#include "shared_memory.h"

#include <cinttypes>
#include <string>

#include "fault.h"

namespace ptx {

SharedMemory::SharedMemory(uint32_t size, bool check_unwritten)
    : size_(size), check_unwritten_(check_unwritten), bytes_(size, 0xff), states_(size) {}

void SharedMemory::start_block() {
  for (uint16_t& state : states_) state = unwritten;
}

void SharedMemory::barrier() {
  for (uint16_t& state : states_) state = state > settled ? uint16_t{settled} : state;
}

void SharedMemory::warp_barrier(unsigned warp) {
  for (uint16_t& state : states_) {
    const uint16_t kind = state & kind_bits, thread = state & thread_bits;
    const uint16_t ordered =
        kind >= written_by_thread ? written_before_warp_barrier : read_before_warp_barrier;
    state = kind >= read_by_thread && thread / 32 == warp ? ordered | thread : state;
  }
}

void SharedMemory::land(uint32_t address, unsigned size, unsigned thread) {
  uint16_t* states = states_.data() + address;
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
      if (same_warp) return state;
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
  const std::string who = kind == read_by_many   ? "several warps"
                          : kind == read_by_warp ? "warp " + std::to_string(other / 32)
                                                 : "thread " + std::to_string(other);
  fail_thread(thread,
              "race in shared memory: %s at %" PRIu64
              " of a byte that %s %s since the last barrier",
              verb, address, who.c_str(), kind >= written_by_thread ? "wrote" : "read");
}

}  // namespace ptx
