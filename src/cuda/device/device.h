#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <set>

#include "cuda/device/replays.h"

namespace vitrify::cuda {

/// Memory from the host's allocator. Once it is freed, only later work on the stream for which it
/// was allocated may reuse it, as with PyTorch's.
class Allocation : public runtime::Memory {
 public:
  /// Has its reuse wait for the work of the caller's current stream too.
  virtual void use_on_current_stream() const = 0;

 private:
  friend class Device;

  std::optional<Marker> filled_;  ///< Of a prepared weight.
  Stream home_ = nullptr;
  mutable BriefMutex mutex_;
  mutable std::set<Stream> guests_;  ///< The other streams that have been ordered after that.
};

/// One stream of a card, for one call.
///
/// A kernel clamps a bad index and reports it. So a call that has such kernels waits for the last
/// of them, while the card goes on with the rest. No other call waits, but for a condition.
class Device final : public runtime::Device {
 public:
  using Allocate = std::function<std::shared_ptr<Allocation>(size_t bytes)>;

  struct Options {
    Replays* replays = nullptr;  ///< If given, work that repeats becomes a graph there.
    uint64_t weights = 0;        ///< Stands for their addresses.
    Library* library = nullptr;
    bool isolates_buffers = false;
    /// If given, it gets an entry for each launch, and the call waits for them all.
    std::vector<runtime::StepTime>* times = nullptr;
  };

  Device(Card& card, Stream stream, Allocate allocate, const Options& options);
  ~Device() override;

  /// A copy of a scalar of the host's, which travels in the commands themselves.
  const void* upload(const void* scalar, size_t bytes);

  std::shared_ptr<runtime::Memory> allocate(size_t bytes) override { return allocate_(bytes); }
  void copy(void* to, const void* from, size_t bytes) override;
  void wait() override;
  std::byte* begin(std::span<const int64_t> sizes, int64_t arena_bytes,
                   int64_t scratch_bytes) override;
  void launch(std::span<const runtime::Launch> launches) override;
  bool read(const void* condition) override;
  bool end() override;
  bool isolates_buffers() const override { return options_.isolates_buffers; }

  /// A graph that is being captured prepares its own, so that each replay reads the weights anew,
  /// as eager's would, and owns all the memory that it uses.
  bool keeps_weights() const override { return !is_captured_; }
  void publish(runtime::Memory& weight) override;
  void acquire(const runtime::Memory& weight) override;
  void start_preparing() override { is_preparing_ = true; }
  void finish_preparing() override;

 private:
  Work resolve(const runtime::Launch& launch);
  void start(const Work& work);
  /// Gives the stream all that is pending.
  void flush();
  Mailbox& mailbox();
  void record_times(std::span<const runtime::Launch> launches,
                    const std::deque<Marker>& markers) const;

  Card& card_;
  Card::Current current_;
  Stream stream_;
  Allocate allocate_;
  Options options_;
  bool is_captured_ = false;
  bool is_preparing_ = false;
  std::vector<std::pair<std::shared_ptr<Allocation>, uint64_t>> uploads_;

  // The present run.
  std::span<const int64_t> sizes_;
  std::shared_ptr<Allocation> working_;  ///< The word that halts, the arena, and scratch memory.
  void* scratch_ = nullptr;
  bool has_cleared_halt_ = false;
  Mailbox* mailbox_ = nullptr;
  std::pmr::monotonic_buffer_resource arguments_;  ///< Of what is pending.
  std::vector<Work> pending_;
  std::shared_ptr<const Marker> last_check_;  ///< After the last launch that may report a fault.
  bool has_unread_check_ = false;
  Parameters parameters_;
};

}  // namespace vitrify::cuda
