#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <new>

/// Sanitizers cannot see inside generated code. A kernel that steps off a buffer faults instead,
/// if the buffer lies against memory that may not be touched.
namespace vitrify {

/// The end of a buffer that touches its guard. Pages are whole, so only one can.
enum class GuardPage : uint8_t { Before, After };

/// Memory whose bytes are all `fill`, which by default makes every float a NaN.
inline std::shared_ptr<std::byte> guarded_memory(size_t bytes, GuardPage guard, int fill = 0xff) {
  // Far more than a page, so that a stray row does not leap over it.
  constexpr size_t guard_bytes = 1 << 20;
  const size_t page = sysconf(_SC_PAGESIZE);
  const size_t room = (bytes + page - 1) / page * page;
  const size_t size = room + 2 * guard_bytes;
  void* mapping = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  const std::shared_ptr<void> owner(mapping, [size](void* start) { munmap(start, size); });
  std::byte* start = static_cast<std::byte*>(mapping) + guard_bytes;
  if (room > 0 && mprotect(start, room, PROT_READ | PROT_WRITE) != 0) throw std::bad_alloc();
  std::memset(start, fill, room);
  return {owner, guard == GuardPage::After ? start + room - bytes : start};
}

}  // namespace vitrify
