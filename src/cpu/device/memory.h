#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include "runtime/device.h"

namespace vitrify::cpu {

/// Uninitialised memory that starts a cache line. A large block is mapped on its own, on huge pages
/// where the system has them, so that freeing it really gives it back.
class Block : public runtime::Memory {
 public:
  /// Throws `std::bad_alloc`.
  explicit Block(size_t bytes);
  ~Block() override;

 private:
  std::shared_ptr<std::byte> borrowed_;
};

/// For tests, which put each buffer against a guard page. While this lives, the thread's blocks are
/// what `lend` gives, however aligned, and its calls take a block of the exact size for each
/// temporary and for each kernel's scratch memory.
class GuardPageAllocator {
 public:
  using Lend = std::function<std::shared_ptr<std::byte>(size_t bytes)>;

  explicit GuardPageAllocator(Lend lend);
  ~GuardPageAllocator();
  GuardPageAllocator(const GuardPageAllocator&) = delete;
  GuardPageAllocator& operator=(const GuardPageAllocator&) = delete;

  static bool is_on();

 private:
  Lend lend_;
  const Lend* outer_;
};

/// Asks that memory which is about to be written whole comes in huge pages: a large fresh tensor
/// otherwise takes longer to fault in than to compute.
void prefer_huge_pages(void* data, size_t bytes);

/// The calling thread's working memory, grown to `bytes`. It is kept between calls, and shared by
/// all programs, so that it stays mapped and in the cache. It lasts until this thread asks again.
std::byte* working_memory(size_t bytes);
size_t working_memory_bytes();
void free_working_memory();

/// While it lives, the calls that this thread starts leave its working memory alone.
class WorkingMemoryInUse {
 public:
  WorkingMemoryInUse();
  ~WorkingMemoryInUse();
  WorkingMemoryInUse(const WorkingMemoryInUse&) = delete;
  WorkingMemoryInUse& operator=(const WorkingMemoryInUse&) = delete;

 private:
  std::unique_ptr<Block> block_;
};

}  // namespace vitrify::cpu
