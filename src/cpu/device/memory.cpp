#include "cpu/device/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cstdint>
#include <cstdio>
#include <new>
#include <utility>

#include "cpu/isa.h"

namespace vitrify::cpu {
namespace {

constexpr size_t huge_page = 2 << 20;
/// Blocks from this size on are mapped.
constexpr size_t least_mapped = 64 << 10;
constexpr std::align_val_t line{cache_line_bytes};
/// Working memory is given back once this many calls in a row have needed under a quarter of it.
constexpr int patience = 1000;

thread_local std::unique_ptr<Block> working;
thread_local const GuardPageAllocator::Lend* lender = nullptr;

class OutOfMemory : public std::bad_alloc {
 public:
  explicit OutOfMemory(size_t bytes) {
    std::snprintf(message_.data(), message_.size(), "could not allocate %zu bytes", bytes);
  }
  const char* what() const noexcept override { return message_.data(); }

 private:
  std::array<char, 64> message_{};
};

size_t round_up(size_t bytes, size_t multiple) {
  return (bytes + multiple - 1) / multiple * multiple;
}

std::byte* map_aligned(size_t bytes) {
  const size_t slack = bytes >= huge_page ? huge_page : 0;
  void* mapped =
      mmap(nullptr, bytes + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) throw OutOfMemory(bytes);
  auto* start = static_cast<std::byte*>(mapped);
  if (slack == 0) return start;
  const auto address = reinterpret_cast<uintptr_t>(mapped);
  const size_t lead = round_up(address, huge_page) - address;
  if (lead > 0) munmap(start, lead);
  munmap(start + lead + bytes, slack - lead);
  prefer_huge_pages(start + lead, bytes);
  return start + lead;
}

}  // namespace

Block::Block(size_t bytes) {
  size_ = bytes;
  if (GuardPageAllocator::is_on()) {
    borrowed_ = (*lender)(bytes);
    data_ = borrowed_.get();
    return;
  }
  if (bytes >= least_mapped) size_ = round_up(bytes, getpagesize());
  data_ = size_ < least_mapped ? static_cast<std::byte*>(operator new(size_, line))
                               : map_aligned(size_);
}

Block::~Block() {
  if (borrowed_) return;
  if (size_ < least_mapped) {
    operator delete(data_, line);
  } else {
    munmap(data_, size_);
  }
}

GuardPageAllocator::GuardPageAllocator(Lend lend)
    : lend_(std::move(lend)), outer_(std::exchange(lender, &lend_)) {}
GuardPageAllocator::~GuardPageAllocator() { lender = outer_; }
bool GuardPageAllocator::is_on() { return lender != nullptr && *lender; }

void prefer_huge_pages(void* data, size_t bytes) {
  const auto address = reinterpret_cast<uintptr_t>(data);
  const size_t lead = round_up(address, huge_page) - address;
  if (bytes < lead + huge_page) return;
  madvise(static_cast<std::byte*>(data) + lead, (bytes - lead) / huge_page * huge_page,
          MADV_HUGEPAGE);
}

std::byte* working_memory(size_t bytes) {
  thread_local int small_calls = 0;
  small_calls = bytes < working_memory_bytes() / 4 ? small_calls + 1 : 0;
  if (!working || working->size() < bytes || small_calls > patience) {
    const GuardPageAllocator none(nullptr);  // It would outlast the loan.
    working.reset();
    working = std::make_unique<Block>(bytes);
  }
  return working->data();
}

size_t working_memory_bytes() { return working ? working->size() : 0; }

void free_working_memory() { working.reset(); }

WorkingMemoryInUse::WorkingMemoryInUse() : block_(std::move(working)) {}
WorkingMemoryInUse::~WorkingMemoryInUse() { working = std::move(block_); }

}  // namespace vitrify::cpu
