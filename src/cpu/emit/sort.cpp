// Sorting and selection.
//
//   for each row of the task
//     leave each key in scratch memory, as an integer of the same order, beside its position
//     call the library
//     for each of the leading positions, run the body and store

#include "codegen/arithmetic.h"
#include "codegen/elementwise.h"
#include "cpu/device/sorting.h"
#include "cpu/emit/iterate.h"
#include "cpu/emit/templates.h"

namespace vitrify::cpu {
namespace {

using codegen::Value;

void sort_row(BodyEmitter& emitter) {
  Builder& builder = emitter.builder();
  const ScheduledKernel& kernel = emitter.kernel();
  const form::Sort& sort = *kernel.as<form::Sort>();
  const ScheduledLoop& keys = kernel.loop(Role::Key);
  const ScheduledLoop& results = kernel.loop(Role::Column);
  const Value count = emitter.index(keys.extent);
  const Value wanted = emitter.index(results.extent);
  const codegen::Pointer items = builder.scratch(DType::I64, 0);

  builder.loop(builder.index(0), count, 1, [&](const Value& position) {
    const Value key =
        codegen::as_ordered_integer(emitter.with(keys.variable, position).value(sort.key));
    builder.store(items + position * 2, sort.descending ? ~key : key);
    builder.store(items + position * 2 + 1, position);
  });
  if (sort.order == op::Sort::Order::Stable) {
    builder.call("sort_stably", items, {count, wanted});
  } else if (sort.order == op::Sort::Order::Unstable) {
    builder.call("sort_by_key", items, {count});
  } else {
    const Value sorted = builder.index(sort.order == op::Sort::Order::Sorted ? 1 : 0);
    builder.call("select_least", items, {count, wanted, sorted});
  }
  builder.loop(builder.index(0), wanted, 1, [&](const Value& rank) {
    BodyEmitter element = emitter.with(results.variable, rank);
    element.provide(kernel.find<instruction::Result>(), builder.load(items + rank * 2 + 1));
    for (const Store& store : kernel.stores) element.store(store);
  });
}

void sort_rows(BodyEmitter emitter, std::span<const ScheduledLoop> loops,
               const std::map<int, Interval>& intervals) {
  if (loops.empty()) return sort_row(emitter);
  const int variable = loops.front().variable;
  const Interval& own = intervals.at(variable);
  emitter.builder().loop(own.begin, own.end, 1, [&](const Value& row) {
    sort_rows(emitter.with(variable, row), loops.subspan(1), intervals);
  });
}

}  // namespace

Extent emit_sort(BodyEmitter& emitter) {
  const std::map<int, Interval> intervals = task_intervals(emitter);
  sort_rows(emitter, emitter.kernel().loops_with(Role::Parallel), intervals);
  return emitter.kernel().loop(Role::Key).extent * int64_t{sizeof(SortItem)};
}

}  // namespace vitrify::cpu
