#pragma once

#include <array>
#include <string_view>
#include <vector>

#include "graph/operation.h"

/// The operations that a file may hold, and the name of each attribute there. Reading and writing
/// both follow these, so they may only grow.
namespace vitrify::file {

/// One of each, whose attributes are still to be read.
inline std::vector<Operation> saved_operations() {
  const Scalar none = Scalar::integer(DType::Bool, 0);
  return {op::Constant{none},    op::Size{},      op::Iota{},   op::Map{},     op::Reshape{},
          op::Permute{},         op::Broadcast{}, op::Slice{},  op::Extend{},  op::Unfold{},
          op::Pad{.fill = none}, op::Concat{},    op::Gather{}, op::Scatter{}, op::Sort{},
          op::Decode{},          op::Spread{},    op::Reduce{}, op::Matmul{},  op::Convolution{},
          op::Attention{none},   op::Branch{},    op::Loop{},   op::Item{},    op::ReduceRanges{}};
}

/// In the order of `op::Sort::Order`.
constexpr std::array<std::string_view, 4> sort_orders{"stable", "unstable", "sorted", "any"};

/// Calls `field(name, attribute)` for each attribute of a saved operation.
template <typename Field>
class Fields {
 public:
  explicit Fields(Field field) : field_(field) {}

  void operator()(op::Constant& o) { each("value", o.value); }
  void operator()(op::Size& o) { each("value", o.value); }
  void operator()(op::Iota& o) { each("length", o.length); }
  void operator()(op::Map& o) { each("function", o.function, "dtype", o.dtype); }
  void operator()(op::Reshape& o) { each("shape", o.shape); }
  void operator()(op::Permute& o) { each("order", o.order); }
  void operator()(op::Broadcast& o) { each("shape", o.shape); }
  void operator()(op::Slice& o) {
    each("axis", o.axis, "start", o.start, "length", o.length, "step", o.step);
  }
  void operator()(op::Extend& o) { each("axis", o.axis, "before", o.before, "after", o.after); }
  void operator()(op::Unfold& o) {
    each("axis", o.axis, "size", o.size, "stride", o.stride, "dilation", o.dilation);
  }
  void operator()(op::Pad& o) { each("before", o.before, "after", o.after, "fill", o.fill); }
  void operator()(op::Concat& o) { each("axis", o.axis); }
  void operator()(op::Gather& o) { each("from", o.from); }
  void operator()(op::Scatter& o) {
    each("from", o.from, "starts", o.starts, "steps", o.steps, "function", o.function);
  }
  void operator()(op::Sort& o) {
    each("axis", o.axis, "count", o.count, "descending", o.descending, "order", o.order);
  }
  void operator()(op::Decode& o) { each("format", o.format, "zero", o.zero); }
  void operator()(op::Reduce& o) { each("function", o.function, "axes", o.axes); }
  void operator()(op::ReduceRanges& o) { each("function", o.function, "axis", o.axis); }
  void operator()(op::Convolution& o) {
    each("strides", o.strides, "dilations", o.dilations, "before", o.before, "after", o.after,
         "groups", o.groups);
  }
  void operator()(op::Attention& o) {
    each("scale", o.scale, "causal", o.causal, "zeros_if_blind", o.zeros_if_blind, "bias_hides",
         o.bias_hides);
  }
  void operator()(op::Branch& o) { each("then", o.then, "otherwise", o.otherwise); }
  void operator()(op::Loop& o) { each("body", o.body); }
  void operator()(op::Item& o) { each("position", o.position); }
  /// The others have no attribute, or are not saved.
  void operator()(auto& /*operation*/) {}

 private:
  void each(const char* name, auto& attribute, auto&&... rest) {
    field_(name, attribute);
    if constexpr (sizeof...(rest) > 0) each(rest...);
  }

  Field field_;
};

/// The name of the primitive, which for a map is not that of its function.
inline std::string_view saved_name(const Operation& operation) {
  return std::visit([](const auto& held) { return held.name; }, operation);
}

}  // namespace vitrify::file
