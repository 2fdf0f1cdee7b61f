#include "runtime/parallel.h"

#include <dlfcn.h>
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>
#include <vector>

namespace vitrify::runtime {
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

void expect_success_in_forked_child(const std::function<bool()>& body) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    _exit(body() ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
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

TEST(Parallel, SurvivesAFork) {
  EXPECT_TRUE(all_turn_up(3));
  expect_success_in_forked_child([] { return all_turn_up(3); });
}

/// Loads OpenMP late and privately, as importing PyTorch may, and ends the process.
[[noreturn]] void use_openmp_that_is_loaded_late() {
  EXPECT_TRUE(all_turn_up(2));
  void* library = dlopen("libgomp.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) _exit(2);
  const auto team_size = reinterpret_cast<int (*)()>(dlsym(library, "omp_get_num_threads"));
  EXPECT_TRUE(all_turn_up(3, [&] { EXPECT_EQ(team_size(), 3); }));
  expect_success_in_forked_child([] { return all_turn_up(3); });
  _exit(testing::Test::HasFailure() ? 1 : 0);
}

TEST(ParallelDeathTest, JoinsOpenMpOnceItIsLoadedButNotAfterAFork) {
  // In this style the body runs in a new process, which no other test shares.
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(use_openmp_that_is_loaded_late(), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace vitrify::runtime
