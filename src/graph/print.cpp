#include "graph/print.h"

#include <fmt/core.h>

#include <array>

#include "base/text.h"

namespace vitrify {
namespace {

std::string print(int64_t number) { return std::to_string(number); }
std::string print(int number) { return std::to_string(number); }
std::string print(bool flag) { return flag ? "true" : "false"; }
std::string print(const Extent& extent) { return extent.to_string(); }
std::string print(const Scalar& scalar) { return scalar.to_string(); }
std::string print(ElementOp function) { return std::string(info(function).name); }
std::string print(Format format) { return std::string(info(format).name); }
std::string print(const TargetOperationPointer& own) { return own->print_attributes(); }
std::string print(Value value) { return fmt::format("%{}", value.index); }

std::string print(std::optional<ElementOp> function) {
  return function ? print(*function) : "replace";
}

std::string print(op::Sort::Order order) {
  return std::array{"stable", "unstable", "sorted", "any order"}.at(static_cast<size_t>(order));
}

std::string print(const Region& region) { return "{\n" + indent(to_string(*region)) + "}"; }

template <typename T>
std::string print(const std::vector<T>& items) {
  return "[" + join(items, ", ", [](const T& item) { return print(item); }) + "]";
}

std::string print(const Node& node) {
  std::vector<std::string> parts;
  for (const Value operand : node.operands) parts.push_back(print(operand));
  const auto add_each = [&](const auto&... attribute) { (parts.push_back(print(attribute)), ...); };
  if (!node.is<op::Map>()) {
    std::visit([&](const auto& held) { std::apply(add_each, held.attributes()); }, node.operation);
  }
  return fmt::format("{}({})", name(node.operation), join(parts, ", ", std::identity()));
}

}  // namespace

std::string to_string(const Type& type) {
  return fmt::format("{}{}", name(type.dtype), to_string(type.shape));
}

std::string to_string(const Graph& graph) {
  std::string text;
  for (size_t id = 0; id < graph.symbols().size(); ++id) {
    const auto [range, hint] = graph.symbols()[id];
    text += fmt::format("symbol s{} in [{}, {}], typically {}\n", id,
                        range.low == INT64_MIN ? "-inf" : print(range.low),
                        range.high == INT64_MAX ? "inf" : print(range.high), hint);
  }
  for (const auto& [slack, what] : graph.checks()) {
    text += fmt::format("check {} >= 0: {}\n", print(slack), what);
  }
  for (const Value value : graph.values()) {
    const Node& node = graph[value];
    text += fmt::format("{}: {} = {}", print(value), to_string(node.type), print(node));
    if (const auto* source = node.as<op::Input>()) {
      const Input& input = graph.inputs().at(source->position);
      text += fmt::format(" strides {}{}", print(input.strides), input.is_weight ? " weight" : "");
    }
    text += '\n';
  }
  for (const Output& output : graph.outputs()) {
    text += fmt::format("output {} strides {}", print(output.value), print(output.strides));
    text += output.overwrites ? fmt::format(" overwrites input {}\n", *output.overwrites) : "\n";
  }
  return text;
}

}  // namespace vitrify
