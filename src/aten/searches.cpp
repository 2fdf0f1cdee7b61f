// Looking values up among others.

#include "aten/indexing.h"
#include "aten/table.h"

namespace vitrify::aten {
namespace {

using std::optional;

/// Beyond this many candidates, eager's sorting beats comparing with each.
constexpr int64_t most_candidates = 256;

Tensor is_in(Compared x, Compared candidates, Ignored /*assume_unique*/, bool invert) {
  const Tensor list = candidates.flatten();
  support_only(x.graph().estimate(list.size(0)) <= most_candidates,
               "there are more than {} elements to compare with", most_candidates);
  const Tensor is_found = equal(x.unsqueeze(-1), list).max({x.rank()}).squeeze({x.rank()});
  return invert ? ~is_found : is_found;
}

/// Eager's bisection, unrolled. `sorted` is a vector, or has a row for each row of `x`.
Tensor bisect(const Site& site, const Tensor& sorted, const Tensor& x, bool right) {
  const int64_t length = known(sorted.size(-1), "the length of the sorted sequence");
  const Axes from = indexed_along(sorted, -1);
  Tensor low = Operand(0).to(site.graph, DType::I64);
  Tensor high = Operand(length).to(site.graph, DType::I64);
  for (int64_t left = length; left > 0; left /= 2) {
    const Tensor middle = map(ElementOp::ShiftRight, {low + high, 1});
    const Tensor probe = sorted.gather(from, {minimum(middle, length - 1)}, x.shape());
    const Tensor is_beyond = (low < high) & ~(right ? probe > x : probe >= x);
    low = where(is_beyond, middle + 1, low);
    high = where(is_beyond, high, middle);
  }
  return site.full(low);
}

}  // namespace

void add_searches(Table& table) {
  table.add("isin.Tensor_Tensor isin.Tensor_Scalar isin.Scalar_Tensor", is_in);
  table.add("bucketize.Tensor bucketize.Scalar",
            [](const Site& site, Compared x, Compared boundaries, Ignored /*int32*/, bool right) {
              require(boundaries.rank() == 1, "the boundaries must be a vector");
              return bisect(site, boundaries, x, right);
            });
  table.add("searchsorted.Tensor searchsorted.Scalar",
            [](const Site& site, Compared sorted, Compared x, Ignored /*int32*/, bool right,
               const optional<std::string>& side, optional<Tensor> sorter) {
              support_only(!sorter, "the sequence is sorted through indices");
              require(!side || side == "right" || (side == "left" && !right),
                      "the side is invalid");
              return bisect(site, sorted, x, right || side == "right");
            });
}

}  // namespace vitrify::aten
