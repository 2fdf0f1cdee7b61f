#include "plan/panels.h"

#include "graph/build.h"
#include "graph/views.h"

namespace vitrify::plan {
namespace {

/// The same views over what a widening cast beneath them reads, if there is such a cast.
Value as_stored(Graph& graph, Value value) {
  const Node node = graph[value];
  if (is_widening_cast(graph, node)) return node.operands[0];
  return is_view(node) ? graph.add(node.operation, {as_stored(graph, node.operands[0])}) : value;
}

/// The first element of each batch axis along which `value` does not change.
Value without_repeats(Graph& graph, Value value) {
  Shape index = generic_index(graph.shape(value));
  Value source = value;
  for (; is_view(graph[source]); source = graph[source].operands[0]) {
    index = source_index(graph, graph[source], index);
  }
  const Extent element = dot(index, row_major_strides(graph.shape(source)));
  for (int axis = 0; axis < graph.rank(value) - 2; ++axis) {
    const bool has_first = graph.shape(value)[axis].range().low > 0;
    if (has_first && !element.depends_on(axis)) value = build::slice(graph, value, axis, 0, 1);
  }
  return value;
}

}  // namespace

Value pack_panels(Graph& graph, Value matrix, int64_t width) {
  const int last = graph.rank(matrix) - 1;
  Shape batch = graph.shape(matrix);
  batch.resize(last - 1);

  matrix = without_repeats(graph, as_stored(graph, matrix));
  Shape shape = graph.shape(matrix);
  const Extent panels = ceil_div(shape[last], width);
  // The lanes past the last column are computed and never stored, so any finite filler serves.
  if (const Extent filler = panels * width - shape[last]; filler != 0) {
    matrix = graph.add(op::Extend{last, 0, filler}, {matrix});
  }
  shape[last] = panels;
  shape.emplace_back(width);
  const Value cut = build::move_axis(graph, build::reshape(graph, matrix, shape), last, last - 1);
  batch.insert(batch.end(), {panels, shape[last - 1], width});
  return build::broadcast(graph, graph.add(op::Dense{}, {cut}), batch);
}

Value multiply_by_panels(Graph& graph, const Target& target, Value left, Value right) {
  const Value panels = pack_panels(graph, right, target.panel_width(graph.dtype(left)));
  return graph.add(op::PanelMatmul{graph.shape(right).back()}, {left, panels});
}

}  // namespace vitrify::plan
