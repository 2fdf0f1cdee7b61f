// Tensors put together from parts: joined, padded, or with a region replaced.

#include <algorithm>

#include "aten/indexing.h"
#include "aten/slicing.h"
#include "aten/table.h"
#include "graph/build.h"

namespace vitrify::aten {
namespace {

Tensor cat(const std::vector<Stored>& tensors, int64_t dim) {
  Tensors parts;
  for (const Tensor& tensor : tensors) {
    // An empty vector may stand among tensors of any rank.
    if (tensor.shape() != Shape{0}) parts.push_back(tensor);
  }
  return concat(parts, dim);
}

Tensor stack(const std::vector<Stored>& tensors, int64_t dim) {
  Tensors parts;
  for (const Tensor& tensor : tensors) parts.push_back(tensor.unsqueeze(dim));
  return concat(parts, dim);
}

Tensor roll(Tensor x, const Shape& shifts, const Integers& dims) {
  if (dims.empty()) return roll(x.flatten(), shifts, {0}).reshape(x.shape());
  require(shifts.size() == dims.size(), "each dimension needs its shift");
  for (size_t i = 0; i < dims.size(); ++i) {
    const Extent size = x.size(dims[i]);
    const Extent moved = mod(shifts[i], size);
    x = concat({x.slice(dims[i], size - moved, moved), x.slice(dims[i], 0, size - moved)}, dims[i]);
  }
  return x;
}

/// Amounts of padding for each axis, split into what is added and what is then cut off.
class Margins {
 public:
  /// `amounts` are PyTorch's: before and after the last axis, then the one before it, and so on.
  Margins(const Tensor& x, const Shape& amounts)
      : before(x.rank(), 0), after(before), cut_before_(before), cut_after_(before) {
    require(amounts.size() % 2 == 0 && amounts.size() <= 2 * before.size(),
            "the padding does not suit the rank");
    for (size_t i = 0; i < amounts.size(); ++i) {
      const size_t axis = before.size() - 1 - i / 2;
      const Extent added = max(amounts[i], 0);
      (i % 2 == 0 ? before : after)[axis] = added;
      (i % 2 == 0 ? cut_before_ : cut_after_)[axis] = added - amounts[i];
    }
  }

  Tensor cut(Tensor x) const {
    for (int axis = 0; axis < x.rank(); ++axis) {
      x = x.slice(axis, cut_before_[axis], x.size(axis) - cut_before_[axis] - cut_after_[axis]);
    }
    return x;
  }

  Shape before;
  Shape after;

 private:
  Shape cut_before_;
  Shape cut_after_;
};

Tensor constant_pad(Tensor x, const Shape& amounts, Scalar fill) {
  const Margins margins(x, amounts);
  return margins.cut(
      {x.graph(), build::pad(x.graph(), x.value(), margins.before, margins.after, fill)});
}

Tensor replication_pad(Tensor x, const Shape& amounts) {
  const Margins margins(x, amounts);
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (margins.before[axis] == 0 && margins.after[axis] == 0) continue;
    x = x.apply(op::Extend{axis, margins.before[axis], margins.after[axis]});
  }
  return margins.cut(x);
}

/// Along every axis but the last, whole rows are looked up.
Tensor reflect_rows(const Tensor& x, const Margins& margins) {
  Axes from = build::all_axes(x.rank());
  Shape shape = x.shape();
  Tensors indices;
  for (int axis = 0; axis + 1 < x.rank(); ++axis) {
    if (margins.before[axis] == 0 && margins.after[axis] == 0) continue;
    from[axis] = op::Gather::indexed;
    shape[axis] += margins.before[axis] + margins.after[axis];
    const Tensor distance = abs(iota(x.graph(), shape[axis]) - margins.before[axis]);
    indices.push_back(minimum(distance, (x.size(axis) - 1) * 2 - distance).along(axis, x.rank()));
  }
  return indices.empty() ? x : x.gather(from, indices, shape);
}

Tensor reflection_pad(Tensor x, const Shape& amounts) {
  const Margins margins(x, amounts);
  const Extent& before = margins.before.back();
  const Extent& after = margins.after.back();
  Tensors parts{x.slice(-1, before, before, -1), x, x.slice(-1, x.size(-1) - 2, after, -1)};
  for (Tensor& part : parts) part = reflect_rows(part, margins);
  return margins.cut(concat(parts, -1));
}

Tensor replace_slice(const Tensor& x, const Tensor& part, int64_t dim, const Extent& start,
                     int64_t step) {
  if (part.size(dim) == 0) return x;
  return {x.graph(), build::update_slice(x.graph(), x.value(), part.value(), x.axis(dim), start,
                                         part.size(dim) == 1 ? 1 : step)};
}

/// The index is a tensor if it is a number that a loop carries.
Tensor select_scatter(Tensor x, Stored part, int64_t dim, const Operand& index) {
  if (const Tensor* computed = index.tensor()) {
    return scatter(x, select_along(x, dim, wrap(*computed, x.size(dim))), part);
  }
  return replace_slice(x, part.unsqueeze(dim), dim, position(index.extent(), x.size(dim)), 1);
}

/// `x` with `entries`, whose last axis runs along a diagonal, in the place of that diagonal.
Tensor replace_diagonal(const Tensor& x, Tensor entries, int64_t offset, int64_t row_dim,
                        int64_t column_dim) {
  const int rows = x.axis(row_dim);
  const int columns = x.axis(column_dim);
  const auto index = [&](int axis) { return iota(x.graph(), x.size(axis)).along(axis, x.rank()); };
  const Extent first_row = std::max<int64_t>(-offset, 0);
  if (entries.size(-1) == 0) return x;
  entries = entries.pad(-1, first_row, x.size(rows) - first_row - entries.size(-1),
                        Scalar::integer(x.dtype(), 0));
  const Tensor by_row = entries.move_axis(-1, rows - (columns < rows)).unsqueeze(columns);
  return where(equal(index(columns) - index(rows), offset), by_row, x);
}

}  // namespace

void add_joining(Table& table) {
  table.add("cat", cat);
  table.add("stack", stack);
  table.add("roll", roll);

  table.add("constant_pad_nd", constant_pad);
  table.add("replication_pad1d replication_pad2d replication_pad3d", replication_pad);
  table.add("reflection_pad1d reflection_pad2d reflection_pad3d", reflection_pad);

  table.add("slice_scatter", [](Tensor x, Stored part, int64_t dim,
                                const std::optional<Extent>& start, Ignored /*end*/, int64_t step) {
    return replace_slice(x, part, dim, slice_start(start, x.size(dim)), step);
  });
  table.add("select_scatter", select_scatter);
  table.add("diagonal_scatter",
            [](Tensor x, Stored entries, int64_t offset, int64_t rows, int64_t columns) {
              return replace_diagonal(x, entries, offset, rows, columns);
            });
  table.add("diag_embed",
            [](const Site& site, Tensor entries, int64_t offset, int64_t rows, int64_t columns) {
              return replace_diagonal(site.full(0), entries, offset, rows, columns);
            });
}

}  // namespace vitrify::aten
