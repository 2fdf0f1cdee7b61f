#include "base/fork.h"

#include <gtest/gtest.h>

#include <latch>
#include <thread>
#include <vector>

#include "children.h"

namespace vitrify {
namespace {

/// Threads that keep two counts equal, except while they hold the mutex.
template <typename Mutex>
struct Counters {
  Counters() {
    for (int thread = 0; thread < 3; ++thread) {
      threads.emplace_back([this](const std::stop_token& stop) {
        while (!stop.stop_requested()) {
          const std::scoped_lock lock(mutex);
          ++first;
          std::this_thread::yield();
          const ForkGuard nested;
          ++second;
        }
      });
    }
  }

  bool are_equal() {
    const std::scoped_lock lock(mutex);
    return first == second;
  }

  Mutex mutex;
  int64_t first = 0;
  int64_t second = 0;
  std::vector<std::jthread> threads;
};

TEST(BriefMutex, AChildFindsItFreeAndItsDataWhole) {
  Counters<BriefMutex> counters;
  for (int round = 0; round < 30; ++round) {
    ASSERT_TRUE(holds_in_child([&] { return counters.are_equal(); }));
  }
}

TEST(ForkGuard, DoesNotStopItsOwnThreadFromForking) {
  const ForkGuard guard;
  EXPECT_TRUE(holds_in_child([] { return holds_in_child([] { return true; }); }));
}

TEST(ForkGuard, LetsAnotherThreadForkDuringAPause) {
  const ForkGuard guard;
  const ForkGuard::Pause pause;
  const std::jthread other([] { EXPECT_TRUE(holds_in_child([] { return true; })); });
}

TEST(AbandonableMutex, AdmitsOneThreadAtATime) {
  Counters<AbandonableMutex> counters;
  for (int round = 0; round < 30; ++round) {
    std::this_thread::yield();
    ASSERT_TRUE(counters.are_equal());
  }
}

TEST(AbandonableMutex, AChildTakesItFromAThreadThatIsGone) {
  AbandonableMutex mutex;
  std::latch taken(1);
  std::latch forked(1);
  const std::jthread holder([&] {
    const std::scoped_lock lock(mutex);
    taken.count_down();
    forked.wait();
  });
  taken.wait();
  EXPECT_TRUE(holds_in_child([&] {
    const std::scoped_lock lock(mutex);
    return true;
  }));
  forked.count_down();
}

}  // namespace
}  // namespace vitrify
