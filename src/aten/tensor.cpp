#include "aten/tensor.h"

#include <algorithm>

#include "aten/indexing.h"
#include "base/error.h"
#include "graph/build.h"

namespace vitrify::aten {
namespace {

using enum ElementOp;

int axis_within(int64_t dim, int rank) {
  require(dim >= -rank && dim < rank, "there is no dimension {} among {}", dim, rank);
  return static_cast<int>(dim < 0 ? dim + rank : dim);
}

/// The first tensor among the operands from `first` on.
Tensor leading_tensor(const std::vector<Operand>& operands, size_t first = 0) {
  for (size_t i = first; i < operands.size(); ++i) {
    if (const Tensor* tensor = operands[i].tensor()) return *tensor;
  }
  fail(ErrorKind::Internal, "internal error: a formula has only numbers");
}

bool is_one(const Operand& operand) {
  if (const Tensor* tensor = operand.tensor()) return tensor->constant() == 1.0;
  const std::optional<Scalar> number = operand.scalar(DType::F64);
  return number && number->as_real() == 1;
}

bool are_bools(const Operand& a, const Operand& b) {
  return leading_tensor({a, b}).dtype() == DType::Bool;
}

}  // namespace

Extent Tensor::count(const Axes& axes) const {
  Extent total = 1;
  for (const int dim : axes) total *= size(dim);
  return total;
}

int Tensor::axis(int64_t dim) const { return axis_within(dim, rank()); }

Axes Tensor::axes(const Integers& dims) const {
  Axes named;
  for (const int64_t dim : dims) named.push_back(axis_within(dim, std::max(rank(), 1)));
  std::ranges::sort(named);
  require(std::ranges::adjacent_find(named) == named.end(), "a dimension is named twice");
  return rank() == 0 ? Axes{} : named;
}

Axes Tensor::axes_from(int64_t first) const {
  require(first >= 0 && first <= rank(), "there is no dimension {} among {}", first, rank());
  const Axes all = build::all_axes(rank());
  return {all.begin() + first, all.end()};
}

std::optional<double> Tensor::constant() const {
  const auto* constant = (*graph_)[value_].as<op::Constant>();
  if (constant == nullptr) return std::nullopt;
  return constant->value.as_real();
}

Tensor Tensor::to(DType dtype) const { return with(build::cast(*graph_, value_, dtype)); }

Tensor Tensor::widen() const { return to(widened(dtype())); }

Tensor Tensor::reshape(const Shape& shape) const {
  return with(build::reshape(*graph_, value_, shape));
}

Tensor Tensor::reshape_axes(int64_t dim, int count, const Shape& sizes) const {
  Shape result = shape();
  const auto first = result.begin() + axis(dim);
  require(count <= result.end() - first, "{} has too few dimensions", to_string(result));
  result.insert(result.erase(first, first + count), sizes.begin(), sizes.end());
  return reshape(result);
}

Tensor Tensor::unsqueeze(int64_t dim) const {
  Shape result = shape();
  result.insert(result.begin() + axis_within(dim, rank() + 1), 1);
  return reshape(result);
}

Tensor Tensor::squeeze(const Axes& axes) const {
  Shape result;
  for (int i = 0; i < rank(); ++i) {
    if (std::ranges::find(axes, i) == axes.end()) result.push_back(size(i));
  }
  return reshape(result);
}

Tensor Tensor::along(int axis, int rank) const {
  return with(build::along_axis(*graph_, value_, axis_within(axis, rank), rank));
}

Tensor Tensor::permute(const Axes& order) const {
  return with(build::permute(*graph_, value_, order));
}

Tensor Tensor::transpose(int64_t a, int64_t b) const {
  Axes order = axes_from(0);
  std::swap(order[axis(a)], order[axis(b)]);
  return permute(order);
}

Tensor Tensor::move_axis(int64_t from, int64_t to) const {
  return with(build::move_axis(*graph_, value_, axis(from), axis(to)));
}

Tensor Tensor::broadcast(const Shape& shape) const {
  Shape own = this->shape();
  // A symbolic size may be one that PyTorch has guarded to be 1.
  for (size_t i = 1; i <= std::min(own.size(), shape.size()); ++i) {
    Extent& size = own[own.size() - i];
    if (graph_->estimate(size) == 1 && graph_->estimate(shape[shape.size() - i]) != 1) size = 1;
  }
  return with(build::broadcast(*graph_, reshape(own).value(), shape));
}

Tensor Tensor::repeat_each(int64_t dim, const Extent& times) const {
  if (times == 1) return *this;
  const int at = axis(dim);
  Shape repeated = shape();
  repeated.insert(repeated.begin() + at + 1, times);
  return unsqueeze(at + 1).broadcast(repeated).reshape_axes(at, 2, {size(at) * times});
}

Tensor Tensor::slice(int64_t dim, const Extent& start, const Extent& length, int64_t step) const {
  return with(build::slice(*graph_, value_, axis(dim), start, length, step));
}

Tensor Tensor::flip(int64_t dim) const {
  return size(dim) == 1 ? *this : slice(dim, size(dim) - 1, size(dim), -1);
}

Tensor Tensor::unfold(int64_t dim, const Extent& size, const Extent& stride,
                      int64_t dilation) const {
  return apply(op::Unfold{axis(dim), size, stride, dilation});
}

Tensor Tensor::pad(int64_t dim, const Extent& before, const Extent& after, Scalar fill) const {
  Shape befores(rank(), 0);
  Shape afters(rank(), 0);
  befores[axis(dim)] = before;
  afters[axis(dim)] = after;
  return with(build::pad(*graph_, value_, befores, afters, fill));
}

Tensor Tensor::spread(int64_t dim, int64_t step) const {
  if (step == 1) return *this;
  const int at = axis(dim);
  return unsqueeze(at + 1)
      .pad(at + 1, 0, step - 1, Scalar::integer(dtype(), 0))
      .reshape_axes(at, 2, {size(at) * step})
      .slice(at, 0, vitrify::max((size(at) - 1) * step + 1, 0));
}

Tensor Tensor::take(int64_t dim, const Tensor& index) const {
  const Selection selection = select_along(*this, dim, index);
  return gather(selection.from, selection.indices, selection.shape);
}

Tensor Tensor::gather(const Axes& from, const Tensors& indices, const Shape& shape) const {
  Tensors operands;
  for (const Tensor& index : indices) operands.push_back(as_index(index).broadcast(shape));
  return apply(op::Gather{from}, operands);
}

Tensor Tensor::reduce(ElementOp function, const Axes& axes) const {
  if (dtype() == DType::Bool) function = on_bools(function);
  return with(build::reduce(*graph_, function, value_, axes));
}

Tensor Tensor::mean(const Axes& axes) const { return sum(axes) / count(axes); }

Tensor Tensor::apply(Operation operation, const Tensors& others) const {
  Values operands{value_};
  for (const Tensor& other : others) operands.push_back(other.value());
  return with(graph_->add(std::move(operation), std::move(operands)));
}

Extent Operand::extent() const {
  require(std::holds_alternative<Extent>(held_), "an argument is not an integer");
  return std::get<Extent>(held_);
}

std::optional<Scalar> Operand::scalar(DType dtype) const {
  if (const auto* real = std::get_if<double>(&held_)) return Scalar::real(dtype, *real);
  const auto* integer = std::get_if<Extent>(&held_);
  if (integer == nullptr || !integer->is_constant()) return std::nullopt;
  return Scalar::integer(dtype, integer->constant_term());
}

Tensor Operand::to(Graph& graph, DType dtype) const {
  if (const Tensor* held = tensor()) return held->to(dtype);
  if (const auto number = scalar(dtype)) return {graph, graph.add(op::Constant{*number})};
  return Tensor(graph, graph.add(op::Size{std::get<Extent>(held_)})).to(dtype);
}

Tensor as_index(const Tensor& index) {
  require(index.dtype() == DType::I64 || index.dtype() == DType::I32,
          "indices must be int64 or int32, not {}", name(index.dtype()));
  return index.to(DType::I64);
}

Tensor iota(Graph& graph, const Extent& length) { return {graph, graph.add(op::Iota{length})}; }

Tensor concat(const Tensors& parts, int64_t dim) {
  require(!parts.empty(), "there is nothing to join");
  Values values;
  for (const Tensor& part : parts) {
    if (part.size(dim) != 0) values.push_back(part.value());
  }
  const Tensor& first = parts.front();
  if (values.empty()) return first;
  return {first.graph(), build::concat(first.graph(), values, first.axis(dim))};
}

Shape common_shape(const Tensors& tensors) {
  Shape common;
  for (const Tensor& tensor : tensors) {
    const Graph& graph = tensor.graph();
    const Shape shape = tensor.shape();
    if (shape.size() > common.size())
      common.insert(common.begin(), shape.size() - common.size(), 1);
    auto known = common.end() - std::ssize(shape);
    for (const Extent& size : shape) {
      if (size != 1 && (graph.estimate(*known) == 1 || size.is_constant())) *known = size;
      ++known;
    }
  }
  return common;
}

Tensor map(ElementOp function, const std::vector<Operand>& operands) {
  const Tensor leading = leading_tensor(operands, function == Select ? 1 : 0);
  Graph& graph = leading.graph();
  Tensors tensors;
  for (const Operand& operand : operands) {
    tensors.push_back(operand.tensor() ? *operand.tensor() : operand.to(graph, leading.dtype()));
  }
  const Shape shape = common_shape(tensors);
  Values values;
  for (const Tensor& tensor : tensors) values.push_back(tensor.broadcast(shape).value());
  return {graph, build::map(graph, function, std::move(values))};
}

Tensor operator+(const Operand& a, const Operand& b) {
  return map(are_bools(a, b) ? Or : Add, {a, b});
}

Tensor operator*(const Operand& a, const Operand& b) {
  if (is_one(b) && a.tensor()) return *a.tensor();
  if (is_one(a) && b.tensor()) return *b.tensor();
  return map(are_bools(a, b) ? And : Mul, {a, b});
}

Tensor operator/(const Operand& a, const Operand& b) {
  return is_one(b) && a.tensor() ? *a.tensor() : map(Div, {a, b});
}

Tensor operator-(const Operand& a, const Operand& b) { return map(Sub, {a, b}); }
Tensor operator-(const Tensor& a) { return map(Neg, {a}); }
Tensor operator&(const Operand& a, const Operand& b) { return map(And, {a, b}); }
Tensor operator|(const Operand& a, const Operand& b) { return map(Or, {a, b}); }
Tensor operator~(const Tensor& a) { return map(Not, {a}); }
Tensor operator<(const Operand& a, const Operand& b) { return map(Less, {a, b}); }
Tensor operator<=(const Operand& a, const Operand& b) { return map(LessEqual, {a, b}); }
Tensor operator>(const Operand& a, const Operand& b) { return map(Less, {b, a}); }
Tensor operator>=(const Operand& a, const Operand& b) { return map(LessEqual, {b, a}); }
Tensor equal(const Operand& a, const Operand& b) { return map(Equal, {a, b}); }
Tensor not_equal(const Operand& a, const Operand& b) { return map(NotEqual, {a, b}); }
Tensor is_nan(const Tensor& x) { return not_equal(x, x); }

Tensor where(const Tensor& condition, const Operand& a, const Operand& b) {
  return map(Select, {condition, a, b});
}

Tensor maximum(const Operand& a, const Operand& b) { return map(Max, {a, b}); }
Tensor minimum(const Operand& a, const Operand& b) { return map(Min, {a, b}); }

Tensor clamp(const Tensor& x, const Operand& low, const Operand& high) {
  return minimum(maximum(x, low), high);
}

Tensor copy_sign(const Operand& magnitude, const Operand& sign) {
  return map(CopySign, {magnitude, sign});
}

Tensor pow(const Operand& base, const Operand& exponent) { return map(Pow, {base, exponent}); }
Tensor fmod(const Operand& a, const Operand& b) { return map(Rem, {a, b}); }
Tensor abs(const Tensor& x) { return map(Abs, {x}); }
Tensor floor(const Tensor& x) { return map(Floor, {x}); }
Tensor round(const Tensor& x) { return map(Round, {x}); }
Tensor sqrt(const Tensor& x) { return map(Sqrt, {x}); }
Tensor exp(const Tensor& x) { return map(Exp, {x}); }
Tensor expm1(const Tensor& x) { return map(Expm1, {x}); }
Tensor log(const Tensor& x) { return map(Log, {x}); }
Tensor log1p(const Tensor& x) { return map(Log1p, {x}); }
Tensor tanh(const Tensor& x) { return map(Tanh, {x}); }

}  // namespace vitrify::aten
