// Running sums, products and extremes.

#include "aten/scans.h"

#include "aten/table.h"

namespace vitrify::aten {
namespace {

using enum ElementOp;

/// The work for each element grows with this, and the number of levels shrinks with it.
constexpr int64_t block = 16;

/// A symbolic axis may be far longer than its typical size, so it is split this often at least.
constexpr int least_symbolic_levels = 1;

/// Folds each prefix of an axis afresh.
Tensor fold_prefixes(ElementOp function, const Tensor& x, int axis) {
  Graph& graph = x.graph();
  const Tensor positions = iota(graph, x.size(axis)).to(DType::I32);
  const Tensor is_within =
      positions.along(axis + 1, x.rank() + 1) <= positions.along(axis, x.rank() + 1);
  const Tensor neutral(graph, graph.add(op::Constant{identity(function, x.dtype())}));
  return where(is_within, x.unsqueeze(axis), neutral)
      .reduce(function, {axis + 1})
      .squeeze({axis + 1});
}

/// Scans within blocks, and combines each block with a scan of the totals of those before it.
Tensor scan(ElementOp function, const Tensor& x, int axis, int level = 0) {
  const Extent length = x.size(axis);
  const bool is_short = x.graph().estimate(length) <= 2 * block &&
                        (length.is_constant() || level >= least_symbolic_levels);
  if (is_short) return fold_prefixes(function, x, axis);
  const Scalar neutral = identity(function, x.dtype());
  const Extent count = ceil_div(length, block);
  const Tensor blocks =
      x.pad(axis, 0, count * block - length, neutral).reshape_axes(axis, 1, {count, block});
  const Tensor totals = blocks.reduce(function, {axis + 1});
  const Tensor earlier = totals.pad(axis, 1, 0, neutral).slice(axis, 0, count);
  return map(function,
             {scan(function, earlier, axis, level + 1), fold_prefixes(function, blocks, axis + 1)})
      .reshape_axes(axis, 2, {count * block})
      .slice(axis, 0, length);
}

/// Eager accumulates float32 in float64, where a product outlives a passing overflow.
template <ElementOp function>
Tensor running_total(Promoted x, int64_t dim) {
  if (x.rank() == 0) return x;
  const DType dtype = function == Mul && is_float(x.dtype()) ? DType::F64 : x.dtype();
  return scan(function, x.to(dtype), x.axis(dim)).to(x.dtype());
}

/// The extreme so far, and the last position that reached it or held a NaN.
template <ElementOp function>
Tensors running_extreme(Wide x, int64_t dim) {
  if (x.rank() == 0) return {x, Operand(0).to(x.graph(), DType::I64)};
  const int axis = x.axis(dim);
  const Tensor extremes = scan(function, x, axis);
  const Tensor positions = iota(x.graph(), x.size(axis)).along(axis, x.rank());
  return {extremes, scan(Max, where(equal(x, extremes) | is_nan(x), positions, 0), axis)};
}

}  // namespace

Tensor running_sum(const Tensor& x, int axis) { return scan(Add, x, axis); }

void add_scans(Table& table) {
  table.add("cumsum", running_total<Add>);
  table.add("cumprod", running_total<Mul>);
  table.add("cummax", running_extreme<Max>);
  table.add("cummin", running_extreme<Min>);
}

}  // namespace vitrify::aten
