#include "global_memory.h"

#include <algorithm>
#include <cinttypes>

namespace ptx {

struct PageShadow {
  Region* region;
  uint64_t offset;
  bool saved;
  uint8_t original[Region::page_size];
  // For each byte: zero, or an identity above the bits below.
  uint32_t states[Region::page_size];
};

namespace {

constexpr uint32_t read_by_one = 1, read_by_many = 2, written = 3, kind_bits = 3;
constexpr uint32_t written_by_block = 4;
constexpr int identity_shift = 3;

// Fresh pages from the system cost more than the checks do. This many hold 80 MB.
constexpr size_t most_spare_shadows = 4096;

std::vector<PageShadow*>& spare_shadows() {
  static auto* spare = new std::vector<PageShadow*>;
  return *spare;
}

template <unsigned Size>
bool claim(uint32_t* states, uint8_t* flags, uint32_t state) {
  uint32_t any = 0;
  for (unsigned i = 0; i < Size; ++i) any |= states[i];
  if (any) return false;
  std::fill_n(states, Size, state);
  std::memset(flags, Region::defined | Region::stored_by_kernel, Size);
  return true;
}

// The usual write, to bytes that the launch has not touched.
bool claim(uint32_t* states, uint8_t* flags, unsigned size, uint32_t state) {
  return size == 16  ? claim<16>(states, flags, state)
         : size == 8 ? claim<8>(states, flags, state)
                     : size == 4 && claim<4>(states, flags, state);
}

uint32_t next_attempt() {
  static uint32_t attempts = 0;
  return ++attempts;
}

}  // namespace

GlobalMemory::GlobalMemory(const AddressSpace& space,
                           const std::vector<std::shared_ptr<Region>>& variables,
                           const Options& options, unsigned threads)
    : space_(space),
      variables_(variables),
      check_unwritten_(options.check_unwritten_global),
      chain_(options.chain),
      threads_(threads),
      attempt_(next_attempt()) {}

GlobalMemory::~GlobalMemory() { release_shadows(); }

void GlobalMemory::release_shadows() {
  for (PageShadow* shadow : shadows_) {
    shadow->region->pages[shadow->offset / Region::page_size].shadow = nullptr;
    if (spare_shadows().size() < most_spare_shadows) {
      spare_shadows().push_back(shadow);
    } else {
      delete shadow;
    }
  }
  shadows_.clear();
}

void GlobalMemory::undo() {
  for (const PageShadow* shadow : shadows_) {
    if (!shadow->saved) continue;
    std::memcpy(shadow->region->host + shadow->offset, shadow->original, Region::page_size);
  }
  release_shadows();
  attempt_ = next_attempt();
  size_ = 0;
}

void GlobalMemory::start_block() {
  barrier();
  block_start_ = interval_start_;
}

void GlobalMemory::barrier() {
  if (!interval_used_) return;
  interval_used_ = false;
  interval_start_ += threads_;
  if ((interval_start_ + threads_) >> (32 - identity_shift)) {
    fail("the launch is too large to check for races: sample its blocks");
  }
}

void GlobalMemory::select(uint64_t address, unsigned size, unsigned thread, const char* verb) {
  Region* found = space_.find(address);
  for (const auto& variable : variables_) {
    if (variable->contains(address, 1)) found = variable.get();
  }
  if (!found || !found->contains(address, size)) {
    fail_thread(thread,
                "out of bounds: global %s of %u bytes at %#" PRIx64
                " is within no allocation of this device",
                verb, size, address);
  }
  region_ = found;
  address_ = found->address;
  size_ = found->size;
  records_readers_ = std::find(recorded_.begin(), recorded_.end(), found) != recorded_.end();
}

void GlobalMemory::check_defined(uint64_t offset, unsigned size, unsigned thread) {
  const uint8_t* flags = region_->flags;
  // Once for each page that is read, see whether its bytes need checking at all.
  Region::Page& page = region_->pages[offset / Region::page_size];
  if (page.attempt != attempt_) {
    const uint8_t* first = flags + offset / Region::page_size * Region::page_size;
    page.wholly_defined = !std::memchr(first, 0, Region::page_size);
  }
  for (unsigned i = 0; i < size; ++i) {
    if (flags[offset + i]) continue;
    fail_thread(thread,
                "read of unwritten global memory at %#" PRIx64 ", byte %" PRIu64
                " of an allocation of %" PRIu64,
                address_ + offset + i, offset + i, size_);
  }
}

PageShadow& GlobalMemory::shadow_of(uint64_t offset) {
  PageShadow*& shadow = region_->pages[offset / Region::page_size].shadow;
  if (shadow) return *shadow;
  if (spare_shadows().empty()) {
    shadow = new PageShadow;
  } else {
    shadow = spare_shadows().back();
    spare_shadows().pop_back();
  }
  shadow->region = region_;
  shadow->offset = offset / Region::page_size * Region::page_size;
  shadow->saved = false;
  std::memset(shadow->states, 0, sizeof shadow->states);
  shadows_.push_back(shadow);
  return *shadow;
}

void GlobalMemory::race(uint64_t offset, uint32_t state, unsigned thread, const char* verb) const {
  const uint32_t identity = state >> identity_shift;
  const bool foreign = identity < block_start_;
  const bool wrote = foreign ? state & written_by_block : (state & kind_bits) == written;
  std::string other = foreign ? "another block" : "other threads";
  if (!foreign && (state & kind_bits) != read_by_many) {
    other = "thread " + std::to_string(identity - interval_start_);
  }
  fail_thread(thread, "race in global memory: %s at %#" PRIx64 " of a byte that %s %s", verb,
              address_ + offset, other.c_str(), wrote ? "wrote" : "read");
}

void GlobalMemory::record_read(uint64_t offset, unsigned size, unsigned thread) {
  uint32_t* states = shadow_of(offset).states + offset % Region::page_size;
  const uint32_t self = interval_start_ + thread;
  interval_used_ = true;
  for (unsigned i = 0; i < size; ++i) {
    const uint32_t state = states[i], identity = state >> identity_shift;
    if (state != 0 && identity < block_start_) {
      if (state & written_by_block) race(offset + i, state, thread, "read");
    } else if (identity < interval_start_) {
      states[i] = self << identity_shift | (state & written_by_block) | read_by_one;
    } else if (identity != self) {
      if ((state & kind_bits) == written) race(offset + i, state, thread, "read");
      states[i] = (state & ~kind_bits) | read_by_many;
    }
  }
}

const uint8_t* GlobalMemory::read_for_copy(uint64_t address, unsigned size, unsigned thread,
                                           bool is_early) {
  const uint8_t* bytes = read(address, size, thread, true);
  const uint64_t offset = address - address_;
  const Region::Page& page = region_->pages[offset / Region::page_size];
  if (is_early && chain_ != 0 && page.chain == chain_ && (page.stored_chunks & chunk_of(offset)))
    fail_thread(thread, "copy of an earlier kernel's result before griddepcontrol.wait");
  return bytes;
}

uint8_t* GlobalMemory::write(uint64_t address, unsigned size, unsigned thread, bool ordered) {
  if (address - address_ >= size_ || address - address_ + size > size_) {
    select(address, size, thread, "write");
  }
  const uint64_t offset = address - address_;
  Region::Page& page = region_->pages[offset / Region::page_size];
  if (page.attempt != attempt_) page.attempt = attempt_, page.read_chunks = 0;
  if (ordered && (page.read_chunks & chunk_of(offset))) {
    recorded_.push_back(region_);
    throw UnrecordedReaders();
  }
  if (page.chain != chain_) page.chain = chain_, page.stored_chunks = 0;
  page.stored_chunks |= chunk_of(offset);
  PageShadow& shadow = shadow_of(offset);
  if (!shadow.saved) {
    std::memcpy(shadow.original, region_->host + shadow.offset, Region::page_size);
    shadow.saved = region_->has_stores = true;
  }
  uint8_t* flags = region_->flags + offset;
  uint32_t* states = shadow.states + offset % Region::page_size;
  const uint32_t self = interval_start_ + thread;
  interval_used_ = true;
  if (ordered && claim(states, flags, size, self << identity_shift | written_by_block | written)) {
    return region_->host + offset;
  }
  for (unsigned i = 0; i < size; ++i) {
    flags[i] = Region::defined | Region::stored_by_kernel;
    if (!ordered) continue;
    if (const uint32_t state = states[i]) {
      const uint32_t identity = state >> identity_shift;
      const bool before_barrier = identity >= block_start_ && identity < interval_start_;
      const bool own = identity == self && (state & kind_bits) != read_by_many;
      if (!before_barrier && !own) race(offset + i, state, thread, "write");
    }
    states[i] = self << identity_shift | written_by_block | written;
  }
  return region_->host + offset;
}

}  // namespace ptx
