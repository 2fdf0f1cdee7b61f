#include "cpu/device/parallel.h"

#include <dlfcn.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>
#include <vector>

#include "../base/children.h"

namespace vitrify::cpu {
namespace {

using namespace std::chrono_literals;

/// Whether threads 0 to `threads - 1` each come once, with the caller as thread 0. They wait for
/// one another, as real work must not, so that the early ones cannot end the call.
bool all_turn_up(int threads, const std::function<void()>& also = [] {}) {
  std::vector<std::atomic<int>> visits(threads);
  std::atomic<int> arrived = 0;
  std::thread::id first;
  const auto patience = std::chrono::steady_clock::now() + 30s;
  parallel(threads, [&](int thread) {
    ++arrived;
    while (arrived < threads && std::chrono::steady_clock::now() < patience) {
      std::this_thread::yield();
    }
    if (thread == 0) first = std::this_thread::get_id();
    also();
    ++visits.at(thread);
  });
  return first == std::this_thread::get_id() &&
         std::ranges::all_of(visits, [](const auto& count) { return count == 1; });
}

/// Whether each task is done once, by threads that claim them from a counter.
bool does_each_task_once(int threads) {
  std::vector<int> done(100);
  std::atomic<size_t> next = 0;
  parallel(threads, [&](int) {
    for (size_t task = next++; task < done.size(); task = next++) ++done[task];
  });
  return done == std::vector(done.size(), 1);
}

TEST(Parallel, OneThreadIsTheCaller) {
  EXPECT_TRUE(all_turn_up(1));
  EXPECT_TRUE(does_each_task_once(0));
}

TEST(Parallel, ThePoolGrowsAndWakesFromSleep) {
  for (const int threads : {2, 5, 3}) {
    EXPECT_TRUE(all_turn_up(threads));
    std::this_thread::sleep_for(5ms);
  }
}

TEST(Parallel, WaitsForThreadsThatAreSlowerThanTheCaller) {
  const std::thread::id caller = std::this_thread::get_id();
  EXPECT_TRUE(all_turn_up(3, [&] {
    if (std::this_thread::get_id() != caller) std::this_thread::sleep_for(10ms);
  }));
}

TEST(Parallel, ServesConcurrentAndNestedCallers) {
  std::vector<std::jthread> callers;
  for (int caller = 0; caller < 4; ++caller) {
    callers.emplace_back([] {
      for (int call = 0; call < 500; ++call) EXPECT_TRUE(does_each_task_once(3));
      EXPECT_TRUE(all_turn_up(2, [] { EXPECT_TRUE(does_each_task_once(2)); }));
    });
  }
}

TEST(Parallel, SurvivesAForkWhileAnotherThreadUsesIt) {
  const std::jthread busy([](const std::stop_token& stop) {
    while (!stop.stop_requested()) does_each_task_once(3);
  });
  for (int round = 0; round < 10; ++round) {
    EXPECT_TRUE(holds_in_child([] { return all_turn_up(3); }));
  }
}

/// Loads GNU's runtime late and privately, as importing PyTorch may, and gives it teams of three.
struct Gomp {
  Gomp() { function<void(int)>("omp_set_num_threads")(3); }

  template <typename Type>
  Type* function(const char* name) const {
    return reinterpret_cast<Type*>(dlsym(library, name));
  }

  bool serves(int threads) const {
    int team = 0;
    parallel(threads, [&](int thread) {
      if (thread == 0) team = function<int()>("omp_get_num_threads")();
    });
    return team == threads;
  }

  /// A busy machine may keep it from serving for a while.
  bool comes_to_serve(int threads) const {
    for (int tries = 0; tries < 300; ++tries, std::this_thread::sleep_for(100ms)) {
      if (serves(threads)) return true;
    }
    return false;
  }

  void* library = dlopen("libgomp.so.1", RTLD_NOW | RTLD_LOCAL);
};

/// Runs `body` in a new process, which no other test shares.
void expect_in_new_process(bool (*body)()) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(_exit(body() ? 0 : 1), testing::ExitedWithCode(0), "");
}

TEST(ParallelDeathTest, JoinsOpenMpOnceItIsLoadedIfItsTeamHasThatSize) {
  expect_in_new_process([] {
    const bool used_pool = all_turn_up(3);
    const Gomp gomp;
    return used_pool && !gomp.serves(2) && gomp.serves(3) && all_turn_up(3);
  });
}

TEST(ParallelDeathTest, LeavesOpenMpFitForUseOnBothSidesOfAFork) {
  expect_in_new_process([] {
    const Gomp gomp;
    const auto works = [&] { return gomp.comes_to_serve(3) && all_turn_up(3); };
    return works() && holds_in_child([&] { return works() && holds_in_child(works); }) && works();
  });
}

TEST(ParallelDeathTest, LeavesOpenMpForAWhileWhenItsThreadsStall) {
  expect_in_new_process([] {
    const Gomp gomp;
    parallel(3, [](int thread) { std::this_thread::sleep_for(thread * 100ms); });
    return !gomp.serves(3) && all_turn_up(3) && gomp.comes_to_serve(3);
  });
}

}  // namespace
}  // namespace vitrify::cpu
