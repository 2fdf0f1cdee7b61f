#include "cpu/device/device.h"

#include <algorithm>
#include <atomic>
#include <chrono>

#include "base/buffer.h"
#include "base/checked.h"
#include "base/fault.h"
#include "cpu/device/memory.h"
#include "cpu/device/parallel.h"

namespace vitrify::cpu {
namespace {

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace

Device::Device(int threads, std::vector<runtime::StepTime>* times)
    : threads_(std::max(threads, 1)), times_(times), working_bytes_(working_memory_bytes()) {}

std::shared_ptr<runtime::Memory> Device::allocate(size_t bytes) {
  return std::make_shared<Block>(bytes);
}

std::byte* Device::begin(std::span<const int64_t> sizes, int64_t arena_bytes,
                         int64_t scratch_bytes) {
  const int64_t spacing = scratch_spacing(scratch_bytes);
  std::byte* arena =
      working_memory(checked::add(arena_bytes, checked::multiply(spacing, threads_)));
  sizes_ = sizes;
  scratch_ = {arena + arena_bytes, spacing};
  return arena;
}

void Device::will_fill(void* data, size_t bytes) { prefer_huge_pages(data, bytes); }

void Device::launch(std::span<const runtime::Launch> launches) {
  if (!isolates_buffers()) return run_together(launches, scratch_);
  for (const runtime::Launch& each : launches) {
    const int64_t bytes =
        checked::round_up(each.kernel->scratch_bytes.evaluate(sizes_), cache_line_bytes);
    const Block block(bytes * threads_);
    run_together({&each, 1}, {block.data(), bytes});
  }
}

void Device::run_together(std::span<const runtime::Launch> launches, Scratch scratch) const {
  std::vector<Launch> own;
  own.reserve(launches.size());
  for (const runtime::Launch& each : launches) {
    own.push_back({static_cast<const CompiledKernel*>(each.kernel)->code->function,
                   each.slots.data(), each.tasks, each.joins_previous});
  }
  // All or one: OpenMP ends the threads that a smaller team leaves out.
  const int threads = std::ranges::max(own, {}, &Launch::tasks).tasks < 2 ? 1 : threads_;
  std::vector<double> seconds(times_ != nullptr ? own.size() : 0);
  double start = times_ != nullptr ? now() : 0;
  const uint32_t faults = run_launches(own, sizes_.data(), scratch, threads, seconds);
  for (size_t i = 0; i < seconds.size(); start += seconds[i++]) {
    const runtime::Launch& each = launches[i];
    times_->push_back({each.kernel->shared_from_this(), each.tasks, seconds[i], each.number, start,
                       each.joins_previous});
  }
  throw_faults(faults);
}

bool Device::read(const void* condition) { return *static_cast<const uint8_t*>(condition) != 0; }

bool Device::isolates_buffers() const { return GuardPageAllocator::is_on(); }

void Device::finish_preparing() {
  if (times_ != nullptr) times_->clear();
  // Encoding a large weight can take far more than any call will.
  if (working_memory_bytes() > working_bytes_) free_working_memory();
}

}  // namespace vitrify::cpu
