#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "base/dtype.h"

namespace vitrify::codegen {

/// What LLVM and the builder need to know of whatever will run a kernel.
struct Machine {
  enum class MaskedMoves : uint8_t {
    None,
    LoadsOfWords,  ///< Only loads of elements of 32 bits or more are fast.
    All,
  };

  std::string_view name;
  std::string_view triple;
  std::string_view llvm_cpu;
  std::string_view llvm_features;
  bool has_fma;
  /// Whether a float that is out of an integer's range converts to the nearest end of it.
  bool saturates;
  MaskedMoves masked_moves = MaskedMoves::None;
  /// Of indices, sizes and the counters of loops.
  DType index_dtype = DType::I64;
  bool is_host = false;  ///< Whether this processor can run it.
  /// If given, these replace the directives with which PTX starts. Inline instructions may then be
  /// newer than any that this LLVM knows.
  std::string directives;
  /// Whether what a kernel only reads may still change after it has started, until it waits.
  bool starts_early = false;
};

/// One kernel as LLVM IR. Modules share nothing, so different threads may work on different ones.
class Module {
 public:
  struct State;  ///< LLVM's side, for the files of this folder.
  explicit Module(std::unique_ptr<State> state);
  Module(Module&&) noexcept;
  Module& operator=(Module&&) noexcept;
  ~Module();

  const Machine& machine() const;
  std::string llvm_ir() const;
  /// The assembly that the kernel compiles to. The target need not be the host.
  std::string assembly() const;

  State& state() const { return *state_; }

 private:
  std::unique_ptr<State> state_;
};

}  // namespace vitrify::codegen
