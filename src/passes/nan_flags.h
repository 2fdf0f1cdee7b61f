#pragma once

#include <map>
#include <optional>

#include "graph/graph.h"

namespace vitrify::passes {

/// Codes have no NaN, and a calibrated scale cannot take one on as a measured scale does. A *flag*
/// is a factor that puts it back: NaN if a row or an image held one, and otherwise 1.
Value nan_flag(Graph& graph, Value value, const Axes& axes);

/// The flags of images. Looking for a NaN costs a pass over the activations, which is saved where
/// one could only have come from an earlier convolution.
class ImageFlags {
 public:
  /// Of shape [batch, 1, ...].
  Value of(Graph& graph, Value images);
  /// Notes that an image holds a NaN only where `flag` is one.
  void note(Value images, Value flag) { flags_.emplace(images, flag); }

 private:
  std::optional<Value> inherited(Graph& graph, Value images) const;

  std::map<Value, Value> flags_;
};

}  // namespace vitrify::passes
