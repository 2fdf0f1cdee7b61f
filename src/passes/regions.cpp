#include "passes/regions.h"

#include <algorithm>

#include "graph/analysis.h"
#include "graph/regions.h"
#include "graph/rewrite.h"

namespace vitrify::passes {
namespace {

/// A region, with the outer graph's value for each of its inputs.
struct Applied {
  Graph region;
  Values operands;
};

Graph with_weights(const Graph& outer, const Graph& source, const std::vector<bool>& is_weight) {
  Graph region = outer.with_same_sizes();
  std::map<Value, Value> inputs;
  for (size_t i = 0; const Input& input : source.inputs()) {
    inputs[input.value] = region.add_input(source[input.value].type, input.strides, is_weight[i++]);
  }
  return with_copy_of(std::move(region), source, inputs);
}

Applied lift_transforms(Graph& outer, const Hoisted& hoisted, Values operands) {
  for (const auto& [transform, sources] : hoisted.transforms) {
    std::map<Value, Value> inputs;
    for (size_t i = 0; const int source : sources)
      inputs[transform.inputs()[i++].value] = operands[source];
    operands.push_back(copy_nodes(outer, transform, output_values(transform), inputs).front());
  }
  return {hoisted.graph, operands};
}

/// Gives all `sides` the same inputs: the `carried` ones, then those that any of them still reads.
/// Adds the values for the latter to `operands`, which holds those for the former.
std::vector<Region> share_operands(const Graph& outer, const std::vector<Applied>& sides,
                                   Values& operands) {
  const auto carried = std::ssize(operands);
  const auto position_of = [&](Value operand) {
    return std::find(operands.begin() + carried, operands.end(), operand) - operands.begin();
  };
  for (const auto& [region, values] : sides) {
    const PerValue<Uses> uses = find_uses(region);
    for (auto i = carried; i < std::ssize(values); ++i) {
      const bool is_new = position_of(values[i]) == std::ssize(operands);
      if (is_new && uses[region.inputs()[i].value].count() > 0) operands.push_back(values[i]);
    }
  }
  std::vector<Region> regions;
  for (const auto& [source, values] : sides) {
    Graph region = source.with_same_sizes();
    for (const Value operand : operands) {
      region.add_input(outer[operand].type, row_major_strides(outer.shape(operand)));
    }
    std::map<Value, Value> inputs;
    for (ptrdiff_t i = 0; i < std::ssize(values); ++i) {
      const ptrdiff_t position = i < carried ? i : position_of(values[i]);
      if (position < std::ssize(operands))
        inputs[source.inputs()[i].value] = region.inputs()[position].value;
    }
    regions.push_back(
        std::make_shared<const Graph>(with_copy_of(std::move(region), source, inputs)));
  }
  return regions;
}

}  // namespace

bool has_regions(const Graph& graph) {
  return std::ranges::any_of(graph.values(),
                             [&](Value value) { return graph[value].is<op::Branch, op::Loop>(); });
}

Graph optimize_regions(const Graph& graph, bool freeze,
                       const std::function<Hoisted(const Graph&)>& optimize) {
  const PerValue<bool> frozen = find_frozen(graph);
  return Rewriter::run(graph, [&](Rewriter& rewriter, Value value) -> std::optional<Value> {
    const Node& node = graph[value];
    const auto* loop = node.as<op::Loop>();
    if (loop == nullptr && !node.is<op::Branch>()) return std::nullopt;
    const size_t carried = loop != nullptr ? loop->body->outputs().size() : 0;
    Values given;
    std::vector<bool> is_weight;
    for (const Value operand : std::span(node.operands).subspan(loop != nullptr ? 0 : 1)) {
      is_weight.push_back(loop != nullptr ? given.size() >= carried : freeze && frozen[operand]);
      given.push_back(rewriter(operand));
    }
    Graph& out = rewriter.graph();
    std::vector<Applied> sides;
    for (const Region& region : regions_of(node)) {
      sides.push_back(
          lift_transforms(out, optimize(with_weights(graph, *region, is_weight)), given));
    }
    given.resize(carried);
    const std::vector<Region> regions = share_operands(out, sides, given);
    if (loop != nullptr) return out.add(op::Loop{regions[0]}, given);
    given.insert(given.begin(), rewriter(node.operands[0]));
    return out.add(op::Branch{regions[0], regions[1]}, given);
  });
}

}  // namespace vitrify::passes
