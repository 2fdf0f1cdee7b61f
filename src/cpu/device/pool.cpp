#include "cpu/device/pool.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

namespace vitrify::cpu {
namespace {

using Work = std::function<void(int)>;

/// A thread that serves one caller at a time. It lives as long as the process.
class Worker {
 public:
  Worker() {
    std::thread thread([this] { serve(); });
    pthread_setname_np(thread.native_handle(), "vitrify");
    thread.detach();
  }

  void offer(const Work& work, int thread) {
    work_ = &work;
    thread_ = thread;
    announce(Stage::Offered);
  }

  /// Takes the offer back if the thread has yet to wake, and otherwise waits for it to finish.
  void recall() {
    if (!take_offer(Stage::Idle)) await(Stage::Idle);
  }

 private:
  enum class Stage : uint8_t { Idle, Offered, Working };

  /// Long enough to span the gap between two calls in a row, where a wake-up would cost as much.
  static constexpr std::chrono::microseconds spin_time{200};

  [[noreturn]] void serve() {
    while (true) {
      await(Stage::Offered);
      if (!take_offer(Stage::Working)) continue;
      (*work_)(thread_);
      announce(Stage::Idle);
    }
  }

  bool take_offer(Stage next) {
    Stage offered = Stage::Offered;
    return stage_.compare_exchange_strong(offered, next);
  }

  void announce(Stage stage) {
    {
      const std::scoped_lock lock(mutex_);
      stage_ = stage;
    }
    changed_.notify_all();
  }

  void await(Stage stage) {
    const auto deadline = std::chrono::steady_clock::now() + spin_time;
    while (std::chrono::steady_clock::now() < deadline) {
      if (stage_ == stage) return;
      std::this_thread::yield();
    }
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return stage_ == stage; });
  }

  std::atomic<Stage> stage_ = Stage::Idle;
  const Work* work_ = nullptr;
  int thread_ = 0;
  std::mutex mutex_;
  std::condition_variable changed_;
};

/// Lends each caller workers of its own, so that concurrent and nested calls never wait in line.
class Pool {
 public:
  void run(int threads, const Work& work) {
    const std::vector<Worker*> team = borrow(threads - 1);
    for (int i = 0; i < std::ssize(team); ++i) team[i]->offer(work, i + 1);
    work(0);
    for (Worker* worker : team) worker->recall();
    const std::scoped_lock lock(mutex_);
    idle_.insert(idle_.end(), team.begin(), team.end());
  }

 private:
  std::vector<Worker*> borrow(int count) {
    const std::scoped_lock lock(mutex_);
    try {
      while (std::ssize(idle_) < count) idle_.push_back(new Worker);
    } catch (const std::system_error&) {
      count = static_cast<int>(idle_.size());  // The system grants no more threads.
    }
    std::vector<Worker*> team(idle_.end() - count, idle_.end());
    idle_.resize(idle_.size() - count);
    return team;
  }

  std::mutex mutex_;
  std::vector<Worker*> idle_;
};

/// No thread survives a fork, so a child abandons its parent's pool, locks and all.
Pool* pool = new Pool;
[[maybe_unused]] const int watching_for_forks =
    pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });

}  // namespace

void run_on_pool(int threads, const Work& work) { pool->run(threads, work); }

}  // namespace vitrify::cpu
