// Device memory and pinned memory. A device address is one at which the host faults, and it is
// never used twice. The bytes themselves are in a mapping elsewhere.
#pragma once

#include "streams.h"

namespace standin {

// The `device` of pinned memory, which the host and every device reach at the same address.
constexpr int pinned = -1;

struct Allocation {
  Allocation(int owner, uint64_t address, uint64_t bytes) : device(owner), region(address, bytes) {}
  int device;
  ptx::Region region;
};

uint64_t allocate(int device, uint64_t bytes);
void release(uint64_t address);
// The same at once, with no wait.
void drop(uint64_t address);
uint64_t free_bytes(int device);
// Null for ordinary memory of the host.
std::shared_ptr<Allocation> find_allocation(uint64_t address);
// Refuses a range that is not within one allocation.
std::shared_ptr<Allocation> find_range(uint64_t address, uint64_t bytes);
void forget_stores();

// What a device's kernels can reach.
class DeviceMemory final : public ptx::AddressSpace {
 public:
  explicit DeviceMemory(int device) : device_(device) {}
  ptx::Region* find(uint64_t address) const override;

 private:
  int device_;
};

// Refuses a range that the stream's device cannot reach.
void check_reachable(const Stream& stream, uint64_t address, uint64_t bytes);
void fill(Stream& stream, uint64_t address, uint32_t pattern, unsigned width, uint64_t count);
void copy(Stream& stream, uint64_t to, uint64_t from, uint64_t bytes);

}  // namespace standin
