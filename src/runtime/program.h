#pragma once

#include <memory>
#include <span>
#include <vector>

#include "runtime/executable.h"
#include "runtime/weights.h"

namespace vitrify::runtime {

/// From the first byte of a tensor to its last, with each symbol at its hint.
int64_t span_in_bytes(const Graph& graph, Value value, const Shape& strides);

struct Call {
  std::span<const int64_t> sizes;  ///< A value for each of the graph's symbols.
  std::span<const Argument> inputs;
  /// Memory for each output, which overlaps nothing else. One that overwrites an input needs none.
  std::span<void* const> outputs;
};

/// How one prepared weight is made.
struct PreparedWeight {
  Digest transform;  ///< The same in every program that makes the same thing from its sources.
  std::shared_ptr<const Executable> executable;
  std::vector<int> sources;  ///< Positions among the program's inputs.
  int64_t bytes;

  /// `inputs` has the address of each of the program's inputs.
  std::shared_ptr<const Memory> make(Device& device, std::span<const void* const> inputs) const;
};

/// A compiled graph. It is immutable, and any number of threads may run it at once.
class Program {
 public:
  /// `main` takes the inputs of `graph`, then the result of each preparation.
  Program(const Graph& graph, std::shared_ptr<const Executable> main,
          std::vector<PreparedWeight> preparations);

  /// Checks the sizes, prepares the weights that are new or have changed, and runs the steps.
  /// Returns the positions of the inputs from which it prepared something: their owner should call
  /// `forget_weights` before their memory goes.
  std::vector<int> run(Device& device, const Call& call) const;

  /// The positions of all the inputs from which something is prepared.
  std::vector<int> sources() const;
  /// From the first byte of one of those to its last.
  int64_t source_bytes(int position) const { return source_bytes_[position]; }

  // For an owner of the weights, who prepares them itself and need not watch for changes.
  const Executable& main() const { return *main_; }
  const std::vector<PreparedWeight>& preparations() const { return preparations_; }

 private:
  PreparedWeights prepare(Device& device, std::span<const void* const> inputs,
                          std::span<const Argument> states, std::vector<int>& prepared_from) const;

  std::shared_ptr<const Executable> main_;
  std::vector<PreparedWeight> preparations_;
  Digest transforms_;                  ///< Of all the preparations, with their sources.
  std::vector<int64_t> source_bytes_;  ///< What each input spans, if a preparation reads it.
};

}  // namespace vitrify::runtime
