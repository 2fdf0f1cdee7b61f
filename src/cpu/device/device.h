#pragma once

#include <vector>

#include "cpu/device/launch.h"
#include "runtime/device.h"

namespace vitrify::cpu {

struct CompiledKernel : runtime::CompiledKernel {
  std::shared_ptr<const Code> code;
  Digest key;  ///< With which `find_code` gives it again.
};

/// This processor, for the calling thread. A launch is done when it returns.
class Device final : public runtime::Device {
 public:
  /// `times`, if given, gets an entry for each launch but those that prepare weights.
  explicit Device(int threads = 1, std::vector<runtime::StepTime>* times = nullptr);

  std::shared_ptr<runtime::Memory> allocate(size_t bytes) override;
  std::byte* begin(std::span<const int64_t> sizes, int64_t arena_bytes,
                   int64_t scratch_bytes) override;
  void will_fill(void* data, size_t bytes) override;
  void launch(std::span<const runtime::Launch> launches) override;
  bool read(const void* condition) override;
  bool isolates_buffers() const override;
  void finish_preparing() override;

 private:
  void run_together(std::span<const runtime::Launch> launches, Scratch scratch) const;

  int threads_;
  std::vector<runtime::StepTime>* times_;
  size_t working_bytes_;  ///< What the thread had at first.
  std::span<const int64_t> sizes_;
  Scratch scratch_{};
};

}  // namespace vitrify::cpu
