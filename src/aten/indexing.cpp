// Reads at indices that come from tensors.

#include <algorithm>

#include "aten/table.h"

namespace vitrify::aten {
namespace {

using Indices = std::vector<std::optional<Tensor>>;

/// Lets an index count from the end. One that is still negative is out of range.
Tensor wrap(const Tensor& index, const Extent& size) {
  support_only(index.dtype() == DType::I64 || index.dtype() == DType::I32,
               "a {} index is a mask, which gives sizes that depend on data", name(index.dtype()));
  const Tensor wide = index.to(DType::I64);
  return where(wide < 0, wide + size, wide);
}

Tensor at_least_vector(const Tensor& x) { return x.rank() == 0 ? x.unsqueeze(0) : x; }

/// NumPy's advanced indexing. The indices broadcast together, and their axes take the place of
/// the indexed ones if those are neighbours, or else come first.
Tensor index(Tensor x, Indices indices) {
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
  return x.gather(from, given, shape);
}

Tensor masked_index(Tensor x, Tensor mask, Indices indices, Stored fill) {
  for (int axis = 0; axis < std::ssize(indices); ++axis) {
    if (indices[axis]) indices[axis] = clamp(*indices[axis], -x.size(axis), x.size(axis) - 1);
  }
  return where(mask, index(x, indices), fill);
}

Tensor gather(Tensor source, int64_t dim, Tensor positions) {
  const Tensor x = at_least_vector(source);
  Axes from = x.axes_from(0);
  from[x.axis(dim)] = op::Gather::indexed;
  return x.gather(from, {positions}, at_least_vector(positions).shape()).reshape(positions.shape());
}

Tensor index_select(Tensor x, int64_t dim, Tensor positions) {
  const Tensor taken = at_least_vector(x).take(dim, positions.flatten());
  return x.rank() == 0 ? taken.reshape({}) : taken;
}

}  // namespace

void add_indexing(Table& table) {
  table.add("index.Tensor _unsafe_index.Tensor", index);
  table.add("_unsafe_masked_index", masked_index);
  table.add("gather", gather);
  table.add("index_select", index_select);
  table.add("embedding", [](Tensor weight, Tensor rows) { return weight.take(0, rows); });
  table.add("take", [](Tensor x, Tensor positions) {
    return x.flatten().take(0, wrap(positions, product(x.shape())));
  });
}

}  // namespace vitrify::aten
