#pragma once

#include "graph/encoded.h"

/// How float32 tensors become codes. For weights, the rules are torchao's.
namespace vitrify::passes {

/// The scale of a slice of zeros. Its reciprocal, and its products with codes, are normal numbers.
inline constexpr double least_scale = 1e-30;

/// The largest magnitude along `axes`, which stay.
Value peak(Graph& graph, Value value, const Axes& axes);

/// The scale at which `format` just reaches `peaks`. It is never zero.
Value scale_for(Graph& graph, Format format, Value peaks);

/// With a scale for each slice along `axes`, and no offset.
Encoded encode_symmetric(Graph& graph, Format format, Value value, const Axes& axes);

/// With a scale for each run of `group` along `axis`. The last run may be short. A format with no
/// negative codes gets an offset too.
Encoded encode_in_groups(Graph& graph, Format format, Value value, int axis, int64_t group);

/// Bytes whose range just reaches `peaks`. They are unsigned, and so twice as fine, if the graph
/// shows that `value` is never negative, as after a ReLU.
Value through_bytes(Graph& graph, Value value, Value peaks);

/// The same as encoding in a small float and decoding, with fewer instructions.
Value round_to(Graph& graph, Format format, Value value, Value scales);

/// The factors of what `round_to` gave.
struct Rounded {
  Value numbers;  ///< Float32s that the format holds exactly.
  Value scales;
};
std::optional<Rounded> as_rounded(Graph& graph, Format format, Value value);

/// The operands of an `op::Spread`.
struct Pruned {
  Value kept;
  Value places;
};

/// Keeps the two largest of every four rows in each column, and of equal ones the first. The rows
/// are a multiple of 4, in any float type.
Pruned prune_two_of_four(Graph& graph, Value weights);

}  // namespace vitrify::passes
