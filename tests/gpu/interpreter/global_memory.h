#pragma once

#include <cstring>
#include <memory>
#include <vector>

#include "interpreter.h"

namespace ptx {

// Thrown when a store lands on bytes whose readers were not recorded.
struct UnrecordedReaders : std::exception {};

// Checks one launch's accesses to global memory.
//
// Readers are recorded only on pages that the launch has stored to, so inputs cost nothing. If a
// store then lands near an unrecorded read, the launch is undone and run again, recording all the
// readers of that allocation.
class GlobalMemory {
 public:
  GlobalMemory(const AddressSpace& space, const std::vector<std::shared_ptr<Region>>& variables,
               const Options& options, unsigned threads);
  GlobalMemory(const GlobalMemory&) = delete;
  GlobalMemory& operator=(const GlobalMemory&) = delete;
  ~GlobalMemory();

  void undo();
  void start_block();
  void barrier();

  // An access must not cross a multiple of 16 bytes. One that is not `ordered` cannot race.
  const uint8_t* read(uint64_t address, unsigned size, unsigned thread, bool ordered) {
    if (address - address_ >= size_ || address - address_ + size > size_) {
      select(address, size, thread, "read");
    }
    const uint64_t offset = address - address_;
    Region::Page& page = region_->pages[offset / Region::page_size];
    if (check_unwritten_ && !page.wholly_defined) check_defined(offset, size, thread);
    if (ordered) {
      if (page.attempt != attempt_) page.attempt = attempt_, page.read_chunks = 0;
      if (page.shadow || records_readers_) {
        record_read(offset, size, thread);
      } else {
        page.read_chunks |= chunk_of(offset);
      }
    }
    return region_->host + offset;
  }
  // For the copy engine, which may read before the wait for earlier kernels.
  const uint8_t* read_for_copy(uint64_t address, unsigned size, unsigned thread, bool is_early);
  uint8_t* write(uint64_t address, unsigned size, unsigned thread, bool ordered);

 private:
  static uint16_t chunk_of(uint64_t offset) {
    return 1 << (offset / (Region::page_size / 16) % 16);
  }
  void select(uint64_t address, unsigned size, unsigned thread, const char* verb);
  void check_defined(uint64_t offset, unsigned size, unsigned thread);
  void record_read(uint64_t offset, unsigned size, unsigned thread);
  PageShadow& shadow_of(uint64_t offset);
  void release_shadows();
  [[noreturn]] void race(uint64_t offset, uint32_t state, unsigned thread, const char* verb) const;

  const AddressSpace& space_;
  const std::vector<std::shared_ptr<Region>>& variables_;
  const bool check_unwritten_;
  const uint32_t chain_;
  const unsigned threads_;
  uint32_t attempt_;
  std::vector<const Region*> recorded_;
  std::vector<PageShadow*> shadows_;

  // The allocation last used.
  Region* region_ = nullptr;
  uint64_t address_ = 0, size_ = 0;
  bool records_readers_ = false;

  // Each thread has a new, larger identity after each barrier, so comparing with the first identity
  // of the block and of the interval tells whether an earlier access is ordered before this one.
  uint32_t block_start_ = 1, interval_start_ = 1;
  bool interval_used_ = false;
};

}  // namespace ptx
