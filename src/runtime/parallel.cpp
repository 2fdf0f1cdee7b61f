#include "runtime/parallel.h"

#include <dlfcn.h>
#include <link.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <thread>
#include <vector>

#include "runtime/cores.h"

namespace vitrify::runtime {
namespace {

using Work = std::function<void(int)>;

/// The entry points of GNU's OpenMP runtime. LLVM's and Intel's have them too.
struct OpenMp {
  void (*parallel)(void (*body)(void*), void* data, unsigned threads, unsigned flags);
  int (*thread_number)();

  void run(int threads, const Work& work) const {
    auto body = [&] { work(thread_number()); };
    parallel([](void* data) { (*static_cast<decltype(body)*>(data))(); }, &body, threads, 0);
  }
};

/// Searches a library and those that it depends on.
std::optional<OpenMp> openmp_in(void* library) {
  void* parallel = dlsym(library, "GOMP_parallel");
  void* thread_number = dlsym(library, "omp_get_thread_num");
  if (parallel == nullptr || thread_number == nullptr) return std::nullopt;
  return OpenMp{reinterpret_cast<decltype(OpenMp::parallel)>(parallel),
                reinterpret_cast<decltype(OpenMp::thread_number)>(thread_number)};
}

std::vector<std::string> loaded_libraries() {
  std::vector<std::string> paths;
  const auto note = [](dl_phdr_info* library, size_t, void* list) {
    static_cast<std::vector<std::string>*>(list)->emplace_back(library->dlpi_name);
    return 0;
  };
  dl_iterate_phdr(note, &paths);
  return paths;
}

/// How many libraries this process has ever loaded.
uint64_t count_of_loads() {
  uint64_t count = 0;
  const auto note = [](dl_phdr_info* library, size_t, void* result) {
    *static_cast<uint64_t*>(result) = library->dlpi_adds;
    return 1;
  };
  dl_iterate_phdr(note, &count);
  return count;
}

/// A process may hold several runtimes. The search goes as the dynamic linker's did for PyTorch:
/// the global scope, and then PyTorch's own dependencies. Without PyTorch, any runtime will do.
std::optional<OpenMp> search_for_openmp() {
  if (const std::optional<OpenMp> global = openmp_in(RTLD_DEFAULT)) return global;
  const std::vector<std::string> paths = loaded_libraries();
  for (const std::string_view stem : {"libtorch_cpu", "libgomp", "libiomp5", "libomp"}) {
    for (const std::string& path : paths) {
      if (!std::string_view(path).substr(path.rfind('/') + 1).starts_with(stem)) continue;
      void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
      if (library == nullptr) continue;
      // The handle of the one found stays open, so that it cannot be unloaded.
      if (const std::optional<OpenMp> found = openmp_in(library)) return found;
      dlclose(library);
    }
  }
  return std::nullopt;
}

/// Searches again whenever a library has been loaded, since it may be PyTorch.
std::optional<OpenMp> current_openmp() {
  thread_local uint64_t searched_at = 0;
  thread_local std::optional<OpenMp> found;
  if (const uint64_t loads = count_of_loads(); loads != searched_at) {
    found = search_for_openmp();
    searched_at = loads;
  }
  return found;
}

/// A thread that serves one caller at a time. It lives as long as the process.
class Worker {
 public:
  Worker() {
    std::thread([this] { serve(); }).detach();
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

/// No thread survives a fork. GNU's runtime would wait for its lost ones for ever, so a child
/// leaves OpenMP alone, and abandons its parent's pool for a new one.
struct Process {
  Pool* pool = new Pool;
  bool forked = false;
};

Process& process() {
  static Process state;
  return state;
}

// Registered on loading, since the fork may come before the first call.
[[maybe_unused]] const int watching_for_forks =
    pthread_atfork(nullptr, nullptr, [] { process() = {.forked = true}; });

/// Nobody means a larger `OMP_NUM_THREADS`, and each thread takes scratch memory.
constexpr long most_threads = 4096;

/// The first number of `OMP_NUM_THREADS`, if it is positive.
std::optional<int> threads_in_environment() {
  const char* setting = std::getenv("OMP_NUM_THREADS");
  const long threads = setting != nullptr ? std::strtol(setting, nullptr, 10) : 0;
  if (threads <= 0) return std::nullopt;
  return static_cast<int>(std::min(threads, most_threads));
}

}  // namespace

int available_threads() {
  const std::optional<int> asked = threads_in_environment();
  return asked ? *asked : usable_cores();
}

void parallel(int threads, const std::function<void(int thread)>& work) {
  if (threads <= 1) {
    work(0);
  } else if (const auto openmp = process().forked ? std::nullopt : current_openmp()) {
    openmp->run(threads, work);
  } else {
    process().pool->run(threads, work);
  }
}

}  // namespace vitrify::runtime
