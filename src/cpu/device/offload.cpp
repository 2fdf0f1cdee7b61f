#include "cpu/device/offload.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <span>

namespace vitrify::cpu {
namespace {

constexpr int read_and_write = PROT_READ | PROT_WRITE;

/// The pages at the two ends may hold other allocations too.
std::span<std::byte> whole_pages(void* data, size_t bytes) {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const size_t lead = -reinterpret_cast<uintptr_t>(data) % page;
  if (bytes < lead) return {};
  return {static_cast<std::byte*>(data) + lead, (bytes - lead) / page * page};
}

/// The file is about to be the only copy, and some systems report a full disk only when syncing.
bool write_durably(int file, std::span<const std::byte> rest) {
  while (!rest.empty()) {
    const ssize_t written = write(file, rest.data(), rest.size());
    if (written < 0 && errno != EINTR) return false;
    if (written > 0) rest = rest.subspan(written);
  }
  return fdatasync(file) == 0;
}

}  // namespace

int offload(void* data, size_t bytes, int file) {
  const std::span<std::byte> pages = whole_pages(data, bytes);
  if (pages.empty()) return 0;
  if (!write_durably(file, pages)) return errno;
  void* copy = mmap(nullptr, pages.size(), read_and_write, MAP_PRIVATE, file, 0);
  if (copy == MAP_FAILED) return errno;

  // In one step, so that a thread which is reading the weight notices nothing.
  if (mremap(copy, pages.size(), pages.size(), MREMAP_MAYMOVE | MREMAP_FIXED, pages.data()) ==
      MAP_FAILED) {
    const int error = errno;
    munmap(copy, pages.size());
    return error;
  }
  posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED);
  return 0;
}

void unmap_files(void* data, size_t bytes) {
  const std::span<std::byte> pages = whole_pages(data, bytes);
  if (pages.empty()) return;
  // NOLINTNEXTLINE(bugprone-unused-return-value): if it fails, the file's pages serve as well
  mmap(pages.data(), pages.size(), read_and_write, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
}

bool is_held_in_memory(int file) {
  struct statfs system{};
  return fstatfs(file, &system) == 0 &&
         (system.f_type == TMPFS_MAGIC || system.f_type == RAMFS_MAGIC);
}

}  // namespace vitrify::cpu
