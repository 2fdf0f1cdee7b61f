#pragma once

#include <memory>
#include <optional>
#include <string_view>
#include <tuple>
#include <variant>
#include <vector>

#include "base/dtype.h"
#include "base/extent.h"
#include "graph/elementwise.h"
#include "graph/formats.h"
#include "graph/target_operation.h"

namespace vitrify {

struct Type {
  DType dtype;
  Shape shape;

  int rank() const { return static_cast<int>(shape.size()); }
  auto operator<=>(const Type&) const = default;
};

class Graph;
/// A graph within a node. It has the symbols of the graph around it, and row-major inputs and
/// outputs.
using Region = std::shared_ptr<const Graph>;

using Axes = std::vector<int>;
using Integers = std::vector<int64_t>;

/// The primitives. Each is its attributes and nothing else: types.cpp infers a result's type, and
/// views.cpp says which element a view reads. Axes are never negative, and nothing broadcasts or
/// promotes by itself.
namespace op {

#define VITRIFY_OPERATION(Name, text, ...)                  \
  static constexpr std::string_view name = text;            \
  auto attributes() const { return std::tie(__VA_ARGS__); } \
  auto operator<=>(const Name&) const = default

// Sources.

/// The graph's input at `position`.
struct Input {
  int position;
  Type type;
  VITRIFY_OPERATION(Input, "input", position);
};

/// A scalar, of rank 0.
struct Constant {
  Scalar value;
  VITRIFY_OPERATION(Constant, "constant", value);
};

/// An extent as an int64 of rank 0.
struct Size {
  Extent value;
  VITRIFY_OPERATION(Size, "size", value);
};

/// The int64 vector 0, 1, ... `length - 1`.
struct Iota {
  Extent length;
  VITRIFY_OPERATION(Iota, "iota", length);
};

/// An elementwise operation on operands of one shape, giving `dtype`.
struct Map {
  ElementOp function;
  DType dtype;
  VITRIFY_OPERATION(Map, "map", function);
};

// Views: each element of the result is one element of the only operand.

/// The same elements in row-major order.
struct Reshape {
  Shape shape;
  VITRIFY_OPERATION(Reshape, "reshape", shape);
};

/// Axis i of the result is axis `order[i]` of the operand.
struct Permute {
  Axes order;
  VITRIFY_OPERATION(Permute, "permute", order);
};

/// Repeats axes of size 1. The rank stays.
struct Broadcast {
  Shape shape;
  VITRIFY_OPERATION(Broadcast, "broadcast", shape);
};

/// The `length` elements `start`, `start + step`, ... of an axis. The step may be negative.
struct Slice {
  int axis;
  Extent start;
  Extent length;
  int64_t step = 1;
  VITRIFY_OPERATION(Slice, "slice", axis, start, length, step);
};

/// Lengthens an axis by repeating its first and last elements.
struct Extend {
  int axis;
  Extent before;
  Extent after;
  VITRIFY_OPERATION(Extend, "extend", axis, before, after);
};

/// Sliding windows: `axis` comes to count the windows that fit, and a new last axis runs within
/// one.
struct Unfold {
  int axis;
  Extent size;
  Extent stride = 1;
  int64_t dilation = 1;
  VITRIFY_OPERATION(Unfold, "unfold", axis, size, stride, dilation);
};

// Other movements of data.

/// Surrounds the operand with `fill`. There is one amount for each axis, and none is negative.
struct Pad {
  Shape before;
  Shape after;
  Scalar fill;
  VITRIFY_OPERATION(Pad, "pad", before, after, fill);
};

struct Concat {
  int axis;
  VITRIFY_OPERATION(Concat, "concat", axis);
};

/// Reads operand 0 at indices that come from data. The other operands, one at least, are int64 and
/// have the result's shape. Axis i of operand 0 follows axis `from[i]` of the result, which is no
/// longer than it; where that is `Gather::indexed`, it takes the next index operand. An index
/// outside `[0, size)` raises.
struct Gather {
  static constexpr int indexed = -1;
  Axes from;
  VITRIFY_OPERATION(Gather, "gather", from);
};

/// Operand 0, updated with the elements of operand 1: the converse of `Gather`. Any further
/// operands are int64 indices of the updates' shape. Along axis i, an update lands at `starts[i]`
/// plus `steps[i]` times its own position along axis `from[i]`, which no other axis follows; or,
/// where that is `Gather::indexed`, at the next index, which raises if it is outside `[0, size)`.
/// It replaces what is there or, given a `function`, is folded into it. Updates of one element
/// apply in row-major order.
struct Scatter {
  Axes from;
  Shape starts;
  Integers steps;
  std::optional<ElementOp> function;
  VITRIFY_OPERATION(Scatter, "scatter", from, starts, steps, function);
};

/// The int64 positions along `axis` of its `count` least elements, or greatest if `descending`. NaN
/// is the greatest value.
struct Sort {
  enum class Order : uint8_t {
    Stable,    ///< Sorted, and equal elements keep their order.
    Unstable,  ///< Sorted, with ties broken as `torch.sort` breaks them by default.
    Sorted,    ///< Sorted, with ties broken as `torch.topk` breaks them.
    Any,       ///< As `torch.topk` leaves them when it does not sort.
  };
  int axis;
  Extent count;
  bool descending = false;
  Order order = Order::Stable;
  VITRIFY_OPERATION(Sort, "sort", axis, count, descending, order);
};

// Compressed tensors, which encoded.h builds. A product reads them as they are.

/// The float32 (value of the code - `zero`) * scale + offset. The operands are the codes, the
/// scales and perhaps the offsets, all of one shape. Codes of int8 may also be uint8.
struct Decode {
  Format format;
  int64_t zero = 0;
  VITRIFY_OPERATION(Decode, "decode", format, zero);
};

/// Undoes 2:4 pruning: of every four rows of [batch..., 2 K, N], two hold the elements of operand
/// 0, [batch..., K, N], and the others zeros. Operand 1 holds each element's place among its four,
/// as a uint8 that differs from its partner's.
struct Spread {
  VITRIFY_OPERATION(Spread, "spread", );
};

// Sums and products.

/// Folds `axes` (ascending) with `Add`, `Mul`, `Max` or `Min`. They stay, with size 1.
struct Reduce {
  ElementOp function;
  Axes axes;
  VITRIFY_OPERATION(Reduce, "reduce", function, axes);
};

/// Folds ranges of `axis`, as `Reduce` folds all of it. Element i of the result's axis is of the
/// elements from `operand 1[i]` up to `operand 2[i]`. Those are int64 vectors, and are clamped.
struct ReduceRanges {
  ElementOp function;
  int axis;
  VITRIFY_OPERATION(ReduceRanges, "reduce_ranges", function, axis);
};

/// [batch..., M, K] times [batch..., K, N], plus a bias [N] if there is a third operand.
struct Matmul {
  VITRIFY_OPERATION(Matmul, "matmul", );
};

/// Correlates [batch, C, spatial...] with weights [N, C / groups, taps...], plus a bias [N] if
/// there is a third operand. The input is padded with zeros. Each list has an entry for each
/// spatial axis.
struct Convolution {
  Integers strides;
  Integers dilations;
  Integers before;
  Integers after;
  int64_t groups = 1;
  VITRIFY_OPERATION(Convolution, "convolution", strides, dilations, before, after, groups);
};

/// softmax(scale * Q K^T + bias) V in float32 or float64, for Q [batch..., L, D], K [batch..., S,
/// D], V [batch..., S, E] and, if there is a fourth operand, a bias [batch..., L, S]. If `causal`,
/// query i sees keys 0 to i. A query that sees no key gives zeros.
struct Attention {
  /// Masks are often made of the lowest finite number. A bias up to this hides its key.
  static constexpr double hiding_bias = -1e30;

  Scalar scale;
  bool causal = false;
  /// Whether a query whose scores are all minus infinity gives zeros, and not NaN.
  bool zeros_if_blind = true;
  /// Whether a hiding bias replaces its score, even a NaN, as `masked_fill` does.
  bool bias_hides = false;
  VITRIFY_OPERATION(Attention, "attention", scale, causal, zeros_if_blind, bias_hides);
};

// Control flow, which regions.h builds. A branch or a loop has no value but its items.

/// Stands for a carried value while a loop's body is being built.
struct Parameter {
  int id;
  Type type;
  VITRIFY_OPERATION(Parameter, "parameter", id);
};

/// Runs one side on all the operands but the first, which is a bool of rank 0.
struct Branch {
  Region then;
  Region otherwise;
  VITRIFY_OPERATION(Branch, "branch", then, otherwise);
};

/// Runs `body` on the operands for as long as the first, a bool of rank 0, is true. The leading
/// operands are carried: output i of the body overwrites its input i, and ends as item i.
struct Loop {
  Region body;
  VITRIFY_OPERATION(Loop, "loop", body);
};

/// One result of a branch or a loop.
struct Item {
  int position;
  VITRIFY_OPERATION(Item, "item", position);
};

// What the planner adds for one target. These are never saved.

/// The operand, held in memory in row-major order.
struct Materialize {
  /// Whether hoisting stops here, so that each call reads this and not what is made of it.
  bool is_final = false;
  VITRIFY_OPERATION(Materialize, "materialize", is_final);
};

/// An operation that one target defines, such as a product on weights in its own packing.
struct Target {
  TargetOperationPointer definition;
  VITRIFY_OPERATION(Target, "target", definition);
};

#undef VITRIFY_OPERATION

}  // namespace op

using Operation =
    std::variant<op::Input, op::Constant, op::Size, op::Iota, op::Map, op::Reshape, op::Permute,
                 op::Broadcast, op::Slice, op::Extend, op::Unfold, op::Pad, op::Concat, op::Gather,
                 op::Scatter, op::Sort, op::Decode, op::Spread, op::Reduce, op::ReduceRanges,
                 op::Matmul, op::Convolution, op::Attention, op::Parameter, op::Branch, op::Loop,
                 op::Item, op::Materialize, op::Target>;

std::string_view name(const Operation& operation);

}  // namespace vitrify
