#pragma once

#include <map>

#include "graph/encoded.h"
#include "passes/nan_flags.h"

/// Convolutions in int8. Images have one scale each, or one for all if they were calibrated.
/// Smoothing would do harm: a late channel stands for a kind of object, and is silent until an
/// image shows one.
namespace vitrify::passes {

/// Finds each image's scale in the call.
Value quantize_convolution(Graph& graph, const Operation& convolution, Values operands);

/// The convolutions of one graph whose scales are known. Tensors between them stay bytes.
class CalibratedImages {
 public:
  /// `peaks` has the largest magnitude of each channel. `is_thin` is as in `Layer`.
  Value convolve(Graph& graph, const op::Convolution& convolution, Values operands, Value peaks,
                 bool is_thin);

  /// If this sum adds a rectified tensor to what a convolution made of it, as a residual block
  /// does, the same sum from that tensor's bytes. Its floats then need not be stored.
  std::optional<Value> add_shortcut(Graph& graph, const Values& operands);

 private:
  ImageFlags flags_;
  /// What stands for each tensor that has one scale.
  std::map<Value, Value> rounded_;
};

}  // namespace vitrify::passes
