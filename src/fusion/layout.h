#pragma once

#include "fusion/groups.h"

/// A new tensor is laid out as the largest one that it is computed from. So the channels-last order
/// that a convolution gives spreads through the graph, and no operation has a second form for it.
namespace vitrify::fusion {

/// The axes of `shape` from outermost to innermost, for a tensor at `offset`.
Axes order_of(const Graph& graph, const Shape& shape, const Extent& offset);

/// The order in which to walk `value`, so that the largest tensor that it reads is read in
/// sequence.
Axes inherited_order(const Graph& graph, const Groups& groups, Value value);

/// The offset of an element of `shape`, if its axes lie in `order` with no gaps.
Extent dense_offset(const Shape& shape, const Axes& order);

}  // namespace vitrify::fusion
