#include "cpu/device/launch.h"

#include <atomic>
#include <chrono>
#include <thread>
#include <utility>
#include <vector>

#include "base/buffer.h"
#include "base/checked.h"
#include "cpu/device/parallel.h"

namespace vitrify::cpu {
namespace {

using Clock = std::chrono::steady_clock;

/// A wait is usually shorter than this many pauses. A longer one may mean that cores are short.
constexpr int pauses_before_yielding = 2000;
/// After this long a thread naps, which frees its core and its share of a quota for the one that it
/// waits for. A nap then costs a small part of the wait, and spares every task a call to wake it.
constexpr std::chrono::milliseconds time_before_napping{1};
constexpr std::chrono::microseconds nap{50};
/// A page. A wider gap measures no faster.
constexpr int64_t scratch_gap_bytes = 4096;

void pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#else
  asm volatile("yield");
#endif
}

template <typename Condition>
void wait_until(const Condition& holds) {
  for (int pauses = 0; pauses < pauses_before_yielding; ++pauses, pause()) {
    if (holds()) return;
  }
  const Clock::time_point tired = Clock::now() + time_before_napping;
  while (!holds() && Clock::now() < tired) std::this_thread::yield();
  while (!holds()) std::this_thread::sleep_for(nap);
}

class ParallelRegion {
 public:
  ParallelRegion(std::span<const Launch> launches, const int64_t* sizes, Scratch scratch,
                 int threads, bool overlaps)
      : launches_(launches),
        sizes_(sizes),
        scratch_(scratch),
        threads_(threads),
        overlaps_(overlaps),
        stride_(launches.size() + cache_line_bytes / sizeof(int64_t)),
        counters_(stride_ * (threads + 1)) {}

  void work(int thread, std::span<double> seconds) {
    auto start = seconds.empty() ? Clock::time_point() : Clock::now();
    for (size_t step = 0, awaited = 0; step < launches_.size(); ++step) {
      // What follows a fault would work on made-up values, and might write them to an input.
      if (step == awaited && std::atomic_ref(faults_).load(std::memory_order_relaxed) != 0) return;
      for (int turn = 0; turn < threads_ && !is_done(step); ++turn) {
        const int64_t done = drain(step, (thread + turn) % threads_, thread);
        if (done > 0) counter(threads_, step).fetch_add(done, std::memory_order_release);
      }
      const bool is_last = step + 1 == launches_.size();
      if (!is_last && overlaps_ && launches_[step + 1].joins_previous) continue;
      // At the end only the caller need wait.
      if (is_last && thread != 0) return;
      for (; awaited <= step; ++awaited) wait_until([&] { return is_done(awaited); });
      if (!seconds.empty()) {
        const Clock::time_point end = Clock::now();
        seconds[step] = std::chrono::duration<double>(end - std::exchange(start, end)).count();
      }
    }
  }

  uint32_t faults() const { return faults_; }

 private:
  /// A row for each thread counts the tasks claimed from its runs; the last counts those finished.
  std::atomic<int64_t>& counter(int row, size_t step) { return counters_[row * stride_ + step]; }

  bool is_done(size_t step) {
    return counter(threads_, step).load(std::memory_order_acquire) == launches_[step].tasks;
  }

  /// Runs what is left of `owner`'s tasks, and says how many that was.
  int64_t drain(size_t step, int owner, int thread) {
    const Launch& launch = launches_[step];
    const auto start_of = [&](int64_t run) {
      return (launch.tasks * run + threads_ - 1) / threads_;
    };
    const int64_t first = start_of(owner);
    const int64_t count = start_of(owner + 1) - first;
    std::atomic<int64_t>& claimed = counter(owner, step);
    int64_t done = 0;
    int64_t streak_start = 0;
    int64_t next = 0;
    while (claimed.load(std::memory_order_relaxed) < count) {
      const int64_t task = claimed.fetch_add(1, std::memory_order_relaxed);
      if (task >= count) break;
      if (task != next) streak_start = task;
      next = task + 1;
      launch.function(launch.buffers, sizes_, first + task,
                      scratch_.first + thread * scratch_.bytes, &faults_, task - streak_start);
      ++done;
    }
    return done;
  }

  std::span<const Launch> launches_;
  const int64_t* sizes_;
  Scratch scratch_;
  int threads_;
  bool overlaps_;
  size_t stride_;
  std::vector<std::atomic<int64_t>> counters_;
  uint32_t faults_ = 0;
};

}  // namespace

int64_t scratch_spacing(int64_t bytes) {
  return checked::add(checked::round_up(bytes, cache_line_bytes), scratch_gap_bytes);
}

uint32_t run_launches(std::span<const Launch> launches, const int64_t* sizes, Scratch scratch,
                      int threads, std::span<double> seconds) {
  ParallelRegion region(launches, sizes, scratch, threads, seconds.empty());
  parallel(threads,
           [&](int thread) { region.work(thread, thread == 0 ? seconds : std::span<double>()); });
  return region.faults();
}

}  // namespace vitrify::cpu
