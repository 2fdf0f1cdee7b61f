#include "compiler/routines.h"

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <future>

#include "base/fork.h"
#include "jit/headroom.h"
#include "kernels/generate.h"
#include "runtime/interruption.h"
#include "runtime/parallel.h"

namespace vitrify {
namespace {

/// More only add LLVM's memory.
constexpr int most_useful_threads = 16;

/// Shares out the calls of `work` for each number below `count`. After a failure none starts. These
/// are not `parallel`'s threads, since what LLVM keeps for a thread should go when the work is
/// done.
void share_out(int count, int most_threads, const std::function<void(int)>& work) {
  std::atomic<int> next = 0;
  const auto serve = [&] {
    try {
      for (int number = next++; number < count; number = next++) {
        runtime::allow_interruption();
        work(number);
      }
    } catch (...) {
      next = count;
      throw;
    }
  };
  const int threads = jit::threads_with_headroom(
      std::min({runtime::available_threads(), most_threads, most_useful_threads, count}));
  std::vector<std::future<void>> others;
  // A thread that the system refuses is deferred, and then finds nothing left to do.
  while (std::ssize(others) + 1 < threads) {
    others.push_back(std::async(std::launch::async | std::launch::deferred, serve));
  }
  serve();
  for (std::future<void>& other : others) other.get();
}

}  // namespace

void Routines::request(const plan::Plan& plan) {
  for_each_kernel(plan, [&](const plan::Kernel& kernel) {
    entry_of_[&kernel] = &entries_.try_emplace(to_string(kernel), Entry{&kernel}).first->second;
  });
}

void Routines::build(const Target& target, const CompileOptions& options) {
  std::vector<Entry*> pending;
  for (auto& [text, entry] : entries_) {
    entry.routine.text = std::make_shared<std::string>(text);
    pending.push_back(&entry);
  }
  share_out(distinct(), options.most_threads, [&](int number) {
    const ForkGuard guard;  // LLVM has locks of its own.
    Entry& entry = *pending[number];
    kernels::Generated generated = kernels::generate(*entry.kernel, target);
    if (options.observer) entry.assembly = generated.module.assembly();
    const jit::Loaded loaded = jit::load(std::move(generated.module));
    entry.routine.code = loaded.code;
    entry.routine.scratch_bytes = generated.scratch_bytes;
    entry.origin = loaded.origin;
  });

  if (!options.observer) return;
  std::string listing;
  for (const auto& [text, entry] : entries_)
    listing += fmt::format("{}\n{}\n", text, entry.assembly);
  options.observer("assembly", listing);
}

runtime::Routine Routines::of(const plan::Kernel& kernel) const {
  return entry_of_.at(&kernel)->routine;
}

int Routines::compiled() const {
  return static_cast<int>(std::ranges::count_if(
      entries_, [](const auto& entry) { return entry.second.origin == jit::Origin::Compiled; }));
}

}  // namespace vitrify
