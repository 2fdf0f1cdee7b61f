#pragma once

#include <optional>

#include "graph/graph.h"

/// Tensors that are held as codes: making them, and recognising them behind views.
namespace vitrify {

constexpr int single_fraction_bits = 23;

/// The parts of an `op::Decode`. All have one shape.
struct Encoded {
  Format format;
  Value codes;
  Value scales;
  std::optional<Value> offsets;
  int64_t zero = 0;
};

namespace build {

/// The code nearest to each float32, with ties to even. What is out of range saturates.
Value encode(Graph& graph, Format format, Value value);
/// The scales and offsets are broadcast to the shape of the codes.
Value decode(Graph& graph, const Encoded& encoded);
/// A view that repeats each element along `axis` `group` times, and is cut to `length`.
Value repeat_in_groups(Graph& graph, Value value, int axis, int64_t group, const Extent& length);

}  // namespace build

/// The parts of `value`, if it is a decoded tensor or a view of one.
std::optional<Encoded> as_encoded(Graph& graph, Value value);

/// The length of the runs along `axis` within which a view shows one element, or 0 if the whole
/// axis is one run.
int64_t group_along(const Graph& graph, Value value, int axis);
/// The same for the scales and offsets together.
int64_t group_along(const Graph& graph, const Encoded& encoded, int axis);

/// A view without its repeats: the first element of each axis along which it does not change, and
/// of each run of `group` along `axis` otherwise.
Value one_per_group(Graph& graph, Value value, int axis, int64_t group);

}  // namespace vitrify
