#include "passes/bit_planes.h"

#include "graph/build.h"

namespace vitrify::passes {
namespace {

using enum ElementOp;

struct Plane {
  int shift;  ///< Of its field within a code.
  int width;

  int runs() const { return 8 / width; }
  int mask() const { return (1 << width) - 1; }
};

std::vector<Plane> planes_of(int bits) {
  std::vector<Plane> planes;
  for (int shift = 0; const int width : {4, 2, 1}) {
    if ((bits & width) == 0) continue;
    planes.push_back({shift, width});
    shift += width;
  }
  return planes;
}

/// Moves one field of each byte, and clears the other bits.
Value move_field(Graph& graph, Value bytes, int mask, int from, int to) {
  if (from > 0) bytes = build::with_number(graph, ShiftRight, bytes, from);
  bytes = build::with_number(graph, And, bytes, mask);
  return to > 0 ? build::with_number(graph, ShiftLeft, bytes, to) : bytes;
}

Value join_fields(Graph& graph, Values fields) {
  for (size_t i = 1; i < fields.size(); ++i)
    fields[0] = build::map(graph, Or, {fields[0], fields[i]});
  return fields[0];
}

}  // namespace

Value pack_planes(Graph& graph, Value codes, int bits) {
  codes = build::reshape(graph, codes, {product(graph.shape(codes))});
  Values parts;
  for (const Plane plane : planes_of(bits)) {
    const Value filled = build::pad_to_multiple(graph, codes, 0, plane.runs());
    const Extent length = floor_div(graph.shape(filled)[0], plane.runs());
    Values fields;
    for (int run = 0; run < plane.runs(); ++run) {
      const Value part = build::slice(graph, filled, 0, length * run, length);
      fields.push_back(move_field(graph, part, plane.mask(), plane.shift, run * plane.width));
    }
    parts.push_back(join_fields(graph, fields));
  }
  return build::concat(graph, parts, 0);
}

Value unpack_planes(Graph& graph, Value bytes, int bits, const Shape& shape) {
  const Extent count = product(shape);
  Values fields;
  Extent start = 0;
  for (const Plane plane : planes_of(bits)) {
    const Extent length = ceil_div(count, plane.runs());
    const Value part = build::slice(graph, bytes, 0, start, length);
    Values runs;
    for (int run = 0; run < plane.runs(); ++run) {
      runs.push_back(move_field(graph, part, plane.mask(), run * plane.width, plane.shift));
    }
    fields.push_back(build::slice(graph, build::concat(graph, runs, 0), 0, 0, count));
    start += length;
  }
  return build::reshape(graph, join_fields(graph, fields), shape);
}

}  // namespace vitrify::passes
