#pragma once

#include <optional>

#include "graph/graph.h"

/// A few channels of a transformer's activations are hundreds of times as large as the others.
/// They stretch every scale, and magnify the errors of the weights that they meet.
namespace vitrify::passes {

/// How many channels `set_apart` takes.
inline constexpr int64_t outlier_count = 16;

/// The magnitude, as a vector, of the weights by which the last axis of `value` was multiplied, if
/// it comes from a norm's gain.
std::optional<Value> gain_of(Graph& graph, Value value);

struct Outliers {
  /// Their share of the product, in float32.
  Value product;
  /// A vector that is 0 for them, and 1 for the other channels.
  Value mask;
};

/// Takes the channels of the greatest `importance`, a frozen vector, out of [M, K] times [K, N].
Outliers set_apart(Graph& graph, Value left, Value right, Value importance);

/// What one code is worth in each channel, given the largest activation and the largest weight that
/// the channel has. As in SmoothQuant, the caller moves these factors into the weights, so that the
/// two sides share the burden of a large channel.
Value smoothed_scales(Graph& graph, Value activations, Value weights);

}  // namespace vitrify::passes
