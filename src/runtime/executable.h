#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "jit/engine.h"
#include "plan/arena.h"

namespace vitrify::runtime {

/// A kernel in machine code.
struct Routine {
  std::shared_ptr<const jit::Code> code;
  Extent scratch_bytes;
  std::shared_ptr<const std::string> text;  ///< The kernel, printed.
};

/// One step of one call, as it was timed.
struct StepTime {
  std::shared_ptr<const std::string> kernel;
  int64_t tasks;
  int64_t multiply_adds;
  double seconds;
  int number;    ///< Of the kernel, as `plan::for_each_kernel` visits them.
  double start;  ///< In seconds, on the steady clock.
};

/// A plan with machine code for its kernels. Any number of threads may run it at once.
class Executable {
 public:
  using Linker = std::function<Routine(const plan::Kernel&)>;

  /// Its kernels are numbered from `first_number` on.
  Executable(const Graph& graph, const plan::Plan& plan, const Linker& link, int first_number = 0);

  /// Throws if the sizes fail a check, or a kernel reports a fault. Adds to `times`, if given.
  void run(std::span<const int64_t> sizes, std::span<const void* const> inputs,
           std::span<void* const> outputs, int threads,
           std::vector<StepTime>* times = nullptr) const;

  int64_t arena_bytes(std::span<const int64_t> sizes) const;

 private:
  struct Step {
    Routine routine;
    Extent tasks;
    Extent multiply_adds;
    std::vector<int> buffers;
    std::vector<int64_t> origins;
    int number;
    std::vector<std::shared_ptr<const Executable>> regions;
  };
  /// All that follows from the sizes. Calls mostly repeat them, so the last one is kept.
  struct Binding;
  /// The steps of one call, with their addresses.
  class Frame;

  std::shared_ptr<const Binding> bind(std::span<const int64_t> sizes) const;

  std::vector<Symbol> symbols_;
  std::map<Extent, std::string> checks_;
  size_t inputs_;
  Shape output_bytes_;
  std::vector<plan::Buffer> buffers_;
  std::vector<plan::Lifetime> lifetimes_;
  std::vector<Step> steps_;
  mutable std::atomic<std::shared_ptr<const Binding>> last_binding_;
};

}  // namespace vitrify::runtime
