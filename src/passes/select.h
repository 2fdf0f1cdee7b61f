#pragma once

#include <functional>
#include <optional>

#include "graph/graph.h"

/// What the targets share in choosing how to compute the heavy operations.
namespace vitrify::passes {

/// Gives a target's form of the node `old`, on new operands, or nothing to keep it.
using Selector = std::function<std::optional<Value>(Graph&, Value old, const Values& operands)>;

/// Has `select` rewrite each reduction, attention, matmul and convolution that has something to
/// sum. It leaves out the bias of the last two, which is added here. No empty value is left.
Graph select_algorithms(const Graph& graph, const Selector& select);

/// Reduces in two steps where there are fewer than `enough_results`, and each can have `wanted`
/// parts of `least_part` elements. The cut depends on the shape alone, so the number of threads
/// cannot change the answer.
std::optional<Value> reduce_in_parts(Graph& graph, const op::Reduce& reduce, Value operand,
                                     int64_t enough_results, int64_t wanted, int64_t least_part);

/// The first element of each batch axis along which `value` does not change.
Value without_repeats(Graph& graph, Value value);

/// The view [batch, positions..., taps..., channels] of a padded channels-last input.
Value windows_of(Graph& graph, const op::Convolution& convolution, Value input,
                 const Shape& weights);

/// The weights that attention gives its values, from the products of its queries and keys.
Value attention_weights(Graph& graph, const op::Attention& attention, const Values& operands,
                        Value scores);

/// Attention as three reductions over rows.
Value attend_row_by_row(Graph& graph, const op::Attention& attention, const Values& operands);

}  // namespace vitrify::passes
