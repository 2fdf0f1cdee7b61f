#pragma once

#include <cstdint>
#include <cstring>
#include <vector>

namespace ptx {

// One block's shared memory, with a state for each byte that says who may touch it before the next
// barrier. The size of an access is a template argument, so that its states are one vector.
//
// Most reads are of bytes that nothing writes before the next barrier. So reads of an open granule,
// whose bytes are all settled, are only logged, and reach the states if a write to it follows.
class SharedMemory {
 public:
  // Added to a thread's number when its whole warp receives what it reads.
  static constexpr unsigned whole_warp = 1024;

  SharedMemory(uint32_t size, bool check_unwritten);

  void start_block();
  void barrier();
  void warp_barrier(unsigned warp);

  // Logs aligned reads by `count` threads from `first`, at the first of 32 addresses, and returns
  // the start of shared memory. Returns null if they must each go through `read`.
  const uint8_t* read_together(const uint64_t* addresses, unsigned count, unsigned size,
                               unsigned first);

  template <unsigned Size>
  const uint8_t* read(uint64_t address, unsigned thread) {
    if (address + Size > size_ || address > size_) out_of_bounds(address, Size, thread);
    uint16_t* states = states_.data() + address;
    if (granules_[address / granule_bytes] == logged) replay_log();
    granules_[address / granule_bytes] = closed;
    if (!all_equal<Size>(states, read_by_many)) {
      const uint16_t state = states[0];
      if (all_equal<Size>(states, state)) {
        fill<Size>(states, after_read(state, address, thread));
      } else {
        for (unsigned i = 0; i < Size; ++i) states[i] = after_read(states[i], address + i, thread);
      }
    }
    return bytes_.data() + address;
  }

  // An asynchronous write's bytes belong to nobody until they land.
  template <unsigned Size>
  uint8_t* write(uint64_t address, unsigned thread, bool asynchronous = false) {
    if (address + Size > size_ || address > size_) out_of_bounds(address, Size, thread);
    uint16_t* states = states_.data() + address;
    if (granules_[address / granule_bytes] == logged) replay_log();
    granules_[address / granule_bytes] = closed;
    if (!all_equal<Size>(states, settled) && !all_equal<Size>(states, unwritten)) {
      check_write(address, Size, thread);
    }
    fill<Size>(states, (asynchronous ? in_flight : written_by_thread) | thread);
    return bytes_.data() + address;
  }
  void land(uint32_t address, unsigned size, unsigned thread);

  // For the copy engine and its readers, whom `Mbarriers` checks.
  uint8_t* bytes() { return bytes_.data(); }
  uint32_t size() const { return size_; }

  // For volatile and atomic accesses, which cannot race.
  uint8_t* unordered(uint64_t address, unsigned size, unsigned thread, bool reads);

 private:
  // A state is one of these, plus a thread's number. A barrier settles all that follow `settled`.
  enum : uint16_t {
    unwritten = 0x0000,
    in_flight = 0x1000,
    settled = 0x2000,
    read_by_many = 0x3000,
    read_by_thread = 0x4000,
    read_by_warp = 0x5000,
    read_before_warp_barrier = 0x6000,
    written_by_thread = 0x7000,
    written_before_warp_barrier = 0x8000,
    // As the last, and read since within that warp.
    passed_to_thread = 0x9000,
    passed_to_warp = 0xa000,
    kind_bits = 0xf000,
    thread_bits = 0x03ff,
  };

  static constexpr unsigned granule_bytes = 16;
  enum Granule : uint8_t { closed, open, logged };
  struct Reads {
    unsigned count, size, first;
    uint32_t addresses[32];
  };

  void replay_log();
  template <unsigned Size>
  static bool all_equal(const uint16_t* states, uint16_t state) {
    if constexpr (Size < 4) {
      return states[0] == state && states[Size - 1] == state;
    } else {
      uint64_t difference = 0;
#pragma GCC unroll 4
      for (unsigned i = 0; i < Size; i += 4) {
        uint64_t four;
        std::memcpy(&four, states + i, sizeof four);
        difference |= four ^ (state * 0x0001000100010001ULL);
      }
      return difference == 0;
    }
  }
  template <unsigned Size>
  static void fill(uint16_t* states, uint16_t state) {
    for (unsigned i = 0; i < Size; ++i) states[i] = state;
  }
  uint16_t after_read(uint16_t state, uint64_t address, unsigned reader) const {
    const unsigned thread = reader & thread_bits, kind = state & kind_bits;
    const uint16_t alone = (reader & whole_warp ? read_by_warp : read_by_thread) | thread;
    if (state == settled || state == alone) return alone;
    if (kind == read_by_thread || kind == read_by_warp) {
      if ((state & thread_bits) / 32 != thread / 32) return read_by_many;
      return read_by_warp | thread;
    }
    return after_rare_read(state, address, reader);
  }
  uint16_t after_rare_read(uint16_t state, uint64_t address, unsigned reader) const;
  void check_write(uint64_t address, unsigned size, unsigned thread) const;
  [[noreturn]] void out_of_bounds(uint64_t address, unsigned size, unsigned thread) const;
  [[noreturn]] static void conflict(uint16_t state, uint64_t address, unsigned thread,
                                    const char* verb);

  uint64_t size_;
  bool check_unwritten_;
  std::vector<uint8_t> bytes_;
  std::vector<uint16_t> states_;
  std::vector<Granule> granules_;
  std::vector<Reads> log_;
  size_t logged_ = 0;
};

}  // namespace ptx
