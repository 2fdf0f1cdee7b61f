#include "graph/regions.h"

#include <algorithm>

#include "base/error.h"
#include "graph/analysis.h"
#include "graph/rewrite.h"
#include "graph/views.h"

namespace vitrify {

std::vector<Region> regions_of(const Node& node) {
  if (const auto* branch = node.as<op::Branch>()) return {branch->then, branch->otherwise};
  if (const auto* loop = node.as<op::Loop>()) return {loop->body};
  return {};
}

std::optional<Extent> trip_count(const Graph& graph, const Node& loop) {
  const auto number = [](const Graph& owner, Value value) -> std::optional<Extent> {
    const Node& node = owner[without_views(owner, value)];
    if (const auto* size = node.as<op::Size>()) return size->value;
    const auto* constant = node.as<op::Constant>();
    if (constant == nullptr || node.type.dtype != DType::I64) return std::nullopt;
    return constant->value.as_integer();
  };
  const Graph& body = *std::get<op::Loop>(loop.operation).body;
  if (body.outputs().size() < 2) return std::nullopt;
  const Node& starts = graph[loop.operands[0]];
  const Node& goes_on = body[body.outputs()[0].value];
  const Value next = body.outputs()[1].value;
  if (!starts.is(ElementOp::Less) || !goes_on.is(ElementOp::Less) ||
      !body[next].is(ElementOp::Add)) {
    return std::nullopt;
  }
  std::optional<Extent> end = number(graph, starts.operands[1]);
  const bool counts =
      number(graph, loop.operands[1]) == 0 && number(graph, starts.operands[0]) == 0 &&
      goes_on.operands[0] == next && number(body, goes_on.operands[1]) == end &&
      body[next].operands[0] == body.inputs()[1].value && number(body, body[next].operands[1]) == 1;
  return counts ? end : std::nullopt;
}

namespace build {
namespace {

/// The values at which the search from `results` for what is computed inside a region stops. Views
/// and constants are taken anew inside, where they cost nothing.
Values find_captures(const Graph& graph, const Values& results, Values operands) {
  for (Value& operand : operands) operand = without_views(graph, operand);
  const auto is_outside = [&](Value value) {
    const Node& node = graph[value];
    return node.is<op::Input, op::Parameter>() ||
           (!node.operands.empty() && std::ranges::count(operands, value) > 0);
  };
  Values found = ancestors(graph, results, is_outside);
  std::erase_if(found, std::not_fn(is_outside));
  return found;
}

Region outline(const Graph& graph, const Values& inputs, const Values& results, bool overwrites) {
  Graph region = graph.with_same_sizes();
  std::map<Value, Value> copies;
  for (const Value input : inputs) {
    copies[input] = region.add_input(graph[input].type, row_major_strides(graph.shape(input)));
  }
  for (int position = 0; const Value result : copy_nodes(region, graph, results, copies)) {
    if (overwrites) {
      region.add_update(result, position++);
    } else {
      region.add_output(result, row_major_strides(region.shape(result)));
    }
  }
  return std::make_shared<const Graph>(std::move(region));
}

Values items(Graph& graph, Value control, size_t count) {
  Values all;
  while (all.size() < count) {
    all.push_back(graph.add(op::Item{static_cast<int>(all.size())}, {control}));
  }
  return all;
}

Values joined(Values first, const Values& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

}  // namespace

Values branch(Graph& graph, Value condition, const Values& operands, const Values& then,
              const Values& otherwise) {
  const Values captures = find_captures(graph, joined(then, otherwise), operands);
  const op::Branch both{outline(graph, captures, then, false),
                        outline(graph, captures, otherwise, false)};
  return items(graph, graph.add(both, joined({condition}, captures)), then.size());
}

Value parameter(Graph& graph, Type type) {
  return graph.add(op::Parameter{graph.size(), std::move(type)});
}

Values loop(Graph& graph, const Values& parameters, const Values& initial, const Values& operands,
            const Values& next) {
  require(initial.size() == parameters.size() && next.size() == parameters.size(),
          "each carried value needs its first value and its next");
  Values captures = find_captures(graph, next, operands);
  std::erase_if(captures, [&](Value value) { return std::ranges::count(parameters, value) > 0; });
  const op::Loop whole{outline(graph, joined(parameters, captures), next, true)};
  return items(graph, graph.add(whole, joined(initial, captures)), next.size());
}

}  // namespace build
}  // namespace vitrify
