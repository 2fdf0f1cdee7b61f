// Pooling. The input is viewed as windows, with one new last axis for each pooled one, and reduced.

#include <algorithm>

#include "aten/indexing.h"
#include "aten/table.h"

namespace vitrify::aten {
namespace {

using std::optional;

/// Windows that slide along one axis.
struct Sliding {
  int axis;
  Extent size;
  Extent stride;
  int64_t padding;
  int64_t dilation;
  bool ceil_mode;
  Extent count;

  /// What lies beyond the input reads as `fill`.
  Tensor padded(const Tensor& x, Scalar fill) const {
    const Extent needed = (count - 1) * stride + (size - 1) * dilation + 1 - padding - x.size(axis);
    const Extent most = ceil_mode ? padding + stride - 1 : padding;
    return x.pad(axis, padding, needed.is_constant() ? max(needed, 0) : most, fill);
  }

  Tensor windows(const Tensor& padded, Scalar /*fill*/) const {
    return padded.unfold(axis, size, stride, dilation).slice(axis, 0, count);
  }

  /// For each window, its number of elements, with or without those of the padding.
  Operand elements(const Tensor& x, bool with_padding) const {
    if (!ceil_mode && (with_padding || padding == 0)) return size;
    const int64_t margin = with_padding ? padding : 0;
    const Tensor start = iota(x.graph(), count).along(axis, x.rank()) * stride - padding;
    return minimum(start + size, x.size(axis) + margin) - maximum(start, -margin);
  }
};

std::vector<Sliding> sliding(const Shape& pooled, const Tensor& x, int spatial, const Shape& kernel,
                             const Shape& strides, const Integers& padding,
                             const Integers& dilations, bool ceil_mode) {
  const auto entry = [](const Shape& list, int i) { return list.at(list.size() == 1 ? 0 : i); };
  std::vector<Sliding> axes;
  for (int i = 0; i < spatial; ++i) {
    const int axis = x.axis(i - spatial);
    axes.push_back({axis, entry(kernel, i), entry(strides.empty() ? kernel : strides, i),
                    for_each_axis(padding, spatial)[i], for_each_axis(dilations, spatial)[i],
                    ceil_mode, pooled.at(axis)});
  }
  return axes;
}

/// `count` windows that cover one axis as evenly as they can, and may overlap.
struct Adaptive {
  int axis;
  Extent length;
  Extent count;

  Tensor windows(const Tensor& x, Scalar fill) const {
    if (const auto size = divide_exactly(length, count)) return x.unfold(axis, *size, *size);
    Graph& graph = x.graph();
    const Extent longest = min(ceil_div(length, count) + 1, length);
    const Tensor index = starts(graph).unsqueeze(1) + iota(graph, longest);
    const Tensor taken = x.take(axis, minimum(index, length - 1));
    Shape laid(taken.rank() - axis, 1);
    std::ranges::copy(index.shape(), laid.begin());
    const Tensor is_inside = (index < ends(graph).unsqueeze(1)).reshape(laid);
    return where(is_inside, taken, Tensor(graph, graph.add(op::Constant{fill})))
        .move_axis(axis + 1, -1);
  }

  Operand elements(const Tensor& x, bool /*with_padding*/) const {
    if (const auto size = divide_exactly(length, count)) return *size;
    return (ends(x.graph()) - starts(x.graph())).along(axis, x.rank());
  }

  Tensor starts(Graph& graph) const { return iota(graph, count) * length / count; }
  Tensor ends(Graph& graph) const {
    return (iota(graph, count) * length + (length + count - 1)) / count;
  }
};

std::vector<Adaptive> adaptive(const Shape& pooled, const Tensor& x, int spatial) {
  std::vector<Adaptive> axes;
  for (const int axis : x.axes_from(x.rank() - spatial)) {
    axes.push_back({axis, x.size(axis), pooled.at(axis)});
  }
  return axes;
}

/// `count` windows at uneven distances, which a random number in [0, 1) shifts in each channel.
struct Fractional {
  int axis;
  Extent size;
  Extent count;
  Tensor shift;  ///< It has the axes that are not pooled.

  Tensor windows(const Tensor& x, Scalar /*fill*/) const {
    Graph& graph = x.graph();
    Shape laid = shift.shape();
    laid.resize(x.rank() + 1, 1);
    const Tensor u = shift.reshape(laid);
    const Extent room = x.size(axis) - size;
    const Tensor step = Operand(room).to(graph, u.dtype()) / max(count - 1, 1);
    const Tensor i = iota(graph, count).along(axis, u.rank());
    const Tensor start = ((i.to(u.dtype()) + u) * step).to(DType::I64) - (u * step).to(DType::I64);
    const Tensor index = where(i < count - 1, start, room) + iota(graph, size);

    Shape whole = x.shape();
    std::ranges::copy(shift.shape(), whole.begin());
    Shape result = whole;
    result[axis] = count;
    result.push_back(size);
    return x.broadcast(whole).gather(indexed_along(x, axis), {index}, result);
  }
};

template <typename Axis>
Tensor windows(Tensor x, const std::vector<Axis>& axes, Scalar fill) {
  // All padding comes first, so that it is one halo around the input, not around its windows.
  if constexpr (std::is_same_v<Axis, Sliding>) {
    for (const Axis& axis : axes) x = axis.padded(x, fill);
  }
  for (const Axis& axis : axes) x = axis.windows(x, fill);
  return x;
}

/// The maxima and their positions within a channel: the first maximum's, or the last NaN's.
template <typename Axis>
Results maxima(const Site& site, const Tensor& x, const std::vector<Axis>& axes) {
  const Tensor values = windows(x, axes, Scalar::lowest(x.dtype()));
  const Axes within = values.axes_from(x.rank());
  const Tensor largest = values.max(within);
  if (!site.uses(1)) return {largest.squeeze(within)};

  Shape plane = x.shape();
  std::fill_n(plane.begin(), axes.front().axis, 1);
  const Tensor positions =
      windows(iota(site.graph, product(plane)).reshape(plane), axes, Scalar::highest(DType::I64));
  const Tensor first = where(equal(values, largest), positions, INT64_MAX).min(within);
  const Tensor last_nan = where(is_nan(values), positions, 0).max(within);
  return {largest.squeeze(within), where(is_nan(largest), last_nan, first).squeeze(within)};
}

/// Divides each window's entry of `sums` by its number of elements.
template <typename Axis>
Tensor per_element(const Tensor& sums, const Tensor& x, const std::vector<Axis>& axes,
                   bool with_padding, optional<int64_t> divisor) {
  if (divisor) return sums / *divisor;
  Tensor elements = Operand(1).to(x.graph(), x.dtype());
  for (const Axis& axis : axes) {
    elements = elements * axis.elements(x, with_padding).to(x.graph(), x.dtype());
  }
  return sums / elements;
}

template <typename Axis>
Tensor averages(const Tensor& x, const std::vector<Axis>& axes, bool with_padding,
                optional<int64_t> divisor) {
  const Tensor values = windows(x, axes, Scalar::integer(x.dtype(), 0));
  const Axes within = values.axes_from(x.rank());
  return per_element(values.sum(within).squeeze(within), x, axes, with_padding, divisor);
}

/// A tensor like `x`, in which each window's entry of `shares` is added to all of its elements.
template <typename Axis>
Tensor share_out(Tensor shares, const Tensor& x, const std::vector<Axis>& axes) {
  const int first = axes.front().axis;
  Shape plane = x.shape();
  std::fill_n(plane.begin(), first, 1);
  // Places count from 1, which leaves place 0 for the padding.
  const Extent area = product(plane);
  const Tensor places =
      windows(iota(x.graph(), area).reshape(plane) + 1, axes, Scalar::integer(DType::I64, 0));
  while (shares.rank() < places.rank()) shares = shares.unsqueeze(-1);
  Shape flat = x.shape();
  flat.resize(first);
  flat.push_back(area + 1);
  const Tensor zeros = Operand(0).to(x.graph(), x.dtype()).broadcast(flat);
  return scatter_along(zeros, first, places, shares, ElementOp::Add)
      .slice(first, 1, area)
      .reshape(x.shape());
}

template <int spatial>
Results max_pool(const Site& site, Wide x, const Shape& kernel, const Shape& strides,
                 const Integers& padding, const Integers& dilations, bool ceil_mode) {
  return maxima(
      site, x,
      sliding(site.traced().shape, x, spatial, kernel, strides, padding, dilations, ceil_mode));
}

template <int spatial>
Tensor average_pool(const Site& site, Wide x, const Shape& kernel, const Shape& strides,
                    const Integers& padding, bool ceil_mode, bool with_padding,
                    optional<int64_t> divisor) {
  return averages(
      x, sliding(site.traced().shape, x, spatial, kernel, strides, padding, {1}, ceil_mode),
      with_padding, divisor);
}

template <int spatial>
Results adaptive_max_pool(const Site& site, Wide x) {
  return maxima(site, x, adaptive(site.traced().shape, x, spatial));
}

template <int spatial>
Results fractional_max_pool(const Site& site, Tensor x, const Integers& kernel, Ignored /*size*/,
                            Tensor samples) {
  support_only(x.dtype() == DType::F32 || x.dtype() == DType::F64,
               "eager places its windows in 16-bit arithmetic");
  const int first = x.axis(-spatial);
  Shape leading = x.shape();
  leading.resize(first);
  samples = samples.slice(0, 0, first == 1 ? Extent(1) : x.size(0));
  std::vector<Fractional> axes;
  for (int i = 0; i < spatial; ++i) {
    // In two dimensions the width's number comes first.
    const Tensor shift = samples.slice(2, spatial == 2 ? 1 - i : i, 1).reshape(leading);
    axes.push_back(
        {first + i, for_each_axis(kernel, spatial)[i], site.traced().shape.at(first + i), shift});
  }
  return maxima(site, x, axes);
}

template <int spatial>
Tensor adaptive_average_pool(const Site& site, Wide x) {
  const std::vector<Adaptive> axes = adaptive(site.traced().shape, x, spatial);
  const auto is_even = [](const Adaptive& axis) {
    return divide_exactly(axis.length, axis.count).has_value();
  };
  if (std::ranges::all_of(axes, is_even)) return averages(x, axes, false, std::nullopt);
  // Uneven windows are gathered, so each axis leaves less for the next.
  Tensor result = x;
  for (const Adaptive& axis : axes)
    result = averages(result, std::vector{axis}, false, std::nullopt);
  return result;
}

template <int spatial>
Tensor average_pool_backward(Wide gradient, Wide x, const Shape& kernel, const Shape& strides,
                             const Integers& padding, bool ceil_mode, bool with_padding,
                             optional<int64_t> divisor) {
  const auto axes = sliding(gradient.shape(), x, spatial, kernel, strides, padding, {1}, ceil_mode);
  return share_out(per_element(gradient, x, axes, with_padding, divisor), x, axes);
}

template <int spatial>
Tensor adaptive_average_pool_backward(Wide gradient, Wide x) {
  const auto axes = adaptive(gradient.shape(), x, spatial);
  return share_out(per_element(gradient, x, axes, false, std::nullopt), x, axes);
}

}  // namespace

void add_pooling(Table& table) {
  table.add("max_pool1d max_pool1d_with_indices", max_pool<1>);
  table.add("max_pool2d max_pool2d_with_indices", max_pool<2>);
  table.add("max_pool3d max_pool3d_with_indices", max_pool<3>);
  table.add("avg_pool2d", average_pool<2>);
  table.add("avg_pool3d", average_pool<3>);
  table.add("adaptive_max_pool2d", adaptive_max_pool<2>);
  table.add("adaptive_max_pool3d", adaptive_max_pool<3>);
  table.add("fractional_max_pool2d", fractional_max_pool<2>);
  table.add("fractional_max_pool3d", fractional_max_pool<3>);
  table.add("_adaptive_avg_pool2d", adaptive_average_pool<2>);
  table.add("_adaptive_avg_pool3d", adaptive_average_pool<3>);

  table.add("avg_pool2d_backward", average_pool_backward<2>);
  table.add("avg_pool3d_backward", average_pool_backward<3>);
  table.add("_adaptive_avg_pool2d_backward", adaptive_average_pool_backward<2>);
  table.add("_adaptive_avg_pool3d_backward", adaptive_average_pool_backward<3>);
}

}  // namespace vitrify::aten
