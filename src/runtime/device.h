#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/extent.h"

namespace vitrify::runtime {

/// A kernel that a device can launch. Each target adds its code.
struct CompiledKernel : std::enable_shared_from_this<CompiledKernel> {
  virtual ~CompiledKernel() = default;

  std::string text;  ///< The kernel, printed.
  Extent tasks;
  Extent scratch_bytes;  ///< On a CPU, for each thread.
  Extent multiply_adds;
  bool is_new = false;  ///< Whether no cache held it.
};

/// Memory on some device, which is freed with this.
class Memory {
 public:
  Memory() = default;
  virtual ~Memory() = default;
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;

  std::byte* data() const { return data_; }
  size_t size() const { return size_; }

 protected:
  std::byte* data_ = nullptr;
  size_t size_ = 0;
};

/// One kernel with its arguments.
struct Launch {
  const CompiledKernel* kernel;
  std::span<void* const> slots;
  int64_t tasks;
  int number;  ///< Of the kernel, as `fusion::for_each_kernel` visits them.
  /// Whether an earlier run has shown that it reports no fault at these sizes, whatever the data.
  bool is_proven = false;
  /// Whether it may start before the previous launch, and those which that one joins, have ended.
  bool joins_previous = false;
};

/// One launch of one call, as it was timed.
struct StepTime {
  std::shared_ptr<const CompiledKernel> kernel;
  int64_t tasks;
  double seconds;
  int number;                   ///< As in `Launch`.
  double start;                 ///< In seconds, on the steady clock.
  bool joins_previous = false;  ///< As in `Launch`. While they are timed, none overlap.
};

/// One input of a call, laid out as the graph declared it.
struct Argument {
  const void* data;
  /// For a weight, a number that its owner changes whenever it has been written to.
  uint64_t version = 0;
};

/// One caller's way to a processor or a card. It serves one run at a time, from `begin` to `end`.
/// Launches happen in order, though perhaps after the run has ended.
class Device {
 public:
  Device() = default;
  virtual ~Device() = default;
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;

  virtual std::shared_ptr<Memory> allocate(size_t bytes) = 0;

  /// Copies in order with the launches. Either side may be the host's, which `wait` then frees.
  virtual void copy(void* to, const void* from, size_t bytes) {
    if (bytes > 0) std::memcpy(to, from, bytes);
  }
  /// Returns once all that it has been given is done.
  virtual void wait() {}

  /// Gives the arena, which lasts until the next run. `sizes` lasts until the end of this one.
  virtual std::byte* begin(std::span<const int64_t> sizes, int64_t arena_bytes,
                           int64_t scratch_bytes) = 0;
  /// Hears of an output, which the run will write whole.
  virtual void will_fill(void* /*data*/, size_t /*bytes*/) {}
  /// This and the next two throw if a kernel is found to have reported a fault.
  virtual void launch(std::span<const Launch> launches) = 0;
  /// The value of a bool, once the launches so far are done.
  virtual bool read(const void* condition) = 0;
  /// Whether the launches are known to be free of faults.
  virtual bool end() { return true; }
  /// Whether each temporary should have memory of its own, for a checker of bounds.
  virtual bool isolates_buffers() const = 0;

  // Prepared weights.

  /// Whether they may come from the store, and go to it.
  virtual bool keeps_weights() const { return true; }
  /// Hears that the launches so far fill `weight`, which other callers will read.
  virtual void publish(Memory& /*weight*/) {}
  /// Hears that the launches from now on read `weight`.
  virtual void acquire(const Memory& /*weight*/) {}
  /// Hears that the runs from now on prepare them.
  virtual void start_preparing() {}
  /// Hears that a call has prepared all that it needed to.
  virtual void finish_preparing() {}
};

}  // namespace vitrify::runtime
