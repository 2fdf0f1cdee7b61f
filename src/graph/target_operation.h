#pragma once

#include <compare>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace vitrify {

class Graph;
struct Type;

/// What the graph needs to know of an `op::Target`.
class TargetOperation {
 public:
  virtual ~TargetOperation() = default;

  /// No two classes share one.
  virtual std::string_view name() const = 0;
  virtual std::string print_attributes() const = 0;
  /// As the rules in types.cpp. Any size among the attributes must show in the result's shape.
  virtual Type infer_type(Graph& graph, const std::vector<Type>& operands) const = 0;
  /// Orders by all the attributes. `other` has the same name.
  virtual std::strong_ordering compare(const TargetOperation& other) const = 0;
};

/// Compares by what it points to.
struct TargetOperationPointer : std::shared_ptr<const TargetOperation> {
  std::strong_ordering operator<=>(const TargetOperationPointer& other) const {
    const std::strong_ordering by_name = get()->name() <=> other->name();
    return by_name != 0 ? by_name : get()->compare(*other);
  }
  bool operator==(const TargetOperationPointer& other) const { return (*this <=> other) == 0; }
};

}  // namespace vitrify
