// Sorting, and choosing elements by their rank.

#include <limits>

#include "aten/indexing.h"
#include "aten/scans.h"
#include "aten/table.h"

namespace vitrify::aten {
namespace {

using enum op::Sort::Order;

/// From this length on eager sorts a vector of integers by radix, which happens to be stable.
constexpr int64_t least_radix_length = 32768;

Tensor pick(const Tensor& x, int axis, const Tensor& positions) {
  return x.gather(indexed_along(x, axis), {positions}, positions.shape());
}

/// The first `count` values in order, and their positions.
Tensors leading(const Tensor& source, int64_t dim, const Extent& count, bool descending,
                op::Sort::Order order) {
  const Tensor x = at_least_vector(source);
  const Tensor positions = x.widen().apply(op::Sort{x.axis(dim), count, descending, order});
  const Shape shape = source.rank() == 0 ? Shape{} : positions.shape();
  return {pick(x, x.axis(dim), positions).reshape(shape), positions.reshape(shape)};
}

Tensors sort(Tensor x, std::optional<bool> stable, int64_t dim, bool descending) {
  const Extent length = at_least_vector(x).size(dim);
  const bool by_radix = x.rank() == 1 && is_integer(x.dtype()) && !descending &&
                        x.graph().estimate(length) >= least_radix_length;
  return leading(x, dim, length, descending,
                 stable.value_or(false) || by_radix ? Stable : Unstable);
}

/// The greatest of the `k` least. Which of several equal elements eager names is an accident of
/// its algorithm, so the position is left to it.
Tensor kth_value(const Site& site, Wide source, const Extent& k, int64_t dim) {
  const Tensor x = at_least_vector(source);
  site.graph.require_less_equal(1, k, "the rank of the element");
  return leading(x, dim, k, false, Any)[0].max({x.axis(dim)}).reshape(site.traced().shape);
}

/// The lower of the two middle elements, or the first NaN.
Tensors median_along(const Site& site, Wide source, int64_t dim) {
  const Tensor x = at_least_vector(source);
  const int axis = x.axis(dim);
  const Extent length = x.size(axis);
  const Extent middle = floor_div(length - 1, 2);
  // Selecting is far cheaper than sorting. Of equal elements, it is the one that a stable sort
  // would put there.
  const Tensor value = leading(x, axis, middle + 1, false, Any)[0].max({axis});
  const Tensor rank = middle - (x < value).to(DType::I64).sum({axis});
  const Tensor passed = running_sum(equal(x, value).to(DType::I32), axis).to(DType::I64);
  Tensor position = (passed <= rank).to(DType::I64).sum({axis});
  if (is_float(x.dtype())) {
    const Tensor positions = iota(site.graph, length).along(axis, x.rank());
    const Tensor first_nan = where(is_nan(x), positions, length).min({axis});
    position = where(first_nan < length, first_nan, position);
  }
  const Shape& shape = site.traced().shape;
  return {pick(x, axis, position).reshape(shape), position.reshape(shape)};
}

Tensor median(const Site& site, Wide source) {
  const Tensor x = source.flatten();
  support_only(x.size(0) != 0, "an empty tensor has no median");
  const Tensor middle = kth_value(site, {x}, floor_div(x.size(0) + 1, 2), 0);
  if (!is_float(x.dtype())) return middle;
  return where(is_nan(x).max({0}).reshape({}), std::numeric_limits<double>::quiet_NaN(), middle);
}

/// Where all the elements are NaN, the position is an accident as for `kth_value`.
Tensor median_without_nan(const Site& site, Wide source, int64_t dim) {
  const Tensor x = at_least_vector(source);
  const int axis = x.axis(dim);
  const Tensor numbers = (~is_nan(x)).to(DType::I64).sum({axis});
  const Tensor middle = map(ElementOp::ShiftRight, {maximum(numbers - 1, 0), 1});
  return pick(x, axis, pick(sort(x, false, axis, false)[1], axis, middle))
      .reshape(site.traced().shape);
}

}  // namespace

void add_sorting(Table& table) {
  table.add("sort.stable", sort);
  table.add("sort",
            [](Tensor x, int64_t dim, bool descending) { return sort(x, false, dim, descending); });
  table.add("topk", [](Tensor x, const Extent& k, int64_t dim, bool largest, bool sorted) {
    require(x.dtype() != DType::Bool, "eager has no topk of bools");
    return leading(x, dim, k, largest, sorted ? Sorted : Any);
  });
  table.add("kthvalue", kth_value);
  table.add("median", median);
  table.add("median.dim", median_along);
  table.add("nanmedian",
            [](const Site& site, Wide x) { return median_without_nan(site, {x.flatten()}, 0); });
  table.add("nanmedian.dim", median_without_nan);
}

}  // namespace vitrify::aten
