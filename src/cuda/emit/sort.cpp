// Sorting and selection: a block sorts one row, in scratch memory. Equal keys keep their order,
// which is one of those that PyTorch's unstable sorts may give.
//
//   leave each key, as an integer of the same order, beside its position
//   run a bitonic network whose comparisons all ascend, so that any length needs no filling
//   for each of the leading positions, run the body and store

#include "codegen/elementwise.h"
#include "cuda/emit/templates.h"

namespace vitrify::cuda {
namespace {

using codegen::Pointer;
using codegen::Value;
using codegen::Values;

void compare_and_swap(Builder& builder, const Pointer& low, const Pointer& high) {
  const Values a = builder.load_vector(low, 2);
  const Values b = builder.load_vector(high, 2);
  builder.when((b[0] < a[0]) | (equal(b[0], a[0]) & (b[1] < a[1])), [&] {
    builder.store_vector(low, b);
    builder.store_vector(high, a);
  });
}

}  // namespace

Extent emit_sort(const BodyEmitter& emitter) {
  Builder& builder = emitter.builder();
  const ScheduledKernel& kernel = emitter.kernel();
  const form::Sort& sort = *kernel.as<form::Sort>();
  const Loop& keys = kernel.loop(Role::Key);
  const Loop& results = kernel.loop(Role::Column);
  BodyEmitter row = at_trip(emitter, Role::Parallel, builder.block());
  const Value count = row.index(keys.extent);
  const auto item = [&](const Value& position) {
    return builder.scratch(DType::I64) + (builder.block() * count + position) * 2;
  };
  const auto for_each = [&](const Value& end, const std::function<void(const Value&)>& body) {
    builder.loop(builder.to_index(builder.thread()), end, kernel.threads, body);
    builder.barrier();
  };

  for_each(count, [&](const Value& position) {
    const Value key =
        codegen::as_ordered_integer(row.with(keys.variable, position).value(sort.key));
    builder.store_vector(item(position),
                         {sort.descending ? ~key : key, convert(position, DType::I64)});
  });
  // Each level merges runs of 2^level.
  const Value one = builder.index(1);
  builder.loop(builder.index(0), builder.index(8 * size_in_bytes(one.dtype) - 2), 1,
               [&](const Value& level) {
                 builder.when((one << level) < count, [&] {
                   builder.loop(builder.index(0), level + 1, 1, [&](const Value& round) {
                     const Value half = one << (level - round);
                     const Value partner = select(equal(round, 0), half * 2 - 1, half);
                     for_each(codegen::min(count, (count >> 1) + half), [&](const Value& pair) {
                       const Value low = pair + (pair & -half);
                       builder.when((low ^ partner) < count, [&] {
                         compare_and_swap(builder, item(low), item(low ^ partner));
                       });
                     });
                   });
                 });
               });
  for_each(row.index(results.extent), [&](const Value& rank) {
    BodyEmitter element = row.with(results.variable, rank);
    element.provide(kernel.find<instruction::Result>(), builder.load(item(rank) + 1));
    store_vectors(element, kernel.stores);
  });
  return kernel.iterations({Role::Parallel, Role::Key}) * chunk_bytes;
}

}  // namespace vitrify::cuda
