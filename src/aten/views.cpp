// Operations that only choose and rearrange the elements of one tensor.

#include "aten/indexing.h"
#include "aten/slicing.h"
#include "aten/table.h"
#include "graph/build.h"

namespace vitrify::aten {
namespace {

using std::optional;

Tensor permute(Tensor x, const Integers& dims) {
  Axes order;
  for (const int64_t dim : dims) order.push_back(x.axis(dim));
  return x.permute(order);
}

/// The length is the traced one, which PyTorch's guards have freed of its clamps.
Tensor slice(const Site& site, Tensor x, int64_t dim, const optional<Extent>& start,
             Ignored /*end*/, int64_t step) {
  const Extent length = site.traced().shape.at(x.axis(dim));
  return x.slice(dim, slice_start(start, x.size(dim)), length, length == 1 ? 1 : step);
}

/// The index is a tensor if it is a number that a loop carries.
Tensor select(Tensor x, int64_t dim, const Operand& index) {
  if (const Tensor* computed = index.tensor()) return x.take(dim, wrap(*computed, x.size(dim)));
  return x.slice(dim, position(index.extent(), x.size(dim)), 1).squeeze({x.axis(dim)});
}

Tensors split_with_sizes(Tensor x, const Shape& lengths, int64_t dim) {
  Tensors parts;
  Extent start = 0;
  for (const Extent& length : lengths) {
    parts.push_back(x.slice(dim, start, length));
    start += length;
  }
  return parts;
}

Tensors split(const Site& site, Tensor x, const Extent& length, int64_t dim) {
  Shape lengths(site.call.results.size(), length);
  lengths.back() = x.size(dim) - length * (std::ssize(lengths) - 1);
  return split_with_sizes(x, lengths, dim);
}

Tensors unbind(const Site& site, Tensor x, int64_t dim) {
  Tensors parts;
  for (int64_t i = 0; i < std::ssize(site.call.results); ++i) parts.push_back(select(x, dim, i));
  return parts;
}

Tensor diagonal(const Site& site, Tensor x, int64_t offset, int64_t rows, int64_t columns) {
  const Shape& shape = site.traced().shape;
  Axes from;
  for (int axis = 0, next = 0; axis < x.rank(); ++axis) {
    const bool is_crossed = axis == x.axis(rows) || axis == x.axis(columns);
    from.push_back(is_crossed ? op::Gather::indexed : next++);
  }
  if (x.axis(rows) > x.axis(columns)) offset = -offset;
  const Tensor i = iota(site.graph, shape.back());
  return x.gather(from, {offset < 0 ? i - offset : i, offset > 0 ? i + offset : i}, shape);
}

Tensor repeat(Tensor x, const Shape& times) {
  while (x.rank() < std::ssize(times)) x = x.unsqueeze(0);
  Shape single;
  Shape tiled;
  Shape joined;
  for (int axis = 0; axis < x.rank(); ++axis) {
    single.insert(single.end(), {1, x.size(axis)});
    tiled.insert(tiled.end(), {times.at(axis), x.size(axis)});
    joined.push_back(times[axis] * x.size(axis));
  }
  return x.reshape(single).broadcast(tiled).reshape(joined);
}

/// Reorders the last axes of `x`.
Tensor permute_last(const Tensor& x, const Axes& order) {
  Axes all = build::all_axes(x.rank() - static_cast<int>(order.size()));
  const auto first = static_cast<int>(all.size());
  for (const int axis : order) all.push_back(first + axis);
  return x.permute(all);
}

Tensor pixel_shuffle(const Site& site, Tensor x, int64_t factor) {
  const Extent channels = floor_div(x.size(-3), factor * factor);
  return permute_last(x.reshape_axes(-3, 1, {channels, factor, factor}), {0, 3, 1, 4, 2})
      .reshape(site.traced().shape);
}

Tensor pixel_unshuffle(const Site& site, Tensor x, int64_t factor) {
  const Shape blocks{floor_div(x.size(-2), factor), factor, floor_div(x.size(-1), factor), factor};
  return permute_last(x.reshape_axes(-2, 2, blocks), {1, 3, 0, 2}).reshape(site.traced().shape);
}

Tensor im2col(const Site& site, Tensor x, const Integers& kernel, const Integers& dilation,
              const Integers& padding, const Integers& stride) {
  const int first = x.axis(-2);
  for (int i = 0; i < 2; ++i) {
    const auto of_axis = [i](const Integers& values) { return for_each_axis(values, 2)[i]; };
    x = x.pad(first + i, of_axis(padding), of_axis(padding), Scalar::integer(x.dtype(), 0))
            .unfold(first + i, of_axis(kernel), of_axis(stride), of_axis(dilation));
  }
  return permute_last(x, {2, 3, 0, 1}).reshape(site.traced().shape);
}

}  // namespace

void add_views(Table& table) {
  table.add(
      "alias alias_copy clone contiguous detach detach_copy lift_fresh lift_fresh_copy "
      "_conj_physical _lazy_clone",
      [](Tensor x) { return x; });
  table.add(
      "view view_copy _unsafe_view reshape _reshape_copy squeeze squeeze.dim squeeze.dims "
      "squeeze_copy squeeze_copy.dim squeeze_copy.dims",
      [](const Site& site, Tensor x) { return x.reshape(site.traced().shape); });
  table.add("unsqueeze unsqueeze_copy", [](Tensor x, int64_t dim) { return x.unsqueeze(dim); });
  table.add("expand expand_copy",
            [](const Site& site, Tensor x) { return x.broadcast(site.traced().shape); });
  table.add("repeat", repeat);

  table.add("permute permute_copy", permute);
  table.add("t t_copy", [](Tensor x) { return x.rank() < 2 ? x : x.transpose(0, 1); });
  table.add("transpose.int transpose_copy.int",
            [](Tensor x, int64_t a, int64_t b) { return x.rank() == 0 ? x : x.transpose(a, b); });
  table.add("flip prims::rev", [](Tensor x, const Integers& dims) {
    for (const int axis : x.axes(dims)) x = x.flip(axis);
    return x;
  });
  table.add("pixel_shuffle", pixel_shuffle);
  table.add("pixel_unshuffle", pixel_unshuffle);
  table.add("channel_shuffle", [](Tensor x, int64_t groups) {
    const Shape grouped{groups, floor_div(x.size(1), groups)};
    return x.reshape_axes(1, 1, grouped).transpose(1, 2).reshape(x.shape());
  });

  table.add("slice.Tensor slice_copy.Tensor", slice);
  table.add("narrow_copy", [](Tensor x, int64_t dim, const Extent& start, const Extent& length) {
    return x.slice(dim, position(start, x.size(dim)), length);
  });
  table.add("select.int select_copy.int", select);
  table.add("split.Tensor split_copy.Tensor unsafe_split.Tensor", split);
  table.add("split_with_sizes split_with_sizes_copy unsafe_split_with_sizes", split_with_sizes);
  table.add("unbind.int unbind_copy.int", unbind);
  table.add("diagonal diagonal_copy", diagonal);
  table.add("unfold unfold_copy",
            [](Tensor x, int64_t dim, const Extent& size, const Extent& step) {
              return x.rank() == 0 ? x.unsqueeze(0) : x.unfold(dim, size, step);
            });
  table.add("im2col", im2col);
}

}  // namespace vitrify::aten
