#include "codegen/headroom.h"

#include <sys/mman.h>

#include <atomic>
#include <cstddef>
#include <new>

namespace vitrify::codegen {
namespace {

/// Several times what LLVM takes for its tables and the largest kernel.
constexpr size_t bytes_for_kernel = size_t{32} << 20;
/// A new thread also maps a stack, and glibc maps 128 MiB to align that thread's heap.
constexpr size_t bytes_for_thread = size_t{192} << 20;

/// Sees limits on address space and on data, and strict accounting. It touches no page.
bool would_grant(size_t bytes) {
  // An emulator keeps a record of each page that was ever mapped, so this asks for the same ones.
  static std::atomic<void*> last = nullptr;
  void* start =
      mmap(last, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return false;
  munmap(start, bytes);
  last = start;
  return true;
}

}  // namespace

void require_headroom() {
  if (!would_grant(bytes_for_kernel)) throw std::bad_alloc();
}

int threads_with_headroom(int wanted) {
  for (int threads = wanted; threads > 1; --threads) {
    if (would_grant(threads * bytes_for_thread)) return threads;
  }
  return 1;
}

}  // namespace vitrify::codegen
