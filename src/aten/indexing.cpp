// Reads at indices that come from tensors, and the forms of indexing that writes share with them.

#include "aten/indexing.h"

#include <algorithm>

#include "aten/table.h"
#include "graph/build.h"

namespace vitrify::aten {
namespace {

Tensor index(Tensor x, const Indices& indices) {
  const Selection selection = select_advanced(x, indices);
  return x.gather(selection.from, selection.indices, selection.shape);
}

Tensor masked_index(Tensor x, Tensor mask, Indices indices, Stored fill) {
  for (int axis = 0; axis < std::ssize(indices); ++axis) {
    if (indices[axis]) indices[axis] = clamp(*indices[axis], -x.size(axis), x.size(axis) - 1);
  }
  return where(mask, index(x, indices), fill);
}

Tensor gather(Tensor source, int64_t dim, Tensor positions) {
  const Tensor x = at_least_vector(source);
  return x.gather(indexed_along(x, dim), {positions}, at_least_vector(positions).shape())
      .reshape(positions.shape());
}

Tensor index_select(Tensor x, int64_t dim, Tensor positions) {
  const Tensor taken = at_least_vector(x).take(dim, positions.flatten());
  return x.rank() == 0 ? taken.reshape({}) : taken;
}

}  // namespace

Tensor checked(Tensor x, Tensor holds) { return x.unsqueeze(0).take(0, (~holds).to(DType::I64)); }

Axes indexed_along(const Tensor& x, int64_t dim) {
  Axes from = x.axes_from(0);
  from[x.axis(dim)] = op::Gather::indexed;
  return from;
}

Tensor wrap(const Tensor& index, const Extent& size) {
  support_only(index.dtype() == DType::I64 || index.dtype() == DType::I32,
               "a {} index is a mask, which gives sizes that depend on data", name(index.dtype()));
  const Tensor wide = index.to(DType::I64);
  return where(wide < 0, wide + size, wide);
}

Selection select_advanced(const Tensor& x, Indices indices) {
  require(std::ssize(indices) <= x.rank(), "there are too many indices");
  indices.resize(x.rank());
  Tensors given;
  Axes indexed;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (!indices[axis]) continue;
    given.push_back(wrap(*indices[axis], x.size(axis)));
    indexed.push_back(axis);
  }
  require(!given.empty(), "there is no index");
  const bool are_neighbours = indexed.back() - indexed.front() + 1 == std::ssize(indexed);
  const int place = are_neighbours ? indexed.front() : 0;
  const Shape common = common_shape(given);

  Shape shape;
  Axes from;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (axis == place) shape.insert(shape.end(), common.begin(), common.end());
    from.push_back(indices[axis] ? op::Gather::indexed : static_cast<int>(shape.size()));
    if (!indices[axis]) shape.push_back(x.size(axis));
  }
  for (Tensor& each : given) {
    Shape laid = each.shape();
    laid.insert(laid.end(), shape.size() - place - common.size(), 1);
    each = each.reshape(laid);
  }
  return {from, given, shape};
}

Selection select_along(const Tensor& x, int64_t dim, const Tensor& index) {
  const int at = x.axis(dim);
  Shape laid = index.shape();
  Shape shape = x.shape();
  shape.insert(shape.erase(shape.begin() + at), laid.begin(), laid.end());
  laid.insert(laid.end(), x.rank() - at - 1, 1);
  Axes from = indexed_along(x, at);
  for (int i = at + 1; i < x.rank(); ++i) from[i] += index.rank() - 1;
  return {from, {index.reshape(laid)}, shape};
}

Tensor scatter(const Tensor& x, const Selection& selection, const Tensor& updates,
               std::optional<ElementOp> function) {
  if (product(selection.shape) == 0) return x;
  if (function && x.dtype() == DType::Bool) function = on_bools(*function);
  const Tensor target = function ? x.widen() : x;
  Values operands{updates.to(target.dtype()).broadcast(selection.shape).value()};
  for (const Tensor& each : selection.indices) {
    operands.push_back(as_index(each).broadcast(selection.shape).value());
  }
  return {x.graph(), build::scatter(x.graph(), target.value(), selection.from, operands, function)};
}

Tensor scatter_along(const Tensor& x, int64_t dim, const Tensor& index, const Tensor& updates,
                     std::optional<ElementOp> function) {
  return scatter(x, {indexed_along(x, dim), {index}, common_shape({index, updates})}, updates,
                 function);
}

void add_indexing(Table& table) {
  table.add("index.Tensor _unsafe_index.Tensor", index);
  table.add("_unsafe_masked_index", masked_index);
  table.add("gather", gather);
  table.add("index_select", index_select);
  table.add("embedding", [](Tensor weight, Tensor rows) { return weight.take(0, rows); });
  table.add("take", [](Tensor x, Tensor positions) {
    return x.flatten().take(0, wrap(positions, product(x.shape())));
  });
  table.add("vitrify::checked", checked);
}

}  // namespace vitrify::aten
