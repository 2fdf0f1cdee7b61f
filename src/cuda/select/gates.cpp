#include "cuda/select/gates.h"

#include <algorithm>
#include <array>
#include <utility>

#include "graph/analysis.h"
#include "graph/build.h"
#include "graph/rewrite.h"
#include "graph/views.h"

namespace vitrify::cuda {
namespace {

/// More than any activation takes, and a bound on the search.
constexpr size_t most_steps = 32;

/// The one value, other than a constant, from which elementwise work computes `root`.
std::optional<Value> only_source(const Graph& graph, Value root) {
  std::set<Value> seen;
  std::optional<Value> source;
  for (Values pending{root}; !pending.empty() && seen.size() < most_steps;) {
    const Value value = pending.back();
    pending.pop_back();
    if (seen.insert(value).second && !uniform_value(graph, value)) {
      if (graph[value].is<op::Map>()) {
        // It will be applied to the other half too.
        if (may_raise(graph[value])) return std::nullopt;
        std::ranges::copy(graph[value].operands, std::back_inserter(pending));
      } else if (std::exchange(source, value)) {
        return std::nullopt;
      }
    }
    if (pending.empty()) return source;
  }
  return std::nullopt;
}

/// The layer whose result `value` only shows or rounds.
std::optional<Value> layer_under(const Graph& graph, Value value) {
  while (is_rearrangement(graph[value]) || graph[value].is(ElementOp::Cast))
    value = graph[value].operands[0];
  return graph[value].is<op::Matmul>() && graph.rank(value) == 2 ? std::optional(value)
                                                                 : std::nullopt;
}

/// The same elementwise work, on `source` in place of its own.
Value redo(Graph& out, const Graph& old, Value value, Value source) {
  if (const std::optional<Scalar> number = uniform_value(old, value))
    return build::full(out, out.shape(source), *number);
  if (!old[value].is<op::Map>()) return source;
  Values operands;
  for (const Value operand : old[value].operands)
    operands.push_back(redo(out, old, operand, source));
  return out.add(old[value].operation, operands);
}

std::optional<Value> fold_gate(const Graph& graph, Rewriter& rewriter, Value value) {
  const Node& node = graph[value];
  if (!node.is(ElementOp::Mul) || node.type.dtype != DType::F32 || node.type.rank() < 2)
    return std::nullopt;
  const Extent columns = node.type.shape.back();
  std::array<std::optional<Value>, 2> factors;  // By half.
  std::set<Value> wholes;
  for (const Value operand : node.operands) {
    const std::optional<Value> source = only_source(graph, operand);
    const auto* slice = source ? graph[*source].as<op::Slice>() : nullptr;
    for (const int half : {0, 1}) {
      if (slice == nullptr || *slice != op::Slice{node.type.rank() - 1, columns * half, columns})
        continue;
      factors[half] = operand;
      wholes.insert(graph[*source].operands[0]);
    }
  }
  if (!factors[0] || !factors[1] || wholes.size() > 1) return std::nullopt;
  const Value whole = *wholes.begin();
  const std::optional<Value> layer = layer_under(graph, whole);
  if (!layer || graph.shape(*layer)[1] != columns * 2 || graph.shape(whole).back() != columns * 2)
    return std::nullopt;

  Graph& out = rewriter.graph();
  const Value pairs = build::move_axis(
      out, build::reshape(out, rewriter(whole), {graph.shape(*layer)[0], 2, columns}), 1, 0);
  const Value is_first = build::with_number(out, ElementOp::Equal,
                                            build::along_axis(out, out.add(op::Iota{2}), 0, 3), 0);
  const Value terms = build::map(
      out, ElementOp::Select,
      {is_first, redo(out, graph, *factors[0], pairs), redo(out, graph, *factors[1], pairs)});
  return build::reshape(out, build::reduce(out, ElementOp::Mul, terms, {0}), node.type.shape);
}

}  // namespace

Graph fold_gates(const Graph& graph) {
  return Rewriter::run(graph, std::bind_front(fold_gate, std::cref(graph)));
}

std::set<Value> find_gated(const Graph& graph) {
  std::set<Value> layers;
  for (const Value value : graph.values()) {
    const Node& node = graph[value];
    if (!node.is<op::Reduce>() || *node.as<op::Reduce>() != op::Reduce{ElementOp::Mul, {0}})
      continue;
    const Node& terms = graph[node.operands[0]];
    if (!terms.is(ElementOp::Select) || terms.type.shape[0] != 2) continue;
    const std::optional<Value> pairs = only_source(graph, terms.operands[1]);
    if (const auto layer = pairs ? layer_under(graph, *pairs) : std::nullopt) layers.insert(*layer);
  }
  return layers;
}

}  // namespace vitrify::cuda
