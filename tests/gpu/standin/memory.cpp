#include "memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>

namespace standin {
namespace {

constexpr uint64_t address_space_bytes = uint64_t{16} << 40;
// Keeps allocations apart, so that an overrun does not land in the next one.
constexpr uint64_t guard_bytes = uint64_t{1} << 20;

struct Heap {
  uint64_t start, next;
  std::map<uint64_t, std::shared_ptr<Allocation>> allocations;
};

Heap& heap() {
  static Heap* const instance = [] {
    void* start = mmap(nullptr, address_space_bytes, PROT_NONE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) refuse(out_of_memory, "cannot reserve the devices' addresses");
    const auto address = reinterpret_cast<uint64_t>(start);
    return new Heap{address, address + guard_bytes, {}};
  }();
  return *instance;
}

uint8_t* host_pointer(uint64_t address) {
  return reinterpret_cast<uint8_t*>(address);  // NOLINT(performance-no-int-to-ptr)
}

// Null for pageable memory.
std::shared_ptr<Allocation> find_side(uint64_t address, uint64_t bytes) {
  const bool on_device = address - heap().start < address_space_bytes;
  return on_device || find_allocation(address) ? find_range(address, bytes) : nullptr;
}

// Queued work must not keep memory alive: a graph that is replayed after a free is at fault.
ptx::Region& live_region(uint64_t address) {
  const auto allocation = find_allocation(address);
  if (!allocation) ptx::fail("a copy or a fill uses memory that has been freed");
  return allocation->region;
}

}  // namespace

uint64_t free_bytes(int device) {
  const uint64_t capacity = std::min(card().memory_bytes, state().memory_limit);
  return capacity - std::min(capacity, state().devices[device].used_bytes);
}

uint64_t allocate(int device, uint64_t bytes) {
  check_safe_from_capture();
  if (bytes == 0) return 0;
  uint64_t address = 0;
  if (device != pinned) {
    if (bytes > free_bytes(device)) refuse(out_of_memory, "the device is full");
    const uint64_t span = (bytes / guard_bytes + 2) * guard_bytes;
    if (heap().next + span > heap().start + address_space_bytes) {
      refuse(out_of_memory, "the stand-in has used up its addresses");
    }
    address = heap().next;
    heap().next += span;
  }
  const auto allocation = std::make_shared<Allocation>(device, address, bytes);
  if (device == pinned) {
    // The host's stores cannot be seen.
    allocation->region.define(0, bytes);
  } else {
    state().devices[device].used_bytes += bytes;
  }
  heap().allocations[allocation->region.address] = allocation;
  return allocation->region.address;
}

void release(uint64_t address) {
  if (address == 0) return;
  check_safe_from_capture();
  const auto allocation = find_allocation(address);
  if (!allocation || allocation->region.address != address) {
    refuse(invalid_value, "the address is not that of an allocation");
  }
  // A fault is left for the next call to report, since PyTorch frees in destructors.
  count_wait();
  for (int device = 0; device < device_count; ++device) {
    if (allocation->device == pinned || allocation->device == device) drain_device(device);
  }
  drop(address);
}

void drop(uint64_t address) {
  const auto allocation = find_allocation(address);
  if (!allocation) ptx::fail("memory is freed twice");
  if (allocation->device != pinned) {
    state().devices[allocation->device].used_bytes -= allocation->region.size;
  }
  heap().allocations.erase(address);
}

std::shared_ptr<Allocation> find_allocation(uint64_t address) {
  auto after = heap().allocations.upper_bound(address);
  if (after == heap().allocations.begin()) return nullptr;
  --after;
  return after->second->region.contains(address, 1) ? after->second : nullptr;
}

std::shared_ptr<Allocation> find_range(uint64_t address, uint64_t bytes) {
  auto allocation = find_allocation(address);
  if (!allocation || !allocation->region.contains(address, bytes)) {
    refuse(invalid_value, std::to_string(bytes) + " bytes are not within one allocation");
  }
  return allocation;
}

void forget_stores() {
  for (const auto& [address, allocation] : heap().allocations) allocation->region.forget_stores();
}

ptx::Region* DeviceMemory::find(uint64_t address) const {
  const auto allocation = find_allocation(address);
  const bool reachable =
      allocation && (allocation->device == pinned || allocation->device == device_);
  return reachable ? &allocation->region : nullptr;
}

void check_reachable(const Stream& stream, uint64_t address, uint64_t bytes) {
  if (bytes == 0) return;
  const int device = find_range(address, bytes)->device;
  if (device != pinned && device != stream.device) {
    refuse(invalid_value, "the memory belongs to another device");
  }
}

void fill(Stream& stream, uint64_t address, uint32_t pattern, unsigned width, uint64_t count) {
  if (count == 0) return;
  if (address % width != 0) refuse(invalid_value, "the address is misaligned");
  check_reachable(stream, address, width * count);
  enqueue(stream, [=] {
    ptx::Region& region = live_region(address);
    uint8_t* to = region.host + (address - region.address);
    if (width == 1) {
      std::memset(to, static_cast<int>(pattern), count);
    } else {
      std::fill_n(reinterpret_cast<uint32_t*>(to), count, pattern);
    }
    region.define(address - region.address, width * count);
  });
}

void copy(Stream& stream, uint64_t to, uint64_t from, uint64_t bytes) {
  if (bytes == 0) return;
  const auto target = find_side(to, bytes), source = find_side(from, bytes);
  if (!target) {
    // A copy to pageable memory returns only once it is complete.
    synchronize(stream);
    std::memcpy(host_pointer(to),
                source ? source->region.host + (from - source->region.address) : host_pointer(from),
                bytes);
  } else if (!source) {
    std::vector<uint8_t> staged(host_pointer(from), host_pointer(from) + bytes);
    enqueue(stream, [to, staged = std::move(staged)] {
      ptx::Region& region = live_region(to);
      std::memcpy(region.host + (to - region.address), staged.data(), staged.size());
      region.define(to - region.address, staged.size());
    });
  } else {
    if (to != from && to < from + bytes && from < to + bytes) {
      refuse(invalid_value, "the source and the target overlap");
    }
    enqueue(stream, [=] {
      ptx::Region &region = live_region(to), &origin = live_region(from);
      region.copy(to - region.address, origin, from - origin.address, bytes);
    });
  }
}

}  // namespace standin
