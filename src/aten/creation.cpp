// Tensors made from numbers and sizes, and copies.

#include "aten/table.h"

namespace vitrify::aten {
namespace {

/// Eager computes a range in the widest type of its kind.
Tensor range(const Site& site, const Operand& start, const Operand& step) {
  const DType dtype = site.traced().dtype;
  const DType wide = is_float(dtype) ? DType::F64 : DType::I64;
  for (const Operand& number : {start, step}) {
    const std::optional<Scalar> exact = number.scalar(DType::F64);
    support_only(!exact || exact->as_real() == number.scalar(wide)->as_real(),
                 "a range of integers needs a whole start and step");
  }
  require(site.traced().rank() == 1, "a range is a vector");
  const Tensor steps = iota(site.graph, site.traced().shape[0]).to(wide) * step;
  return (start.scalar(wide) == Scalar::integer(wide, 0) ? steps : steps + start).to(dtype);
}

/// Each half is measured from its own end, so that both ends are exact.
Tensor evenly_spaced(const Tensor& start, const Tensor& end, const Extent& steps) {
  const Tensor i = iota(start.graph(), steps);
  const Tensor step = (end - start) / max(steps - 1, 1);
  return where(i < max(floor_div(steps, 2), 1), start + step * i.to(step.dtype()),
               end - step * (steps - 1 - i).to(step.dtype()));
}

Tensor linspace(Promoted start, Promoted end, const Extent& steps) {
  support_only(is_float(start.dtype()), "truncating to integers would magnify rounding errors");
  return evenly_spaced(start, end, steps);
}

Tensor logspace(Promoted start, Promoted end, const Extent& steps, double base) {
  support_only(is_float(start.dtype()), "truncating to integers would magnify rounding errors");
  return pow(base, evenly_spaced(start.to(DType::F64), end.to(DType::F64), steps))
      .to(start.dtype());
}

/// The column of each element of a matrix, and that at which a diagonal crosses its row.
std::pair<Tensor, Tensor> columns_and_diagonal(Graph& graph, const Shape& shape,
                                               const Extent& offset) {
  require(shape.size() >= 2, "{} is not a matrix", to_string(shape));
  const Extent& columns = shape.back();
  const Tensor diagonal = clamp(iota(graph, shape.end()[-2]) + offset, -1, columns).unsqueeze(1);
  // A vector holds twice as many of these.
  const DType dtype = provably_less_equal(columns, INT32_MAX) ? DType::I32 : DType::I64;
  return {iota(graph, columns).to(dtype), diagonal.to(dtype)};
}

}  // namespace

void add_creation(Table& table) {
  // Zeros are as good as any contents for a tensor that is left empty.
  table.add(
      "zeros zeros_like new_zeros zero _efficientzerotensor empty.memory_format empty_like "
      "empty_strided empty_permuted new_empty new_empty_strided",
      [](const Site& site) { return site.full(0); });
  table.add("ones ones_like new_ones", [](const Site& site) { return site.full(1); });
  table.add("scalar_tensor", [](Stored value) -> Tensor { return value; });
  table.add("full full_like fill.Scalar fill.Tensor",
            [](const Site& site, Ignored /*shape*/, Stored value) { return site.full(value); });
  table.add("new_full", [](const Site& site, Ignored /*like*/, Ignored /*shape*/, Stored value) {
    return site.full(value);
  });

  table.add("arange", [](const Site& site) { return range(site, 0, 1); });
  table.add("arange.start",
            [](const Site& site, const Operand& start) { return range(site, start, 1); });
  table.add("arange.start_step", [](const Site& site, const Operand& start, Ignored /*end*/,
                                    const Operand& step) { return range(site, start, step); });
  table.add("prims::iota", [](const Site& site, Ignored /*length*/, const Operand& start,
                              const Operand& step) { return range(site, start, step); });
  table.add("linspace linspace.Tensor_Tensor linspace.Tensor_Scalar linspace.Scalar_Tensor",
            linspace);
  table.add("logspace logspace.Tensor_Tensor logspace.Tensor_Scalar logspace.Scalar_Tensor",
            logspace);

  table.add("eye eye.m", [](const Site& site) {
    const auto [columns, diagonal] = columns_and_diagonal(site.graph, site.traced().shape, 0);
    return site.full(equal(columns, diagonal));
  });
  table.add("tril", [](Tensor x, const Extent& offset) {
    const auto [columns, diagonal] = columns_and_diagonal(x.graph(), x.shape(), offset);
    return where(columns <= diagonal, x, 0);
  });
  table.add("triu", [](Tensor x, const Extent& offset) {
    const auto [columns, diagonal] = columns_and_diagonal(x.graph(), x.shape(), offset);
    return where(columns >= diagonal, x, 0);
  });

  table.add("_to_copy prims::convert_element_type", [](Stored x) -> Tensor { return x; });
  table.add("copy",
            [](const Site& site, Ignored /*target*/, Stored source) { return site.full(source); });
  // It has no result, and what it asserts was settled while tracing.
  table.add("_assert_tensor_metadata", [] { return Results{}; });
}

}  // namespace vitrify::aten
