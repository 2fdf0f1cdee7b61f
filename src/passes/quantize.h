#pragma once

#include <span>

#include "passes/layers.h"
#include "passes/schemes.h"

namespace vitrify::passes {

/// What to do to one layer.
struct Choice {
  const Scheme* scheme = nullptr;
  /// Whether to keep two of every four weights along the depth.
  bool sparse = false;
  /// Whether calibration has found better codes than the nearest. Only for weights in groups.
  bool is_adjusted = false;
  /// Whether `int8dq` gives each token one scale, and not one for each group of its channels.
  bool scales_whole_tokens = false;
};

/// Encodes the weights of each layer, and its activations if the scheme says so. The encoding is
/// ordinary work on the graph, which hoisting later does once.
///
/// For each layer with a static scheme, in order, the result has one more input: a frozen float32
/// vector of the largest magnitude that each channel of its activations had in the calibration. For
/// each that `is_adjusted`, it is a frozen int8 matrix to add to the codes.
Graph quantize(const Graph& graph, const Layers& layers, std::span<const Choice> choices);

/// Adds two outputs for each layer that can be observed: that vector, and the number of elements
/// that each channel has. `with_activations` adds a third for each that can be adjusted, and is
/// the first of its family: its left side, as a matrix.
Graph observe(const Graph& graph, const Layers& layers, bool with_activations = false);

/// A graph with the same inputs, whose outputs say how `scheme` rounds a layer's weights: the
/// codes; their errors and their scales, each of the same shape; and a vector that is 0 for the
/// channels that stay in float. Errors are in units of the scale.
Graph describe_rounding(const Graph& graph, const Layers& layers, int layer, const Scheme& scheme);

/// A graph with the same inputs and one output: a bool for each layer, which says whether 2:4
/// pruning would change its weights.
Graph check_pruning(const Graph& graph, const Layers& layers);

}  // namespace vitrify::passes
