// Sorting and selection.
//
//   for each row of the task
//     leave each key in scratch memory, as an integer of the same order, beside its position
//     call the library
//     for each of the leading positions, run the body and store

#include "jit/arithmetic.h"
#include "jit/sorting.h"
#include "kernels/iterate.h"
#include "kernels/skeletons.h"

namespace vitrify::kernels {
namespace {

using jit::Value;
using plan::Loop;
using plan::Role;

/// NaN is the greatest, and the two zeros are equal.
Value as_ordered_integer(const Value& key) {
  if (!is_float(key.dtype)) return convert(key, DType::I64);
  const Value real = convert(key, DType::F64);
  const Value magnitude = bit_cast(abs(real), DType::I64);
  return select(not_equal(real, real), INT64_MAX, select(real < 0.0, -magnitude, magnitude));
}

void sort_row(Scope& scope) {
  jit::Builder& builder = scope.builder();
  const plan::Kernel& kernel = scope.kernel();
  const Loop& keys = kernel.loop(Role::Key);
  const Loop& results = kernel.loop(Role::Column);
  const Value count = scope.index(keys.extent);
  const Value wanted = scope.index(results.extent);
  const jit::Pointer items = builder.scratch(DType::I64, 0);

  builder.loop(builder.index(0), count, 1, [&](const Value& position) {
    const Value key = as_ordered_integer(scope.with(keys.variable, position).value(kernel.score));
    builder.store(items + position * 2, kernel.descending ? ~key : key);
    builder.store(items + position * 2 + 1, position);
  });
  if (kernel.order == op::Sort::Order::Stable) {
    builder.call("sort_stably", items, {count, wanted});
  } else if (kernel.order == op::Sort::Order::Unstable) {
    builder.call("sort_by_key", items, {count});
  } else {
    const Value sorted = builder.index(kernel.order == op::Sort::Order::Sorted ? 1 : 0);
    builder.call("select_least", items, {count, wanted, sorted});
  }
  builder.loop(builder.index(0), wanted, 1, [&](const Value& rank) {
    Scope element = scope.with(results.variable, rank);
    element.provide(kernel.find<plan::instruction::Result>(), builder.load(items + rank * 2 + 1));
    for (const plan::Store& store : kernel.stores) element.store(store);
  });
}

void sort_rows(Scope scope, std::span<const Loop> loops, const std::map<int, Interval>& intervals) {
  if (loops.empty()) return sort_row(scope);
  const int variable = loops.front().variable;
  const Interval& own = intervals.at(variable);
  scope.builder().loop(own.begin, own.end, 1, [&](const Value& row) {
    sort_rows(scope.with(variable, row), loops.subspan(1), intervals);
  });
}

}  // namespace

Extent emit_sort(Scope& scope) {
  const std::map<int, Interval> intervals = task_intervals(scope);
  sort_rows(scope, scope.kernel().loops_with(Role::Parallel), intervals);
  return scope.kernel().loop(Role::Key).extent * int64_t{sizeof(jit::SortItem)};
}

}  // namespace vitrify::kernels
