#pragma once

#include "graph/graph.h"

/// Shorthands for adding nodes. Each gives back its operand where the node would change nothing.
namespace vitrify::build {

/// A constant of rank 0.
Value constant(Graph& graph, DType dtype, double value);
Value full(Graph& graph, const Shape& shape, Scalar value);

/// Applies any function but the casts, after broadcasting the operands together by NumPy's rule.
Value map(Graph& graph, ElementOp function, Values operands);
/// Applies a function of two operands, of which the second is a number of the first's type.
Value with_number(Graph& graph, ElementOp function, Value value, double number);
Value cast(Graph& graph, Value value, DType dtype);
Value bit_cast(Graph& graph, Value value, DType dtype);

/// The shape to which NumPy's rule broadcasts all of `values`.
Shape common_shape(Graph& graph, const Values& values);
/// Adds leading axes as needed, and repeats axes of size 1.
Value broadcast(Graph& graph, Value value, const Shape& shape);
/// Lays a vector along `axis` of a tensor of the given rank, whose other axes have size 1.
Value along_axis(Graph& graph, Value vector, int axis, int rank);
Value reshape(Graph& graph, Value value, const Shape& shape);
/// Cuts an axis into pieces, and adds an axis after it that runs within one.
Value cut(Graph& graph, Value value, int axis, int64_t piece);
/// Joins an axis with the next.
Value merge(Graph& graph, Value value, int axis);
Value permute(Graph& graph, Value value, const Axes& order);
/// Moves one axis, keeping the order of the others.
Value move_axis(Graph& graph, Value value, int from, int to);
Value slice(Graph& graph, Value value, int axis, const Extent& start, const Extent& length,
            int64_t step = 1);
Value pad(Graph& graph, Value value, const Shape& before, const Shape& after, Scalar fill);
/// Lengthens an axis at its end, to a multiple of `multiple`.
Value pad_to_multiple(Graph& graph, Value value, int axis, int64_t multiple, int64_t fill = 0);
Value concat(Graph& graph, const Values& values, int axis);
/// `value`, with `part` in place of what `slice` would give.
Value update_slice(Graph& graph, Value value, Value part, int axis, const Extent& start,
                   int64_t step = 1);
/// A scatter whose axes start at 0 and step by 1. `operands` are the updates, then the indices.
Value scatter(Graph& graph, Value value, const Axes& from, const Values& operands,
              std::optional<ElementOp> function = std::nullopt);
/// `axes` may come in any order. They stay in the result, with size 1.
Value reduce(Graph& graph, ElementOp function, Value value, Axes axes);

/// 0, 1, ... `rank - 1`.
Axes all_axes(int rank);
/// The permutation that undoes `order`.
Axes inverse(const Axes& order);

}  // namespace vitrify::build
