// Measures the two limits on any model's speed, and prints them as JSON: float32 arithmetic on the
// widest vectors, and reading from memory. Build with -O2 -march=native -ffp-contract=fast.
// Usage: probe THREADS

#include <unistd.h>

#include <algorithm>
#include <barrier>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

namespace {

// kChains independent multiply-adds cover the latency of every unit, and still fit the registers.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kChains = 24;
#elif defined(__AVX__)
constexpr int kLanes = 8, kChains = 12;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kChains = 24;
#else
constexpr int kLanes = 4, kChains = 12;
#endif

using Vector = float __attribute__((vector_size(kLanes * sizeof(float))));

constexpr int kTrials = 10;          // The best is kept, as a disturbance can only slow a trial.
constexpr long kSteps = 20'000'000;  // Some tens of milliseconds.
constexpr long kStreams = 4;         // One stream alone leaves a core's prefetchers part idle.
constexpr long kLeastBytes = 1L << 30;
constexpr long kCacheMultiple = 8;  // The data is at least this many times the last cache.

// Reading and writing this keeps the compiler from folding or dropping the work.
thread_local volatile float opaque = 0.5F;

void keep(Vector value) {
  for (int lane = 0; lane < kLanes; ++lane) opaque = value[lane];
}

void multiply_add() {
  opaque = 0.5F;
  const Vector half = Vector{} + opaque;
  Vector chains[kChains];
  for (Vector& chain : chains) chain = Vector{} + opaque;
  for (long step = 0; step < kSteps; ++step) {
#pragma GCC unroll kChains
    for (Vector& chain : chains) chain = chain * half + half;
  }
#pragma GCC unroll kChains
  for (const Vector& chain : chains) keep(chain);
}

void read_all(const std::vector<Vector>& data) {
  const size_t length = data.size() / kStreams;
  Vector sums[kStreams] = {};
  for (size_t i = 0; i < length; ++i) {
#pragma GCC unroll kStreams
    for (long stream = 0; stream < kStreams; ++stream) sums[stream] += data[stream * length + i];
  }
#pragma GCC unroll kStreams
  for (const Vector& sum : sums) keep(sum);
}

// Each thread calls `prepare` once for its work. Returns the least time in which all did theirs.
template <typename Prepare>
double best_seconds(long threads, const Prepare& prepare) {
  using Clock = std::chrono::steady_clock;
  std::vector<Clock::time_point> marks;
  marks.reserve(kTrials + 1);
  std::barrier mark(threads, [&]() noexcept { marks.push_back(Clock::now()); });
  std::vector<std::thread> team;
  for (long thread = 0; thread < threads; ++thread) {
    team.emplace_back([&] {
      const auto work = prepare();
      mark.arrive_and_wait();
      for (int trial = 0; trial < kTrials; ++trial) {
        work();
        mark.arrive_and_wait();
      }
    });
  }
  for (std::thread& thread : team) thread.join();

  auto best = Clock::duration::max();
  for (int trial = 0; trial < kTrials; ++trial) {
    best = std::min(best, marks[trial + 1] - marks[trial]);
  }
  return std::chrono::duration<double>(best).count();
}

}  // namespace

int main(int argc, char** argv) {
  const long threads = argc == 2 ? std::strtol(argv[1], nullptr, 10) : 0;
  if (threads < 1) {
    std::fputs("usage: probe THREADS\n", stderr);
    return 2;
  }

  const double flops = 2.0 * kLanes * kChains * kSteps * threads;
  const double arithmetic_seconds = best_seconds(threads, [] { return multiply_add; });

  const long total = std::max(kLeastBytes, kCacheMultiple * sysconf(_SC_LEVEL3_CACHE_SIZE));
  const size_t vectors = total / threads / sizeof(Vector) / kStreams * kStreams;
  const double bytes = 1.0 * vectors * sizeof(Vector) * threads;
  const double read_seconds = best_seconds(threads, [&] {
    return [data = std::vector<Vector>(vectors, Vector{} + 1.0F)] { read_all(data); };
  });

  std::printf("{\"vector_bits\": %d, \"gflops\": %.1f, \"read_gb_per_second\": %.1f}\n",
              kLanes * 32, flops / arithmetic_seconds / 1e9, bytes / read_seconds / 1e9);
}
