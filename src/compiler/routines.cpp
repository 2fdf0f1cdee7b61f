#include "compiler/routines.h"

#include <fmt/core.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <future>

#include "kernels/generate.h"

namespace vitrify {
namespace {

/// Beyond this, more threads only add LLVM's memory.
constexpr int most_threads = 16;

int usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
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
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < pending.size(); i = next++) {
      Entry& entry = *pending[i];
      kernels::Generated generated = kernels::generate(*entry.kernel, target);
      if (options.observer) entry.assembly = generated.module.assembly();
      const jit::Loaded loaded = jit::load(std::move(generated.module));
      entry.routine.code = loaded.code;
      entry.routine.scratch_bytes = generated.scratch_bytes;
      entry.origin = loaded.origin;
    }
  };
  std::vector<std::future<void>> others;
  for (int i = 1; i < std::min({usable_cores(), most_threads, distinct()}); ++i) {
    others.push_back(std::async(std::launch::async, work));
  }
  work();
  for (std::future<void>& other : others) other.get();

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
