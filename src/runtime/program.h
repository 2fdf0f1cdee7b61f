#pragma once

#include <memory>
#include <span>
#include <vector>

#include "base/hash.h"
#include "jit/engine.h"

namespace vitrify::runtime {

/// One input of a call, laid out as the graph declared it.
struct Argument {
  const void* data;
  /// For a weight, a counter that its owner moves on when it writes to it; 0 if it keeps none.
  uint64_t version = 0;
};

struct Call {
  std::span<const int64_t> sizes;  ///< A value for each of the graph's symbols.
  std::span<const Argument> inputs;
  std::span<void* const> outputs;  ///< Memory for each output, which overlaps nothing else.
  int threads = 1;
};

/// A compiled graph. It is immutable, and any number of threads may run it at once.
class Program {
 public:
  /// Checks the sizes, prepares the weights that are new or have changed, and runs the steps.
  /// Returns the positions of the inputs from which it prepared something: their owner should call
  /// `forget_weights` before their memory goes.
  std::vector<int> run(const Call& call) const;
};

/// Drops what was prepared from weights that start in `[begin, begin + bytes)`.
void forget_weights(const void* begin, size_t bytes);

/// The memory that prepared weights take, in the whole process.
size_t prepared_bytes();

}  // namespace vitrify::runtime
