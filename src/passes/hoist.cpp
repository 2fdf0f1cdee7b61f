#include "passes/hoist.h"

#include <algorithm>
#include <map>

#include "graph/analysis.h"
#include "graph/rewrite.h"
#include "graph/views.h"

namespace vitrify::passes {
namespace {

bool is_enlarged(const Graph& graph, const Node& node) {
  return node.is<op::Map>() && std::ranges::all_of(node.operands, [&](Value operand) {
           return without_broadcast(graph, operand) != operand;
         });
}

WeightTransform extract_transform(const Graph& graph, Value root) {
  WeightTransform transform;
  std::map<Value, Value> copies;
  for (const Value value : ancestors(graph, {root})) {
    const Node& node = graph[value];
    if (const auto* source = node.as<op::Input>()) {
      transform.sources.push_back(source->position);
      copies[value] =
          transform.graph.add_input(node.type, graph.inputs()[source->position].strides);
    }
  }
  transform.graph.add_output(copy_nodes(transform.graph, graph, {root}, copies).front(),
                             row_major_strides(graph.shape(root)));
  return transform;
}

}  // namespace

PerValue<bool> find_preparable(const Graph& graph, bool may_not_run) {
  PerValue<bool> frozen = find_frozen(graph);
  PerValue<bool> from_weight(graph);
  PerValue<bool> preparable(graph);
  for (const Value value : graph.values()) {
    const Node& node = graph[value];
    frozen[value] = frozen[value] && !(may_not_run && may_raise(node)) &&
                    std::ranges::all_of(node.operands, [&](Value operand) -> bool {
                      return frozen[operand] && !stops_hoisting(graph[operand]);
                    });
    if (!frozen[value]) continue;
    from_weight[value] =
        node.is<op::Input>() || std::ranges::any_of(node.operands, [&](Value operand) -> bool {
          return from_weight[operand];
        });
    preparable[value] = from_weight[value] && !node.is<op::Input>() && !is_view(node) &&
                        !is_widening_cast(graph, node) && !is_enlarged(graph, node);
  }
  return preparable;
}

Hoisted hoist(const Graph& graph, bool may_not_run) {
  return hoist(graph, find_preparable(graph, may_not_run));
}

Hoisted hoist(const Graph& graph, const PerValue<bool>& preparable) {
  PerValue<bool> needed(graph);
  for (const Value value :
       ancestors(graph, output_values(graph), [&](Value v) -> bool { return preparable[v]; })) {
    needed[value] = true;
  }

  std::vector<WeightTransform> transforms;
  Graph rest = Rewriter::run(graph, [&](Rewriter& rewriter, Value value) -> std::optional<Value> {
    if (!needed[value] || !preparable[value]) return std::nullopt;
    transforms.push_back(extract_transform(graph, value));
    const Type& type = graph[value].type;
    return rewriter.graph().add_input(type, row_major_strides(type.shape), /*is_weight=*/true);
  });
  return {std::move(rest), std::move(transforms)};
}

}  // namespace vitrify::passes
