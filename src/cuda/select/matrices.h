#pragma once

#include "cuda/select/operations.h"
#include "graph/analysis.h"

/// Gets the operands of a product ready: narrow, and in whole chunks.
namespace vitrify::cuda {

/// With its last two axes swapped.
Value transposed(Graph& graph, Value matrix);

/// Whether a float is zero or infinite, which every type of float holds.
bool fits_any_float(const Scalar& number);

/// `value` in `half`, if it only shows or moves what that type holds exactly.
std::optional<Value> narrowed(Graph& graph, Value value, DType half);

/// A product's operands in the narrowest type that its kernel has and that loses nothing.
Values as_multiplied(Graph& graph, Values operands);

/// Pads the last axis with zeros.
Value in_whole_chunks(Graph& graph, Value value);

/// Adds the elements of the first axis in order, and drops it. That is elementwise work, which
/// fuses into a norm that follows as a reduction could not.
Value add_parts(Graph& graph, Value parts);

/// The state of selection for one graph that is being built.
class Selection {
 public:
  explicit Selection(const Target& target) : target_(target) {}

  const Target& target() const { return target_; }
  /// Whether a value will be hoisted, or is a weight or a constant.
  bool is_from_weights(const Graph& graph, Value value);
  /// Fusion lays out an activation as its reader needs it, but a weight must be asked for here.
  Value as_matrix(Graph& graph, Value matrix);

 private:
  const Target& target_;
  std::vector<bool> from_weights_;
};

}  // namespace vitrify::cuda
