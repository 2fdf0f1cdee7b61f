#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "target/target.h"

namespace vitrify::jit {

/// Bits of the error word, by which a kernel reports what would raise in PyTorch.
enum class Fault : uint32_t { IndexRange = 1, DivisionByZero = 2 };

/// Runs one task of a kernel. `scratch` is the calling thread's own, aligned to a cache line.
/// `faults` is shared by all threads, and kernels set its bits atomically.
using KernelFunction = void (*)(void* const* buffers, const int64_t* sizes, int64_t task,
                                void* scratch, uint32_t* faults);

/// One kernel as LLVM IR. Modules share nothing, so different threads may work on different ones.
class Module {
 public:
  struct State;  ///< LLVM's side, for the files of this folder.
  explicit Module(std::unique_ptr<State> state);
  Module(Module&&) noexcept;
  Module& operator=(Module&&) noexcept;
  ~Module();

  const Isa& isa() const;
  std::string llvm_ir() const;
  /// The assembly that the kernel compiles to. The target need not be the host.
  std::string assembly() const;

  State& state() const { return *state_; }

 private:
  std::unique_ptr<State> state_;
};

}  // namespace vitrify::jit
