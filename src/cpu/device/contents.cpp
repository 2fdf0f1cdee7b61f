#include "cpu/device/contents.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

#include "base/descriptor.h"
#include "base/hash.h"

namespace vitrify::cpu {
namespace {

/// Of an entry in /proc/self/pagemap, as the kernel's admin-guide/mm/pagemap describes it.
bool is_private_copy(uint64_t entry) {
  constexpr uint64_t present = 1ULL << 63, swapped = 1ULL << 62, of_file = 1ULL << 61;
  return (entry & (present | swapped)) != 0 && (entry & of_file) == 0;
}

}  // namespace

uint64_t hash_contents(const void* data, size_t bytes, bool maps_file) {
  if (!maps_file) return hash_bytes(data, bytes);
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const auto begin = reinterpret_cast<uintptr_t>(data);
  const size_t first = begin / page;
  std::vector<uint64_t> entries((begin + bytes + page - 1) / page - first);
  const Descriptor table(open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC));
  const size_t wanted = entries.size() * sizeof(uint64_t);
  if (pread(*table, entries.data(), wanted, first * sizeof(uint64_t)) != ssize_t(wanted))
    return hash_bytes(data, bytes);

  uint64_t hash = 0;
  for (size_t i = 0; i < entries.size(); ++i) {
    if (!is_private_copy(entries[i])) continue;
    const size_t from = std::max((first + i) * page, begin) - begin;
    const size_t to = std::min((first + i + 1) * page - begin, bytes);
    hash = hash_bytes(static_cast<const std::byte*>(data) + from, to - from, hash + i);
  }
  return hash;
}

}  // namespace vitrify::cpu
