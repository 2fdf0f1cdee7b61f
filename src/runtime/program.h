#pragma once

#include <memory>
#include <span>
#include <vector>

#include "runtime/executable.h"
#include "runtime/weights.h"

namespace vitrify::runtime {

/// From the first byte of a tensor to its last, with each symbol at its hint.
int64_t span_in_bytes(const Graph& graph, Value value, const Shape& strides);

/// One input of a call, laid out as the graph declared it.
struct Argument {
  const void* data;
  /// For a weight, a counter that its owner moves on when it writes to it; 0 if it keeps none.
  uint64_t version = 0;
};

struct Call {
  std::span<const int64_t> sizes;  ///< A value for each of the graph's symbols.
  std::span<const Argument> inputs;
  /// Memory for each output, which overlaps nothing else. One that overwrites an input needs none.
  std::span<void* const> outputs;
  int threads = 1;
  std::vector<StepTime>* times = nullptr;  ///< If set, gets an entry for each step.
};

/// How one prepared weight is made.
struct Preparation {
  Digest recipe;  ///< The same in every program that makes the same thing from its sources.
  std::shared_ptr<const Executable> executable;
  std::vector<int> sources;  ///< Positions among the program's inputs.
  int64_t bytes;

  /// `inputs` has the address of each of the program's inputs.
  std::shared_ptr<const Block> make(std::span<const void* const> inputs, int threads) const;
};

/// A compiled graph. It is immutable, and any number of threads may run it at once.
class Program {
 public:
  /// `main` takes the inputs of `graph`, then the result of each preparation.
  Program(const Graph& graph, std::shared_ptr<const Executable> main,
          std::vector<Preparation> preparations);

  /// Checks the sizes, prepares the weights that are new or have changed, and runs the steps.
  /// Returns the positions of the inputs from which it prepared something: their owner should call
  /// `forget_weights` before their memory goes.
  std::vector<int> run(const Call& call) const;

  /// The positions of all the inputs from which something is prepared.
  std::vector<int> sources() const;

  // For an owner of the weights, who prepares them itself and need not watch for changes.
  const Executable& main() const { return *main_; }
  const std::vector<Preparation>& preparations() const { return preparations_; }

 private:
  /// All that is known of a weight without reading the whole of it.
  struct State {
    const void* data = nullptr;
    uint64_t version = 0;
    uint64_t fingerprint = 0;
  };

  std::vector<State> read_states(const Call& call) const;
  WeightSet prepare(std::span<const void* const> inputs, std::span<const State> states, int threads,
                    std::vector<int>& prepared_from) const;

  std::shared_ptr<const Executable> main_;
  std::vector<Preparation> preparations_;
  Digest recipes_;                     ///< Of all the preparations, with their sources.
  std::vector<int64_t> source_bytes_;  ///< What each input spans, if a preparation reads it.
};

}  // namespace vitrify::runtime
