#include "cuda/device/device.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <mutex>
#include <ranges>

#include "base/checked.h"
#include "base/fault.h"

namespace vitrify::cuda {
namespace {

/// Room for the word that halts, which keeps the arena as aligned as any allocation.
constexpr int64_t header_bytes = 256;
/// A loop's trips go to the card in graphs of about this many launches, so that the card starts
/// early and the graphs stay small.
constexpr size_t most_pending = 2048;

}  // namespace

Device::Device(Card& card, Stream stream, Allocate allocate, const Options& options)
    : card_(card),
      current_(card),
      stream_(stream),
      allocate_(std::move(allocate)),
      options_(options) {
  int status = 0;
  driver().is_capturing(stream, &status);
  is_captured_ = status != 0;
  if (is_captured_) options_.times = nullptr;
  if (is_captured_ || options_.times || options_.isolates_buffers) options_.replays = nullptr;
  try {
    throw_faults(card.mailbox_of_captures().take_faults());
  } catch (const Error& error) {
    fail(error.kind(), "{}, in a CUDA graph that was replayed before this call", error.what());
  }
}

Device::~Device() {  // NOLINT(bugprone-exception-escape): the driver has started
  if (mailbox_ == nullptr) return;
  // A call that failed may have left kernels that will write to it.
  if (has_unread_check_) driver().wait_for_stream.unchecked(stream_);
  mailbox_->take_faults();
  card_.give_back(mailbox_);
}

Mailbox& Device::mailbox() {
  if (is_captured_) return card_.mailbox_of_captures();
  if (mailbox_ == nullptr) mailbox_ = card_.borrow_mailbox();
  return *mailbox_;
}

const void* Device::upload(const void* scalar, size_t bytes) {
  uint64_t bits = 0;
  std::memcpy(&bits, scalar, bytes);
  std::byte* copy = uploads_.emplace_back(allocate_(sizeof bits), bits).first->data();
  for (size_t done = 0; done < bytes; done += 4) {
    driver().fill_words(copy + done, static_cast<unsigned>(bits >> (8 * done)), 1, stream_);
  }
  return copy;
}

void Device::copy(void* to, const void* from, size_t bytes) {
  if (bytes > 0) driver().copy(to, from, bytes, stream_);
}

void Device::wait() {
  if (is_captured_)
    fail(ErrorKind::Device, "this call must wait for the GPU, so no CUDA graph can capture it");
  driver().wait_for_stream(stream_);
}

std::byte* Device::begin(std::span<const int64_t> sizes, int64_t arena_bytes,
                         int64_t scratch_bytes) {
  if (options_.isolates_buffers) arena_bytes = 0;
  sizes_ = sizes;
  working_.reset();
  working_ = allocate_(checked::add(header_bytes, checked::add(arena_bytes, scratch_bytes)));
  has_cleared_halt_ = false;
  scratch_ = working_->data() + header_bytes + arena_bytes;
  return working_->data() + header_bytes;
}

Work Device::resolve(const runtime::Launch& launch) {
  const auto& kernel = static_cast<const CompiledKernel&>(*launch.kernel);
  if (launch.tasks > INT32_MAX)
    fail(ErrorKind::Unsupported, "a kernel would need {} blocks", launch.tasks);
  void* halted = working_->data();
  if ((kernel.may_raise || kernel.halts) && !std::exchange(has_cleared_halt_, true)) {
    driver().fill_words(halted, 0, 1, stream_);
  }
  Work work{&kernel, kernel.function(sizes_), static_cast<unsigned>(launch.tasks),
            std::pmr::vector<int64_t>(&arguments_)};
  const std::span sizes = kernel.product ? sizes_ : sizes_.first(kernel.symbols);
  work.arguments.reserve(launch.slots.size() + 3 + sizes.size());
  const auto pass = [&](const void* address) {
    work.arguments.push_back(reinterpret_cast<int64_t>(address));
  };
  std::ranges::for_each(launch.slots, pass);
  // What a kernel does not use is null, so that its node need not follow it.
  if (!kernel.product) {
    pass(kernel.scratch_bytes != 0 ? scratch_ : nullptr);
    pass(kernel.may_raise ? mailbox().faults.data() : nullptr);
    pass(kernel.may_raise || kernel.halts ? halted : nullptr);
  }
  work.arguments.insert(work.arguments.end(), sizes.begin(), sizes.end());
  work.is_last_check = kernel.may_raise && !launch.is_proven && !is_captured_;
  return work;
}

void Device::start(const Work& work) {
  if (work.kernel->product) {
    expect(options_.library != nullptr, "a program that calls a library is given it");
    return options_.library->call(work);
  }
  const api::KernelNode node = work.as_node(parameters_);
  driver().launch(node.function, work.blocks, 1, 1, node.block[0], 1, 1, node.shared_bytes, stream_,
                  node.parameters, nullptr);
  if (!work.is_last_check) return;
  last_check_ = std::make_shared<Marker>(card_, false);
  driver().record_event(last_check_->event(), stream_);
}

void Device::flush() {
  std::vector<Work> work = std::exchange(pending_, {});
  bool checks = false;
  for (Work& each : std::views::reverse(work)) {
    each.is_last_check = each.is_last_check && !std::exchange(checks, true);
  }
  has_unread_check_ |= checks;
  if (options_.replays != nullptr && !is_preparing_) {
    const uint64_t variant =
        hash_bytes(sizes_.data(), sizes_.size_bytes(),
                   options_.weights + reinterpret_cast<uint64_t>(working_->data()));
    if (auto marker = options_.replays->launch(card_, stream_, work, variant, options_.library)) {
      if (checks) last_check_ = std::move(marker);
      return;
    }
  }
  for (const Work& each : work) start(each);
}

void Device::launch(std::span<const runtime::Launch> launches) {
  std::deque<Marker> markers;
  const auto mark_time = [&] {
    if (options_.times == nullptr) return;
    flush();
    driver().record_event(markers.emplace_back(card_, true).event(), stream_);
  };
  mark_time();
  if (pending_.empty()) {
    arguments_.release();
    pending_.reserve(launches.size());
  }
  for (const runtime::Launch& each : launches) {
    if (each.tasks > 0) pending_.push_back(resolve(each));
    mark_time();
  }
  // Buffers of their own may be freed once this returns.
  if (pending_.size() >= most_pending || options_.isolates_buffers) flush();
  if (options_.times != nullptr) record_times(launches, markers);
}

void Device::record_times(std::span<const runtime::Launch> launches,
                          const std::deque<Marker>& markers) const {
  driver().wait_for_event(markers.back().event());
  const double end =
      std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
  const auto seconds = [](const Marker& from, const Marker& to) {
    float milliseconds = 0;
    driver().milliseconds_between(&milliseconds, from.event(), to.event());
    return milliseconds / 1e3;
  };
  for (size_t i = 0; i < launches.size(); ++i) {
    const runtime::Launch& each = launches[i];
    options_.times->push_back({each.kernel->shared_from_this(), each.tasks,
                               seconds(markers[i], markers[i + 1]), each.number,
                               end - seconds(markers[i], markers.back())});
  }
}

bool Device::read(const void* condition) {
  for (const auto& [copy, bits] : uploads_) {
    if (copy->data() == condition) return (bits & 0xff) != 0;
  }
  if (is_captured_) {
    fail(ErrorKind::Device,
         "a branch or a loop that depends on a tensor cannot be captured in a CUDA graph");
  }
  flush();
  Mailbox& own = mailbox();
  own.condition = 0;
  driver().copy(&own.condition, condition, 1, stream_);
  driver().wait_for_stream(stream_);
  has_unread_check_ = false;
  throw_faults(own.take_faults());
  return own.condition != 0;
}

bool Device::end() {
  flush();
  working_.reset();
  if (has_unread_check_) {
    driver().wait_for_event(last_check_->event());
    has_unread_check_ = false;
    throw_faults(mailbox_->take_faults());
  }
  return !is_captured_;
}

void Device::publish(runtime::Memory& weight) {
  auto& memory = static_cast<Allocation&>(weight);
  memory.home_ = stream_;
  if (!is_captured_) driver().record_event(memory.filled_.emplace(card_, false).event(), stream_);
}

void Device::acquire(const runtime::Memory& weight) {
  const auto& memory = static_cast<const Allocation&>(weight);
  if (memory.home_ == stream_) return;
  if (const std::scoped_lock lock(memory.mutex_); memory.guests_.contains(stream_)) return;
  driver().order_after(stream_, memory.filled_->event(), 0);
  memory.use_on_current_stream();
  const std::scoped_lock lock(memory.mutex_);
  memory.guests_.insert(stream_);
}

void Device::finish_preparing() {
  is_preparing_ = false;
  if (options_.times != nullptr) options_.times->clear();
}

}  // namespace vitrify::cuda
