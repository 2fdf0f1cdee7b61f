#include "graph/graph.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "base/error.h"
#include "graph/types.h"

namespace vitrify {
namespace {

void require_tensor(const Graph& graph, Value value) {
  require(value.index >= 0 && value.index < graph.size(), "an output is not a value of this graph");
  require(!graph[value].is<op::Branch, op::Loop>(),
          "a branch or a loop has no value but its items");
}

}  // namespace

std::string_view name(const Operation& operation) {
  if (const auto* map = std::get_if<op::Map>(&operation)) return info(map->function).name;
  if (const auto* own = std::get_if<op::Target>(&operation)) return own->definition->name();
  return std::visit([](const auto& held) { return held.name; }, operation);
}

void unite(Provenance& all, const Provenance& more) {
  Provenance both;
  std::ranges::set_union(all, more, std::back_inserter(both));
  all = std::move(both);
}

Extent Graph::add_symbol(Symbol symbol) {
  require(symbol.range.low <= symbol.hint && symbol.hint <= symbol.range.high,
          "the typical size {} is outside its range", symbol.hint);
  symbols_.push_back(symbol);
  hints_.push_back(symbol.hint);
  return Extent::symbol(static_cast<int>(symbols_.size()) - 1, symbol.range);
}

Value Graph::add_input(Type type, Shape strides, bool is_weight) {
  require(strides.size() == type.shape.size(), "an input needs one stride for each axis");
  const Value value = add(op::Input{static_cast<int>(inputs_.size()), std::move(type)});
  inputs_.push_back({value, std::move(strides), is_weight});
  return value;
}

void Graph::add_output(Value value, Shape strides) {
  require_tensor(*this, value);
  require(strides.size() == shape(value).size(), "an output needs one stride for each axis");
  outputs_.push_back({value, std::move(strides)});
}

void Graph::add_update(Value value, int position) {
  require(position >= 0 && position < std::ssize(inputs_), "there is no input {}", position);
  const Input& input = inputs_[position];
  require(!input.is_weight, "a weight cannot be overwritten");
  require(std::ranges::count(outputs_, position, &Output::overwrites) == 0,
          "input {} is overwritten twice", position);
  require_tensor(*this, value);
  require_same_type(*this, (*this)[value].type, (*this)[input.value].type);
  outputs_.push_back({value, input.strides, position});
}

Value Graph::add(Operation operation, Values operands) {
  auto key = std::make_pair(std::move(operands), std::move(operation));
  if (const auto known = numbering_.find(key); known != numbering_.end()) return known->second;
  // A node that is refused must not leave its checks to turn calls away.
  std::map<Extent, std::string> earlier_checks = std::exchange(checks_, {});
  Type type;
  try {
    type = infer_type(*this, key.second, key.first);
  } catch (...) {
    checks_ = std::move(earlier_checks);
    throw;
  }
  earlier_checks.merge(checks_);
  checks_ = std::move(earlier_checks);
  const Value value{size()};
  nodes_.push_back({key.second, key.first, std::move(type)});
  provenance_.push_back(stamp_.value_or(Provenance{value.index}));
  numbering_.emplace(std::move(key), value);
  return value;
}

void Graph::require_less_equal(const Extent& a, const Extent& b, std::string_view what) {
  if (provably_less_equal(a, b)) return;
  const Extent slack = b - a;
  require(slack.range().high >= 0, "{}: {} exceeds {}", what, a.to_string(), b.to_string());
  checks_.emplace(slack, what);
}

void Graph::require_equal(const Extent& a, const Extent& b, std::string_view what) {
  if (a == b) return;
  const Range difference = (a - b).range();
  require(difference.low <= 0 && difference.high >= 0, "{}: {} is not {}", what, a.to_string(),
          b.to_string());
  require_less_equal(a, b, what);
  require_less_equal(b, a, what);
}

std::optional<Provenance> Graph::stamp_with(std::optional<Provenance> provenance) {
  return std::exchange(stamp_, std::move(provenance));
}

Graph Graph::with_same_sizes() const {
  Graph graph;
  graph.symbols_ = symbols_;
  graph.hints_ = hints_;
  graph.checks_ = checks_;
  return graph;
}

Values Graph::values() const {
  Values all(nodes_.size());
  for (int index = 0; index < size(); ++index) all[index] = {index};
  return all;
}

}  // namespace vitrify
