#include "base/interruption.h"

#include <atomic>
#include <chrono>

#include "base/error.h"
#include "base/fork.h"

namespace vitrify {
namespace {

using Clock = std::chrono::steady_clock;

/// Prompt to a person, and long beside the 5 ms that Python may take to hand over its lock.
constexpr std::chrono::milliseconds interval{100};

std::atomic<bool (*)()> check = nullptr;
thread_local Clock::time_point next_check;

}  // namespace

void set_interruption_check(bool (*should_end)()) { check = should_end; }

void allow_interruption() {
  bool (*const should_end)() = check;
  if (should_end == nullptr || Clock::now() < next_check) return;
  next_check = Clock::now() + interval;
  const ForkGuard::Pause pause;
  if (should_end()) fail(ErrorKind::Interrupted, "the work was interrupted");
}

}  // namespace vitrify
