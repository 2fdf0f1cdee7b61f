// Writes at indices that come from tensors.

#include <algorithm>
#include <cmath>
#include <map>

#include "aten/indexing.h"
#include "aten/scans.h"
#include "aten/table.h"
#include "graph/views.h"

namespace vitrify::aten {
namespace {

using enum ElementOp;
using std::optional;

Tensor number(const Tensor& like, const Operand& value) {
  return value.to(like.graph(), like.dtype());
}

bool is_mask(const optional<Tensor>& index) {
  return index && (index->dtype() == DType::Bool || index->dtype() == DType::U8);
}

/// For each true element of `mask`, how many come before it in row-major order. Zero for the rest.
Tensor rank_among_true(const Tensor& mask) {
  // A mask is often one flag for each row, expanded along it. Then only the rows are counted.
  Graph& graph = mask.graph();
  const Shape stored = graph.shape(without_broadcast(graph, mask.value()));
  Tensor rows = mask;
  Shape row(mask.rank(), 1);
  for (int axis = mask.rank() - 1; axis >= 0 && stored[axis] == 1; --axis) {
    if (!provably_less_equal(1, mask.size(axis))) break;
    rows = rows.slice(axis, 0, 1);
    row[axis] = mask.size(axis);
  }
  const Tensor earlier = running_sum(rows.flatten().to(DType::I64)).reshape(rows.shape()) - 1;
  return where(rows, earlier * product(row) + iota(graph, product(row)).reshape(row), 0);
}

/// `x[:, mask] = values`, where the mask's first axis is `first`. One axis of the values stands for
/// all of the mask's: it is broadcast, or has an entry for each true element.
Tensor put_by_mask(const Tensor& x, int first, const Tensor& mask, Tensor values, bool accumulate) {
  const int trailing = x.rank() - first - mask.rank();
  require(trailing >= 0 && values.rank() <= first + 1 + trailing, "there are too many dimensions");
  for (int axis = 0; axis < mask.rank(); ++axis) {
    x.graph().require_equal(mask.size(axis), x.size(first + axis), "a mask's size");
  }
  while (values.rank() < first + 1 + trailing) values = values.unsqueeze(0);
  const Extent count = values.size(first);
  if (count == 1) {
    values = values.reshape_axes(first, 1, Shape(mask.rank(), 1));
  } else {
    const Tensor chosen = mask.to(DType::I64).sum(mask.axes_from(0));
    Tensor index = where(equal(chosen, count), rank_among_true(mask), -1);
    if (!provably_less_equal(2, count)) {
      // One value is broadcast. And the elements that are kept read one too, so there must be one.
      index = where(equal(number(chosen, count), 1), 0, index);
      values = values.pad(first, 0, 1, Scalar::integer(values.dtype(), 0));
    }
    values = values.take(first, index);
  }
  Shape laid = mask.shape();
  laid.insert(laid.end(), trailing, 1);
  if (accumulate) values = (x.widen() + values.widen()).to(x.dtype());
  return where(mask.reshape(laid), values, x);
}

Tensor index_put(Tensor x, const Indices& indices, Stored values, bool accumulate) {
  const auto mask = std::ranges::find_if(indices, is_mask);
  if (mask != indices.end() && std::ranges::count_if(indices, &optional<Tensor>::has_value) == 1) {
    const auto first = static_cast<int>(mask - indices.begin());
    return put_by_mask(x, first, (*mask)->to(DType::Bool), values, accumulate);
  }
  return scatter(x, select_advanced(x, indices), values, accumulate ? optional(Add) : std::nullopt);
}

Tensor masked_scatter(Tensor x, Tensor mask, Tensor source) {
  require(mask.dtype() == DType::Bool && source.dtype() == x.dtype(), "the dtypes do not match");
  mask = mask.broadcast(common_shape({x, mask}));
  Tensor index = rank_among_true(mask);
  source = source.flatten();
  const Extent count = source.size(0);
  if (!provably_less_equal(1, count)) {
    // The elements that are kept read one too, so there must be one.
    source = source.pad(0, 0, 1, Scalar::integer(x.dtype(), 0));
    index = where(mask & (index >= count), -1, index);
  }
  return where(mask, source.take(0, index), x);
}

ElementOp function_named(const std::string& how) {
  static const std::map<std::string, ElementOp> functions{
      {"sum", Add}, {"add", Add},  {"mean", Add}, {"prod", Mul}, {"multiply", Mul},
      {"max", Max}, {"amax", Max}, {"min", Min},  {"amin", Min}};
  require(functions.contains(how), "there is no reduction called {}", how);
  return functions.at(how);
}

/// The elements of `x` that an operation writes, and what it writes there.
struct Write {
  Write(const Tensor& x, Selection where_to, const Tensor& what)
      : shape(x.shape()),
        target(at_least_vector(x)),
        selection(std::move(where_to)),
        updates(what) {
    require(what.dtype() == x.dtype(), "the dtypes do not match");
  }

  Tensor apply(optional<ElementOp> function = std::nullopt) const {
    return scatter(target, selection, updates, function).reshape(shape);
  }

  /// Unless `include_self`, an element that gets an update loses its own value.
  Tensor reduce(const std::string& how, bool include_self) const {
    const ElementOp function =
        target.dtype() == DType::Bool ? on_bools(function_named(how)) : function_named(how);
    Tensor result = target.widen();
    if (!include_self) {
      Graph& graph = result.graph();
      const Value neutral = graph.add(op::Constant{identity(function, result.dtype())});
      result = scatter(result, selection, {graph, neutral});
    }
    result = scatter(result, selection, updates, function);
    return (how == "mean" ? divide_by_count(result, include_self) : result).reshape(shape);
  }

  Tensor divide_by_count(const Tensor& sums, bool include_self) const {
    const Tensor own = number(sums, include_self).broadcast(sums.shape());
    const Tensor count = maximum(scatter(own, selection, number(sums, 1), Add), 1);
    if (is_float(sums.dtype())) return sums / count;
    return sums / count - (fmod(sums, count) < 0).to(sums.dtype());
  }

  Shape shape;
  Tensor target;
  Selection selection;
  Tensor updates;
};

/// One index for each slice of `source`.
Write by_slices(const Tensor& x, int64_t dim, const Tensor& index, const Tensor& source) {
  require(index.rank() <= 1, "the index must be a vector");
  const Selection selection = select_along(at_least_vector(x), dim, index.flatten());
  return {x, selection, source};
}

/// As `by_slices`, for a source that is not broadcast.
Write by_whole_slices(const Tensor& x, int64_t dim, const Tensor& index, const Tensor& source) {
  Write write = by_slices(x, dim, index, source);
  const Shape given = at_least_vector(source).shape();
  require(given.size() == write.selection.shape.size(), "the ranks do not match");
  for (size_t axis = 0; axis < given.size(); ++axis) {
    x.graph().require_equal(given[axis], write.selection.shape[axis], "the source's size");
  }
  return write;
}

/// One index for each element. A source with dimensions may be larger than the index.
Write by_elements(const Tensor& x, int64_t dim, const Tensor& index, Tensor source) {
  const Tensor target = at_least_vector(x);
  const Shape shape = at_least_vector(index).shape();
  for (int axis = 0; axis < source.rank() && product(shape) != 0; ++axis) {
    require(source.rank() == std::ssize(shape), "the ranks do not match");
    source = source.slice(axis, 0, shape[axis]);
  }
  return {x, {indexed_along(target, dim), {index}, shape}, source};
}

Tensor index_add(Wide x, int64_t dim, Tensor index, Wide source, Promoted alpha) {
  return by_whole_slices(x, dim, index, source * alpha).apply(Add);
}

Tensor index_fill(Tensor x, int64_t dim, Tensor index, Stored value) {
  return by_slices(x, dim, wrap(index, at_least_vector(x).size(dim)), value).apply();
}

Tensor put(Tensor x, Tensor index, Tensor source, bool accumulate) {
  const Tensor flat = x.flatten();
  return by_whole_slices(flat, 0, wrap(index.flatten(), flat.size(0)), source.flatten())
      .apply(accumulate ? optional(Add) : std::nullopt)
      .reshape(x.shape());
}

template <int spatial>
Tensor max_unpool(const Site& site, Tensor x, Tensor positions) {
  const auto by_channel = [](const Tensor& image) {
    return image.reshape_axes(-spatial, spatial,
                              {image.count(image.axes_from(image.rank() - spatial))});
  };
  return scatter_along(by_channel(site.full(0)), -1, by_channel(positions), by_channel(x))
      .reshape(site.traced().shape);
}

/// How the windows of `im2col` lie along one axis.
struct Windows {
  int64_t taps;
  int64_t dilation;
  int64_t padding;
  int64_t stride;
  Extent size;

  Extent count() const {
    return floor_div(size + 2 * padding - (taps - 1) * dilation - 1, stride) + 1;
  }
};

/// The sum, over the taps along axis 1, of the windows along the last axis but one. Each row of the
/// result looks up the window that reaches it, so all are read in one pass.
Tensor fold_rows(const Tensor& x, const Windows& windows) {
  optional<Tensor> sums;
  for (int64_t tap = 0; tap < windows.taps; ++tap) {
    const Tensor start = iota(x.graph(), windows.size) + (windows.padding - tap * windows.dilation);
    const Tensor number = clamp(start / windows.stride, 0, windows.count() - 1);
    const Tensor rows = x.slice(1, tap, 1).squeeze({1}).take(-2, number);
    const Tensor term = where(equal(number * windows.stride, start).unsqueeze(1), rows, 0);
    sums = sums ? *sums + term : term;
  }
  return sums.value();
}

/// The same for the last axis, along which the vectors lie: each tap is a slice of the result.
Tensor fold_columns(const Tensor& x, const Windows& windows) {
  const Extent padded = windows.size + 2 * windows.padding;
  if (windows.taps == windows.stride && windows.dilation == 1 &&
      windows.count() * windows.taps == padded) {
    return x.move_axis(1, -1)
        .reshape_axes(-2, 2, {padded})
        .slice(-1, windows.padding, windows.size);
  }
  Tensor sums = number(x, 0).broadcast({x.size(0), x.size(2), padded});
  for (int64_t tap = 0; tap < windows.taps; ++tap) {
    const Tensor part = x.slice(1, tap, 1).squeeze({1});
    const int64_t start = tap * windows.dilation;
    if (windows.stride == 1) {
      sums = sums +
             part.pad(-1, start, padded - start - windows.count(), Scalar::integer(x.dtype(), 0));
    } else {
      sums = sums.apply(op::Scatter{{0, 1, 2}, {0, 0, start}, {1, 1, windows.stride}, Add}, {part});
    }
  }
  return sums.slice(-1, windows.padding, windows.size);
}

/// Adds each element of each window to the place from which `im2col` would have read it.
Tensor col2im(const Site& site, Wide columns, Ignored /*size*/, const Integers& kernel,
              const Integers& dilation, const Integers& padding, const Integers& stride) {
  const Shape& shape = site.traced().shape;
  const auto along = [&](int i) {
    const auto own = [&](const Integers& values) { return for_each_axis(values, 2)[i]; };
    return Windows{own(kernel), own(dilation), own(padding), own(stride), shape.end()[i - 2]};
  };
  const Windows down = along(0);
  const Windows across = along(1);
  const Extent channels = product(std::span(shape).first(shape.size() - 2));
  const Tensor x =
      columns.reshape({channels, down.taps, across.taps, down.count(), across.count()});
  return fold_columns(fold_rows(x, down), across).reshape(shape);
}

/// For each of `count` places, how many of `bounds` are at or before it. None may exceed `count`.
Tensor bounds_passed(const Tensor& bounds, const Extent& count) {
  const Tensor zero = Operand(0).to(bounds.graph(), DType::I64);
  const Tensor marks = scatter_along(zero.broadcast({count + 1}), 0, bounds, zero + 1, Add);
  return running_sum(marks.slice(0, 0, count));
}

/// Each position, as many times as `repeats` says.
Tensor repeated_positions(Tensor repeats, const optional<Extent>& total) {
  support_only(total.has_value(), "its size depends on data unless output_size is given");
  const Tensor counts = as_index(repeats);
  const Tensor is_valid = equal(counts.sum({0}), *total) & (counts >= 0);
  return bounds_passed(where(is_valid, running_sum(counts), -1), *total).to(repeats.dtype());
}

/// Counts the elements in equal bins. One more bin takes those that lie outside.
Tensor histogram(Tensor x, int64_t bins, double low, double high) {
  support_only(x.dtype() == DType::F32 || x.dtype() == DType::F64, "eager rounds its counts");
  support_only(low < high && std::isfinite(high - low), "the range comes from the data");
  // Updates of one element run in order, so many elements are counted in parts.
  constexpr int64_t most_parts = 16;
  const Extent count = product(x.shape());
  const int64_t parts =
      std::clamp<int64_t>(x.graph().estimate(count) / 64 / (bins + 1), 1, most_parts);
  const Extent each = ceil_div(count, parts);
  x = x.flatten();
  const Tensor place = (x - low) * bins / (number(x, high) - low);
  const Tensor bin = where((x >= low) & (x <= high), minimum(floor(place), bins - 1), bins)
                         .to(DType::I64)
                         .pad(0, 0, each * parts - count, Scalar::integer(DType::I64, bins))
                         .reshape({parts, each});
  const Tensor zero = Operand(0).to(x.graph(), DType::I64);
  return scatter_along(zero.broadcast({parts, bins + 1}), 1, bin, zero + 1, Add)
      .sum({0})
      .flatten()
      .slice(0, 0, bins)
      .to(x.dtype());
}

/// Whether `offsets` counts up from 0 in steps of `length`, as it does for a matrix of indices.
bool are_even(const Tensor& offsets, const Extent& length) {
  return offsets.value() ==
         (iota(offsets.graph(), offsets.size(0)) * length).to(offsets.dtype()).value();
}

Tensor embedding_bag(const Site& site, Tensor weight, Tensor indices, Tensor offsets,
                     Ignored /*scale_grad_by_freq*/, int64_t mode, Ignored /*sparse*/,
                     optional<Wide> scales, Ignored /*include_last_offset*/, int64_t padding) {
  support_only(site.uses(0), "only PyTorch computes what gradients need");
  require(indices.rank() == 1 && offsets.rank() == 1, "the indices and offsets must be vectors");
  require(mode >= 0 && mode <= 2 && (mode == 0 || !scales), "the mode is invalid");
  const Extent count = indices.size(0);
  if (count == 0) return site.full(0);
  const Extent bags = site.traced().shape.at(0);
  Tensor rows = weight.take(0, indices).widen();
  if (scales) rows = rows * scales->unsqueeze(1);
  const optional<Extent> length =
      provably_less_equal(1, bags) ? divide_exactly(count, bags) : std::nullopt;
  if (mode != 2 && padding < 0 && length && are_even(offsets, *length)) {
    const Tensor sums = rows.reshape_axes(0, 1, {bags, *length}).sum({1}).squeeze({1});
    return mode == 1 ? sums / maximum(number(sums, *length), 1) : sums;
  }

  const Tensor bounds = as_index(offsets);
  const Tensor total = number(bounds, count).reshape({1});
  const Tensor starts =
      checked(bounds.slice(0, 0, bags), ((bounds >= 0) & (bounds <= count)).min({0}).reshape({}));
  const Tensor ends = concat({bounds.slice(0, 0, bags), total}, 0).slice(0, 1, bags);
  const auto fold = [&](ElementOp function, const Tensor& x, const Tensor& up_to) {
    return x.apply(op::ReduceRanges{function, 0}, {starts, up_to});
  };
  const Tensor counts = not_equal(indices.to(DType::I64), padding);
  const Tensor sizes =
      (padding < 0 ? ends - starts : fold(Add, counts.to(DType::I64), ends)).unsqueeze(1);
  if (mode == 2) {
    // As in eager, a NaN counts only in a bag's first row.
    const Tensor lowest(site.graph, site.graph.add(op::Constant{Scalar::lowest(rows.dtype())}));
    const Tensor places = where(counts, iota(site.graph, count), count - 1);
    const Tensor first = indices.take(0, minimum(fold(Min, places, ends), count - 1));
    const Tensor first_row = weight.take(0, first).widen();
    const Tensor most = fold(Max, where(counts.unsqueeze(1) & ~is_nan(rows), rows, lowest), ends);
    return where(sizes > 0, where(is_nan(first_row), first_row, most), 0);
  }
  // Eager gives what lies beyond the last offset to the last bag. But its fast sum, which an
  // argument after the schema's says that it would use, leaves that out, though a mean counts it.
  const auto& arguments = site.call.arguments;
  const bool is_fast = arguments.size() > 9 && read(site, arguments[9], As<bool>{});
  const Tensor sums = fold(Add, padding < 0 ? rows : where(counts.unsqueeze(1), rows, 0),
                           is_fast ? concat({bounds, total}, 0).slice(0, 1, bags) : ends);
  return mode == 1 ? sums / maximum(sizes, 1).to(sums.dtype()) : sums;
}

Tensor reduce_ranges(Tensor x, int64_t dim, Tensor starts, Tensor ends, const std::string& how) {
  const ElementOp function = function_named(how);
  return x.widen().apply(op::ReduceRanges{function, x.axis(dim)}, {starts, ends});
}

}  // namespace

void add_scatters(Table& table) {
  table.add(
      "index_put index_put.hacked_twin _unsafe_index_put _unsafe_index_put.hacked_twin "
      "_index_put_impl",
      index_put);
  table.add("masked_scatter", masked_scatter);
  table.add("put", put);

  table.add("index_copy", [](Tensor x, int64_t dim, Tensor index, Tensor source) {
    require(index.dtype() == DType::I64, "the index must be int64");
    return by_whole_slices(x, dim, index, source).apply();
  });
  table.add("index_fill.int_Scalar index_fill.int_Tensor", index_fill);
  table.add("index_add", index_add);
  table.add("index_reduce", [](Tensor x, int64_t dim, Tensor index, Tensor source,
                               const std::string& how, bool include_self) {
    return by_whole_slices(x, dim, index, source).reduce(how, include_self);
  });

  table.add("scatter.src scatter.value", [](Tensor x, int64_t dim, Tensor index, Stored source) {
    return by_elements(x, dim, index, source).apply();
  });
  table.add("scatter_add", [](Tensor x, int64_t dim, Tensor index, Tensor source) {
    return by_elements(x, dim, index, source).apply(Add);
  });
  table.add("scatter.reduce scatter.value_reduce",
            [](Tensor x, int64_t dim, Tensor index, Stored source, const std::string& how) {
              return by_elements(x, dim, index, source).reduce(how, true);
            });
  table.add("scatter_reduce.two", [](Tensor x, int64_t dim, Tensor index, Tensor source,
                                     const std::string& how, bool include_self) {
    return by_elements(x, dim, index, source).reduce(how, include_self);
  });

  table.add("max_unpool2d", max_unpool<2>);
  table.add("max_unpool3d", max_unpool<3>);
  table.add("col2im", col2im);
  table.add("repeat_interleave.Tensor", repeated_positions);
  table.add("vitrify::reduce_ranges", reduce_ranges);
  table.add("histc", histogram);
  table.add("_embedding_bag _embedding_bag_forward_only", embedding_bag);
}

}  // namespace vitrify::aten
