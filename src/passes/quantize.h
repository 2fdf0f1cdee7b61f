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
};

/// Encodes the weights of each layer, and its activations if the scheme says so. The encoding is
/// ordinary work on the graph, which hoisting later does once.
///
/// For each layer with a static scheme, in order, the result has one more input: a frozen float32
/// vector of the largest magnitude that each channel of its activations had in the calibration.
Graph quantize(const Graph& graph, const Layers& layers, std::span<const Choice> choices);

/// Adds two outputs for each layer that is not nested: that vector, and the number of elements that
/// each channel has.
Graph observe(const Graph& graph, const Layers& layers);

/// A graph with the same inputs and one output: a bool for each layer, which says whether 2:4
/// pruning would change its weights.
Graph check_pruning(const Graph& graph, const Layers& layers);

}  // namespace vitrify::passes
