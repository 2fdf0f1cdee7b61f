#include "cpu/device/parallel.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <optional>

#include "cpu/device/cores.h"
#include "cpu/device/openmp.h"
#include "cpu/device/pool.h"

namespace vitrify::cpu {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

/// Nobody means a larger `OMP_NUM_THREADS`, and each thread takes scratch memory.
constexpr long most_threads = 4096;

/// The first number of `OMP_NUM_THREADS`, if it is positive.
std::optional<int> read_requested_threads() {
  const char* setting = std::getenv("OMP_NUM_THREADS");
  const long threads = setting != nullptr ? std::strtol(setting, nullptr, 10) : 0;
  if (threads <= 0) return std::nullopt;
  return static_cast<int>(std::min(threads, most_threads));
}

// Read on loading, as OpenMP does: a call must neither open files nor race with `setenv`.
const std::optional<int> requested_threads = read_requested_threads();
const std::optional<int> cpu_quota = read_cpu_quota("/");
const int cores_of_machine = online_cores();

/// A runtime that binds threads has narrowed the caller's affinity to a single core.
int cores_of_process() {
  const std::optional<OpenMp> openmp = current_openmp();
  return openmp && openmp->binding() != 0 ? openmp->processors() : allowed_cores();
}

/// An OpenMP region ends only when every thread has come, and the others spin until then. Where
/// threads outnumber cores, that wastes a time slice in each region. So each stall runs up a debt,
/// and OpenMP is left alone until time has paid most of it off.
class Stalls {
 public:
  bool are_tolerable(Clock::time_point now) const { return paid_at_.load() < now + credit; }

  void note(Clock::duration waited, Clock::time_point now) {
    if (waited < shortest) return;
    paid_at_ = std::min(std::max(paid_at_.load(), now) + waited * interest, now + most_debt);
  }

 private:
  /// Longer than waking a thread takes, and shorter than a time slice.
  static constexpr Clock::duration shortest = 500us;
  /// Stalls may take one part in this many of the time.
  static constexpr int interest = 100;
  /// A quiet machine too stalls now and then, for a few milliseconds.
  static constexpr Clock::duration credit = 1s;
  /// A process that was stopped for a while must not pay for long.
  static constexpr Clock::duration most_debt = 3s;

  std::atomic<Clock::time_point> paid_at_{};
};

Stalls stalls;

void run_on_openmp(const OpenMp& openmp, int threads, const std::function<void(int)>& work) {
  const Clock::time_point start = Clock::now();
  Clock::duration worked{};
  openmp.run(threads, [&](int thread) {
    const Clock::time_point begun = Clock::now();
    work(thread);
    if (thread == 0) worked = Clock::now() - begun;
  });
  const Clock::time_point end = Clock::now();
  stalls.note(end - start - worked, end);
}

bool suits(const OpenMp& openmp, int threads) {
  // The pool's threads would all inherit the one core to which the caller is bound.
  if (openmp.binding() != 0) return true;
  // GNU's runtime ends and starts threads whenever a team has another size than the last.
  return openmp.team_size() == threads && stalls.are_tolerable(Clock::now());
}

}  // namespace

int available_threads() {
  if (requested_threads) return *requested_threads;
  return std::min(cores_of_process(), cpu_quota.value_or(most_threads));
}

int threads_beside_pytorch(int count) {
  if (count <= 1 || count > cores_of_machine || requested_threads) return count;
  // The default is a thread for each core, or for each pair that share one.
  const int cores = cores_of_process();
  return 2 * count < cores ? count : std::min({count, cores, cpu_quota.value_or(count)});
}

void parallel(int threads, const std::function<void(int thread)>& work) {
  if (threads <= 1) {
    work(0);
  } else if (const auto openmp = current_openmp(); openmp && suits(*openmp, threads)) {
    run_on_openmp(*openmp, threads, work);
  } else {
    run_on_pool(threads, work);
  }
}

}  // namespace vitrify::cpu
