#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "graph/operation.h"

namespace vitrify {

/// A node's result, by the node's position in its graph.
struct Value {
  int index = -1;
  auto operator<=>(const Value&) const = default;
};

using Values = std::vector<Value>;

struct Node {
  Operation operation;
  Values operands;
  Type type;

  template <typename Op>
  const Op* as() const {
    return std::get_if<Op>(&operation);
  }
  template <typename... Ops>
  bool is() const {
    return (std::holds_alternative<Ops>(operation) || ...);
  }
  bool is(ElementOp function) const { return is<op::Map>() && as<op::Map>()->function == function; }
};

/// The nodes of the first graph, the one that was lowered, whose work a node does: their positions,
/// ascending. It is for reports alone, and is never compared, hashed or printed.
using Provenance = std::vector<int>;

/// Adds `more` to `all`.
void unite(Provenance& all, const Provenance& more);

/// A size that each call supplies.
struct Symbol {
  Range range;
  int64_t hint;  ///< A typical value, for which code is tuned.
};

struct Input {
  Value value;
  Shape strides;   ///< In elements, as the caller holds it.
  bool is_weight;  ///< It seldom changes between calls, so work on it alone may be kept.
};

struct Output {
  Value value;
  Shape strides;  ///< In elements, as the caller wants it. No two elements share an address.
  /// The position of the input in whose memory the caller wants it, if any. That input overlaps no
  /// other, and is no weight.
  std::optional<int> overwrites;
};

/// A pure computation. Nodes come after their operands, and no two are equal: adding a node that
/// is already there gives the old one. Strides exist only where tensors enter and leave.
class Graph {
 public:
  Extent add_symbol(Symbol symbol);
  Value add_input(Type type, Shape strides, bool is_weight = false);
  void add_output(Value value, Shape strides);
  /// Adds an output that overwrites the input at `position`, which has its type.
  void add_update(Value value, int position);
  /// Infers the result's type, and throws if the operands do not suit the operation.
  Value add(Operation operation, Values operands = {});

  /// States that `a <= b`, or `a == b`. What is false throws now, naming `what`; what cannot be
  /// decided is checked on entry to each call.
  void require_less_equal(const Extent& a, const Extent& b, std::string_view what);
  void require_equal(const Extent& a, const Extent& b, std::string_view what);

  /// A graph with the same symbols and checks, and nothing else.
  Graph with_same_sizes() const;

  /// Gives `provenance` to the nodes that are added from now on, and returns the one before. With
  /// none, a new node stands for itself.
  std::optional<Provenance> stamp_with(std::optional<Provenance> provenance);
  /// Notes that `value` does the work of `more` too.
  void credit(Value value, const Provenance& more) { unite(provenance_.at(value.index), more); }
  const Provenance& provenance(Value value) const { return provenance_.at(value.index); }

  /// References stay valid only until the next node is added.
  const Node& operator[](Value value) const { return nodes_.at(value.index); }
  Shape shape(Value value) const { return (*this)[value].type.shape; }
  DType dtype(Value value) const { return (*this)[value].type.dtype; }
  int rank(Value value) const { return (*this)[value].type.rank(); }

  int size() const { return static_cast<int>(nodes_.size()); }
  /// Every value, in order.
  Values values() const;
  const std::vector<Input>& inputs() const { return inputs_; }
  const std::vector<Output>& outputs() const { return outputs_; }
  const std::vector<Symbol>& symbols() const { return symbols_; }
  /// Extents that must not be negative, each with what it guards.
  const std::map<Extent, std::string>& checks() const { return checks_; }
  /// The value of `extent` when each symbol is at its hint.
  int64_t estimate(const Extent& extent) const { return extent.evaluate(hints_); }
  const Integers& hints() const { return hints_; }

 private:
  std::vector<Node> nodes_;
  std::map<std::pair<Values, Operation>, Value> numbering_;
  std::vector<Provenance> provenance_;  ///< By node.
  std::optional<Provenance> stamp_;
  std::vector<Input> inputs_;
  std::vector<Output> outputs_;
  std::vector<Symbol> symbols_;
  Integers hints_;
  std::map<Extent, std::string> checks_;
};

/// Something known about each value of one graph.
template <typename T>
class PerValue {
 public:
  explicit PerValue(const Graph& graph, const T& initial = T()) : items_(graph.size(), initial) {}
  decltype(auto) operator[](Value value) { return items_.at(value.index); }
  decltype(auto) operator[](Value value) const { return items_.at(value.index); }

 private:
  std::vector<T> items_;
};

}  // namespace vitrify
