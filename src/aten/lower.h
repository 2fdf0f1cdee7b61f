#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "graph/graph.h"

/// Expresses PyTorch's ATen operations in the graph's primitives.
namespace vitrify::aten {

/// None, a tensor, a bool, an int or SymInt, a float, a dtype, a string, or a list of these.
/// Devices, layouts and memory formats are strings: "cpu", "strided", "channels_last".
struct Argument {
  std::variant<std::monostate, Value, bool, Extent, double, DType, std::string,
               std::vector<Argument>>
      value;
};

struct Call {
  /// With its namespace and overload: "aten.add.Tensor", "aten.relu.default".
  std::string name;
  /// All of the schema's, keyword-only ones included, in its order and with defaults filled in.
  std::vector<Argument> arguments;
  /// What PyTorch traced for each tensor result, with lists flattened. Empty if nobody uses it.
  std::vector<std::optional<Type>> results;
};

/// Adds the nodes that compute `call`, and gives an entry for each of its results: a value of the
/// traced type wherever there is one. Throws `Unsupported`, with the reason, for whatever cannot
/// give eager's answer. The nodes that a failed attempt leaves behind are dead and harmless.
std::vector<std::optional<Value>> lower(Graph& graph, const Call& call);

/// The names that `lower` knows, sorted. It may still refuse some of their arguments.
std::vector<std::string> supported_operations();

}  // namespace vitrify::aten
