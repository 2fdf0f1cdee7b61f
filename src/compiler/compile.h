#pragma once

#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "compiler/description.h"
#include "cpu/isa.h"
#include "cuda/arch.h"
#include "cuda/select/contests.h"
#include "graph/graph.h"
#include "runtime/program.h"

namespace vitrify {

struct CompileOptions {
  /// Whether work on weights alone is done once, ahead of the calls.
  bool freeze = true;
  /// How many bytes faster algorithms may add to the prepared weights, if not the default.
  std::optional<int64_t> extra_weight_memory;
  /// Names from `optional_passes`.
  std::vector<std::string> disabled_passes;
  /// If set, gets each stage's IR, the planner's decisions and each kernel's assembly.
  std::function<void(std::string_view stage, const std::string& text)> observer;
  /// If not 0, alternatives for heavy kernels are timed, on this many threads.
  int tuning_threads = 0;
  /// Whether float32 products may use the dot product of bfloat16, if the processor has it.
  bool allow_bfloat16 = false;
  /// Whether attention may round its operands to int8, where that is faster.
  bool quantize_attention = false;
  /// Code is generated on no more threads than this, nor than the process may use.
  int most_threads = std::numeric_limits<int>::max();
  /// Stands for the graph, the target, these options and this build. If it is set, a later process
  /// finds the kernels by it.
  std::optional<Digest> identity;
  /// If set, it chooses between a GPU's kernels and PyTorch's, which the device must then have.
  cuda::Referee referee;
};

struct CompileReport {
  int steps = 0;               ///< Kernels launched in each call.
  int kernels = 0;             ///< Distinct kernels, those that prepare weights included.
  int kernels_emitted = 0;     ///< Those of them for which IR was built.
  int kernels_compiled = 0;    ///< Those of them that no cache held.
  int alternatives_timed = 0;  ///< By tuning, not counting those whose times a cache held.
  int prepared_weights = 0;
  int64_t arena_bytes = 0;  ///< With each symbol at its hint.
  double seconds = 0;
  // Two parts of that time. The rest is planning.
  double rewriting_seconds = 0;
  double generating_seconds = 0;
};

struct Compiled {
  std::shared_ptr<const runtime::Program> program;
  CompileReport report;
  std::shared_ptr<const PlanDescription> description;
};

/// The passes that can be turned off without changing the answers.
std::span<const std::string_view> optional_passes();

/// Turns a graph into machine code for `target`.
Compiled compile(const Graph& graph, const cpu::Target& target, const CompileOptions& options = {});
Compiled compile(const Graph& graph, const cuda::Target& target,
                 const CompileOptions& options = {});

}  // namespace vitrify
