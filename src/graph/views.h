#pragma once

#include "graph/graph.h"

namespace vitrify {

bool is_view(const Node& node);
/// Whether the view shows each of its operand's elements exactly once.
bool is_rearrangement(const Node& node);
/// Whether the view may show an element more than once.
bool repeats_elements(const Node& node);

/// The index of any element of `shape`: axis i is the variable i.
Shape generic_index(const Shape& shape);
/// Evaluates an expression over a generic index at the given one.
Extent at_index(const Extent& expression, const Shape& index);

/// The element of its operand that the view `node` shows at `index`.
Shape source_index(const Graph& graph, const Node& node, const Shape& index);
/// Where the rearrangement `node` shows its operand's element at `index`.
Shape result_index(const Graph& graph, const Node& node, const Shape& index);

/// The row-major position, in what a chain of views starts from, of the element at a generic index.
Extent element_shown(const Graph& graph, Value value);

/// What a chain of views starts from.
Value without_views(const Graph& graph, Value value);
/// What a chain of broadcasts starts from.
Value without_broadcast(const Graph& graph, Value value);
/// The value of every element, if this is a view of a constant.
std::optional<Scalar> uniform_value(const Graph& graph, Value value);
bool is_all_zeros(const Graph& graph, Value value);
/// Whether this is a cast that loses nothing, to a larger type.
bool is_widening_cast(const Graph& graph, const Node& node);
/// Whether this is a view of a decoded or spread tensor, or of a widening cast.
bool is_stored_narrow(const Graph& graph, Value value);
/// The same views over what the widening casts beneath them read, if there are such casts.
Value as_stored(Graph& graph, Value value);

}  // namespace vitrify
