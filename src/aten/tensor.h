#pragma once

#include <concepts>
#include <optional>
#include <variant>
#include <vector>

#include "graph/graph.h"

namespace vitrify::aten {

/// A value together with its graph, so that a lowering reads like its formula. Axes may count
/// from the end, as in PyTorch.
class Tensor {
 public:
  Tensor(Graph& graph, Value value) : graph_(&graph), value_(value) {}

  Graph& graph() const { return *graph_; }
  Value value() const { return value_; }
  DType dtype() const { return graph_->dtype(value_); }
  Shape shape() const { return graph_->shape(value_); }
  int rank() const { return graph_->rank(value_); }
  Extent size(int64_t dim) const { return shape()[axis(dim)]; }
  /// The number of elements within `axes`.
  Extent count(const Axes& axes) const;
  /// The axis that `dim` names.
  int axis(int64_t dim) const;
  /// The axes that `dims` name, ascending. A tensor of rank 0 answers to 0 and -1 with none.
  Axes axes(const Integers& dims) const;
  Axes axes_from(int64_t first) const;
  /// The number, if this is a constant of rank 0.
  std::optional<double> constant() const;

  Tensor to(DType dtype) const;
  /// In float32 if this is a 16-bit float.
  Tensor widen() const;

  Tensor reshape(const Shape& shape) const;
  Tensor flatten() const { return reshape({product(shape())}); }
  /// Replaces `count` axes, starting at `dim`, with `sizes`.
  Tensor reshape_axes(int64_t dim, int count, const Shape& sizes) const;
  /// Adds an axis of size 1, which is `dim` of the result.
  Tensor unsqueeze(int64_t dim) const;
  Tensor squeeze(const Axes& axes) const;
  /// Lays the elements along `axis` of a tensor of the given rank.
  Tensor along(int axis, int rank) const;
  Tensor permute(const Axes& order) const;
  Tensor transpose(int64_t a, int64_t b) const;
  Tensor move_axis(int64_t from, int64_t to) const;
  Tensor broadcast(const Shape& shape) const;
  /// Repeats each element of an axis, in place.
  Tensor repeat_each(int64_t dim, const Extent& times) const;
  Tensor slice(int64_t dim, const Extent& start, const Extent& length, int64_t step = 1) const;
  Tensor flip(int64_t dim) const;
  Tensor unfold(int64_t dim, const Extent& size, const Extent& stride, int64_t dilation = 1) const;
  Tensor pad(int64_t dim, const Extent& before, const Extent& after, Scalar fill) const;
  /// Puts `step - 1` zeros between neighbours.
  Tensor spread(int64_t dim, int64_t step) const;
  /// Replaces an axis with the axes of `index`, reading at its entries.
  Tensor take(int64_t dim, const Tensor& index) const;
  /// `op::Gather`, with the indices broadcast to `shape`.
  Tensor gather(const Axes& from, const std::vector<Tensor>& indices, const Shape& shape) const;

  // The reduced axes stay, with size 1.
  Tensor reduce(ElementOp function, const Axes& axes) const;
  Tensor sum(const Axes& axes) const { return reduce(ElementOp::Add, axes); }
  Tensor max(const Axes& axes) const { return reduce(ElementOp::Max, axes); }
  Tensor min(const Axes& axes) const { return reduce(ElementOp::Min, axes); }
  Tensor mean(const Axes& axes) const;

  /// Adds a node whose operands are this tensor and then `others`.
  Tensor apply(Operation operation, const std::vector<Tensor>& others = {}) const;

 private:
  Tensor with(Value value) const { return {*graph_, value}; }

  Graph* graph_;
  Value value_;
};

using Tensors = std::vector<Tensor>;

/// A tensor, or a number that takes the dtype of the tensor that it meets.
class Operand {
 public:
  // NOLINTBEGIN(*-explicit-*): the conversions are the purpose.
  Operand(const Tensor& tensor) : held_(tensor) {}
  Operand(const Extent& number) : held_(number) {}
  Operand(std::integral auto number) : held_(Extent(static_cast<int64_t>(number))) {}
  Operand(double number) : held_(number) {}
  // NOLINTEND(*-explicit-*)

  const Tensor* tensor() const { return std::get_if<Tensor>(&held_); }
  /// The number, which must be an integer.
  Extent extent() const;
  /// The number as a `dtype`, to which integers wrap. Empty for a tensor or a symbolic integer.
  std::optional<Scalar> scalar(DType dtype) const;
  /// A number becomes a tensor of rank 0.
  Tensor to(Graph& graph, DType dtype) const;

 private:
  std::variant<Tensor, Extent, double> held_;
};

/// The dtype in which arithmetic on `dtype` is done.
constexpr DType widened(DType dtype) { return is_half(dtype) ? DType::F32 : dtype; }

/// What stands for `Add` or `Mul` among bools. Other functions stay.
constexpr ElementOp on_bools(ElementOp function) {
  if (function == ElementOp::Add) return ElementOp::Max;
  return function == ElementOp::Mul ? ElementOp::Min : function;
}

/// An int64 or int32 tensor as int64.
Tensor as_index(const Tensor& index);
Tensor iota(Graph& graph, const Extent& length);
/// Leaves out the parts that are known to be empty.
Tensor concat(const Tensors& parts, int64_t dim);
/// The shape to which `tensors` broadcast together.
Shape common_shape(const Tensors& tensors);

/// Applies `function` to operands that broadcast together. The tensors among them share a dtype.
Tensor map(ElementOp function, const std::vector<Operand>& operands);

/// On bools, `+` is or and `*` is and.
Tensor operator+(const Operand& a, const Operand& b);
Tensor operator*(const Operand& a, const Operand& b);
Tensor operator/(const Operand& a, const Operand& b);
Tensor operator-(const Operand& a, const Operand& b);
Tensor operator-(const Tensor& a);
Tensor operator&(const Operand& a, const Operand& b);
Tensor operator|(const Operand& a, const Operand& b);
Tensor operator~(const Tensor& a);
Tensor operator<(const Operand& a, const Operand& b);
Tensor operator<=(const Operand& a, const Operand& b);
Tensor operator>(const Operand& a, const Operand& b);
Tensor operator>=(const Operand& a, const Operand& b);
Tensor equal(const Operand& a, const Operand& b);
Tensor not_equal(const Operand& a, const Operand& b);
Tensor is_nan(const Tensor& x);
Tensor where(const Tensor& condition, const Operand& a, const Operand& b);
Tensor maximum(const Operand& a, const Operand& b);
Tensor minimum(const Operand& a, const Operand& b);
Tensor clamp(const Tensor& x, const Operand& low, const Operand& high);
Tensor copy_sign(const Operand& magnitude, const Operand& sign);
Tensor pow(const Operand& base, const Operand& exponent);
Tensor fmod(const Operand& a, const Operand& b);

Tensor abs(const Tensor& x);
Tensor floor(const Tensor& x);
Tensor round(const Tensor& x);
Tensor sqrt(const Tensor& x);
Tensor exp(const Tensor& x);
Tensor expm1(const Tensor& x);
Tensor log(const Tensor& x);
Tensor log1p(const Tensor& x);
Tensor tanh(const Tensor& x);
inline Tensor square(const Tensor& x) { return x * x; }
inline Tensor sigmoid(const Tensor& x) { return 1 / (1 + exp(-x)); }
inline Tensor rsqrt(const Tensor& x) { return 1 / sqrt(x); }

}  // namespace vitrify::aten
