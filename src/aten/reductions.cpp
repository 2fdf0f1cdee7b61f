// Reductions over whole axes.

#include <cmath>
#include <limits>

#include "aten/table.h"

namespace vitrify::aten {
namespace {

using enum ElementOp;
using std::optional;

constexpr double infinity = std::numeric_limits<double>::infinity();

/// The axes that are reduced, and whether they stay in the result.
struct Over {
  /// No dimension at all stands for every one.
  Over(const Tensor& x, const Integers& dims, bool keep_dims)
      : axes(dims.empty() ? x.axes_from(0) : x.axes(dims)), keep(keep_dims) {}

  Tensor finish(const Tensor& reduced) const { return keep ? reduced : reduced.squeeze(axes); }

  Axes axes;
  bool keep;
};

/// `Input` is the way in which the operand is converted first.
template <ElementOp function, typename Input>
Tensor fold(Input x, const Integers& dims, bool keep) {
  const Over over(x, dims, keep);
  return over.finish(x.reduce(function, over.axes));
}

template <ElementOp function, typename Input>
Tensor fold_all(Input x) {
  return fold<function, Input>(x, {}, false);
}

/// Eager refuses the extreme of no elements.
template <ElementOp function>
Tensor extreme(Wide x, const Integers& dims, bool keep) {
  x.graph().require_less_equal(1, x.count(Over(x, dims, keep).axes), "the elements to compare");
  return fold<function, Wide>(x, dims, keep);
}

/// The first position of the extreme, or of a NaN. With no dimension it counts in row-major order.
template <ElementOp function>
Tensor position_of_extreme(Wide x, const Integers& dims, bool keep) {
  const Over over(x, dims, keep);
  const Extent count = x.count(over.axes);
  Shape laid(x.rank(), 1);
  for (const int axis : over.axes) laid[axis] = x.size(axis);
  Tensor is_extreme = equal(x, extreme<function>(x, dims, true));
  if (is_float(x.dtype())) is_extreme = is_extreme | is_nan(x);
  return over.finish(
      where(is_extreme, iota(x.graph(), count).reshape(laid), count - 1).min(over.axes));
}

template <ElementOp function>
Tensors extreme_and_position(Wide x, const Integers& dims, bool keep) {
  return {extreme<function>(x, dims, keep), position_of_extreme<function>(x, dims, keep)};
}

/// `any` and `all`. They keep uint8, and an empty list of dimensions names none.
template <ElementOp function>
Tensor quantify(const Site& site, Truth x, const optional<Integers>& dims, bool keep) {
  const bool names_none = dims && dims->empty();
  const Tensor result = names_none ? x : fold<function, Truth>(x, dims.value_or(Integers{}), keep);
  return result.to(site.traced().dtype);
}

template <ElementOp function>
Tensor quantify_all(const Site& site, Truth x) {
  return quantify<function>(site, x, std::nullopt, false);
}

Tensor mean(Promoted x, const Integers& dims, bool keep) {
  support_only(is_float(x.dtype()), "only floats have a mean");
  const Over over(x, dims, keep);
  return over.finish(x.mean(over.axes));
}

/// In two passes and in float64, as eager's sums are. In float32 the rounding of a large mean would
/// swamp a small variance, and the squares would overflow before their root does.
Tensors moments(Tensor x, const Integers& dims, optional<double> correction, bool keep) {
  support_only(is_float(x.dtype()), "only floats have a variance");
  const Over over(x, dims, keep);
  const Extent count = x.count(over.axes);
  // Float64 has nothing wider, so it is measured from one of its own elements, if that is finite.
  optional<Tensor> origin;
  if (x.dtype() == DType::F64 && provably_less_equal(1, count)) {
    Tensor first = x;
    for (const int axis : over.axes) first = first.slice(axis, 0, 1);
    origin = where(abs(first) < infinity, first, 0);
    x = x - *origin;
  }
  x = x.to(DType::F64);
  const Tensor centre = x.mean(over.axes);
  const Tensor freedom =
      maximum(Operand(count).to(x.graph(), x.dtype()) - correction.value_or(1), 0);
  return {over.finish(square(x - centre).sum(over.axes) / freedom),
          over.finish(origin ? centre + *origin : centre)};
}

Tensors variance_and_mean(Wide x, const Integers& dims, optional<double> correction, bool keep) {
  const Tensors both = moments(x, dims, correction, keep);
  return {both[0].to(x.dtype()), both[1].to(x.dtype())};
}

Tensors deviation_and_mean(Wide x, const Integers& dims, optional<double> correction, bool keep) {
  const Tensors both = moments(x, dims, correction, keep);
  return {sqrt(both[0]).to(x.dtype()), both[1].to(x.dtype())};
}

Tensor vector_norm(Promoted x, optional<double> order, const Integers& dims, bool keep) {
  support_only(is_float(x.dtype()), "only floats have a norm");
  const Over over(x, dims, keep);
  const double p = order.value_or(2);
  if (x.count(over.axes) == 0) support_only(p >= 0 && p < infinity, "there are no elements");
  if (p == 0) return over.finish(not_equal(x, 0).to(x.dtype()).sum(over.axes));
  if (p == 1 || x.count(over.axes) == 1) return over.finish(abs(x).sum(over.axes));
  if (p == 2) return over.finish(sqrt(square(x).sum(over.axes)));
  if (std::isinf(p)) return over.finish(abs(x).reduce(p > 0 ? Max : Min, over.axes));
  return over.finish(pow(pow(abs(x), p).sum(over.axes), 1 / p));
}

Tensor distances(Promoted a, Promoted b, double order) {
  return vector_norm({a.unsqueeze(-2) - b.unsqueeze(-3)}, order, {-1}, false);
}

Tensor logsumexp(Promoted x, const Integers& dims, bool keep) {
  const Over over(x, dims, keep);
  const Tensor largest = x.max(over.axes);
  const Tensor shift = where(equal(abs(largest), infinity), 0, largest);
  return over.finish(log(exp(x - shift).sum(over.axes)) + shift);
}

}  // namespace

void add_reductions(Table& table) {
  table.add("sum", fold_all<Add, Promoted>);
  table.add("sum.dim_IntList", fold<Add, Promoted>);
  table.add("prod", fold_all<Mul, Promoted>);
  table.add("prod.dim_int", fold<Mul, Promoted>);
  table.add("nansum", [](const Site& site, Wide x, const Integers& dims, bool keep) {
    return fold<Add>(where(is_nan(x), 0, x).to(site.traced().dtype).widen(), dims, keep);
  });
  table.add("count_nonzero count_nonzero.dim_IntList",
            [](Truth x, const Integers& dims) { return fold<Add>(x.to(DType::I64), dims, false); });

  table.add("max", [](Wide x) { return extreme<Max>(x, {}, false); });
  table.add("min", [](Wide x) { return extreme<Min>(x, {}, false); });
  table.add("amax", extreme<Max>);
  table.add("amin", extreme<Min>);
  table.add("aminmax", [](Wide x, const Integers& dims, bool keep) {
    return Tensors{extreme<Min>(x, dims, keep), extreme<Max>(x, dims, keep)};
  });
  table.add("argmax", position_of_extreme<Max>);
  table.add("argmin", position_of_extreme<Min>);
  table.add("max.dim", extreme_and_position<Max>);
  table.add("min.dim", extreme_and_position<Min>);
  table.add("any", quantify_all<Max>);
  table.add("all", quantify_all<Min>);
  table.add("any.dim any.dims", quantify<Max>);
  table.add("all.dim all.dims", quantify<Min>);

  table.add("mean", [](Promoted x) { return mean(x, {}, false); });
  table.add("mean.dim", mean);
  table.add("var.correction var_mean.correction", variance_and_mean);
  table.add("std.correction std_mean.correction", deviation_and_mean);
  table.add("linalg_vector_norm norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype", vector_norm);
  table.add("norm.Scalar norm.ScalarOpt_dtype",
            [](Promoted x, optional<double> order) { return vector_norm(x, order, {}, false); });
  table.add("_cdist_forward", distances);
  table.add("logsumexp", logsumexp);
}

}  // namespace vitrify::aten
