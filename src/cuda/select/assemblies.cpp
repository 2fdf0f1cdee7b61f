#include "cuda/select/assemblies.h"

#include "cuda/select/matrices.h"
#include "graph/build.h"
#include "graph/rewrite.h"
#include "graph/views.h"

namespace vitrify::cuda {
namespace {

/// What a value shows, but for signs and types.
Value origin(const Graph& graph, Value value) {
  while (is_view(graph[value]) || graph[value].is(ElementOp::Cast) ||
         graph[value].is(ElementOp::Neg)) {
    value = graph[value].operands[0];
  }
  return value;
}

/// Then selecting reads no more memory than assembling would.
bool is_two_halves(const Graph& graph, const Values& parts) {
  return parts.size() == 2 && graph.shape(parts[0]) == graph.shape(parts[1]) &&
         origin(graph, parts[0]) == origin(graph, parts[1]);
}

}  // namespace

Value concat_by_selects(Graph& graph, const Values& parts, int axis) {
  Shape shape = graph.shape(parts[0]);
  shape.insert(shape.begin() + axis, 1);
  const Value position = build::along_axis(graph, graph.add(op::Iota{std::ssize(parts)}), axis,
                                           static_cast<int>(shape.size()));
  Value result = build::reshape(graph, parts.back(), shape);
  for (size_t i = parts.size() - 1; i-- > 0;) {
    const Value is_own =
        build::with_number(graph, ElementOp::Equal, position, static_cast<double>(i));
    result = build::map(graph, ElementOp::Select,
                        {is_own, build::reshape(graph, parts[i], shape), result});
  }
  return build::merge(graph, result, axis);
}

Graph lighten_assemblies(const Graph& graph) {
  return Rewriter::run(graph, [&](Rewriter& rewriter, Value value) -> std::optional<Value> {
    const Node& node = graph[value];
    Graph& out = rewriter.graph();
    if (const auto* concat = node.as<op::Concat>(); concat && is_two_halves(graph, node.operands)) {
      return concat_by_selects(out, rewriter.operands(value), concat->axis);
    }
    const auto* pad = node.as<op::Pad>();
    if (pad == nullptr) return std::nullopt;
    const Value narrow = as_stored(out, rewriter(node.operands[0]));
    if (!is_half(out.dtype(narrow)) || !fits_any_float(pad->fill)) return std::nullopt;
    const Scalar fill = Scalar::real(out.dtype(narrow), pad->fill.as_real());
    return build::cast(out, build::pad(out, narrow, pad->before, pad->after, fill),
                       node.type.dtype);
  });
}

}  // namespace vitrify::cuda
