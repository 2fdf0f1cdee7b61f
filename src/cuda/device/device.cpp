#include "cuda/device/device.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <mutex>

#include "base/checked.h"
#include "base/fault.h"

namespace vitrify::cuda {
namespace {

/// Room for the word that halts, which keeps the arena as aligned as any allocation.
constexpr int64_t header_bytes = 256;

}  // namespace

Marker::Marker(const Card& card, bool is_timed) : card_(card) {
  driver().create_event(&event_, is_timed ? 0 : api::event_without_timing);
}

Marker::~Marker() {
  if (!is_driver_started()) return;
  try {
    const Card::Current current(card_);
    driver().destroy_event(event_);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it went with its context
  }
}

Device::Device(Card& card, Stream stream, Allocate allocate, bool isolates_buffers,
               std::vector<runtime::StepTime>* times)
    : card_(card),
      current_(card),
      stream_(stream),
      allocate_(std::move(allocate)),
      isolates_buffers_(isolates_buffers),
      times_(times) {
  int status = 0;
  driver().is_capturing(stream, &status);
  is_captured_ = status != 0;
  if (is_captured_) times_ = nullptr;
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

std::byte* Device::begin(std::span<const int64_t> sizes, int64_t arena_bytes,
                         int64_t scratch_bytes) {
  if (isolates_buffers_) arena_bytes = 0;
  sizes_ = sizes;
  working_.reset();
  working_ = allocate_(checked::add(header_bytes, checked::add(arena_bytes, scratch_bytes)));
  has_cleared_halt_ = false;
  scratch_ = working_->data() + header_bytes + arena_bytes;
  return working_->data() + header_bytes;
}

void Device::launch_one(const runtime::Launch& launch) {
  const auto& kernel = static_cast<const CompiledKernel&>(*launch.kernel);
  if (launch.tasks == 0) return;
  if (launch.tasks > INT32_MAX)
    fail(ErrorKind::Unsupported, "a kernel would need {} blocks", launch.tasks);
  void* halted = working_->data();
  if ((kernel.may_raise || kernel.halts) && !std::exchange(has_cleared_halt_, true)) {
    driver().fill_words(halted, 0, 1, stream_);
  }
  void* faults = kernel.may_raise ? mailbox().faults.data() : nullptr;
  parameters_.clear();
  // NOLINTBEGIN(*-const-cast): the driver only reads them
  for (void* const& slot : launch.slots) parameters_.push_back(const_cast<void**>(&slot));
  parameters_.insert(parameters_.end(), {&scratch_, &faults, &halted});
  for (const int64_t& size : sizes_.first(kernel.symbols))
    parameters_.push_back(const_cast<int64_t*>(&size));
  // NOLINTEND(*-const-cast)
  driver().launch(kernel.function(sizes_), launch.tasks, 1, 1, kernel.threads, 1, 1,
                  kernel.shared_bytes, stream_, parameters_.data(), nullptr);
}

void Device::launch(std::span<const runtime::Launch> launches) {
  const runtime::Launch* last_check = nullptr;
  for (const runtime::Launch& each : launches) {
    const bool may_raise = static_cast<const CompiledKernel*>(each.kernel)->may_raise;
    if (may_raise && !each.is_proven && each.tasks > 0 && !is_captured_) last_check = &each;
  }
  if (last_check != nullptr) {
    if (!last_check_) last_check_.emplace(card_, false);
    has_unread_check_ = true;
  }
  std::deque<Marker> markers;
  const auto mark_time = [&] {
    if (times_ != nullptr)
      driver().record_event(markers.emplace_back(card_, true).event(), stream_);
  };
  mark_time();
  for (const runtime::Launch& each : launches) {
    launch_one(each);
    if (&each == last_check) driver().record_event(last_check_->event(), stream_);
    mark_time();
  }
  if (times_ != nullptr) record_times(launches, markers);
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
    times_->push_back({each.kernel->shared_from_this(), each.tasks,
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
  Mailbox& own = mailbox();
  own.condition = 0;
  driver().copy_to_host(&own.condition, condition, 1, stream_);
  driver().wait_for_stream(stream_);
  has_unread_check_ = false;
  throw_faults(own.take_faults());
  return own.condition != 0;
}

bool Device::end() {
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
  if (times_ != nullptr) times_->clear();
}

}  // namespace vitrify::cuda
