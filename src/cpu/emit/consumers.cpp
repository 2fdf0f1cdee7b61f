// The end of a task whose kernel has fused consumers. A *piece* is what the task has stored
// side by side, which is a whole number of runs.
//
//   for each piece
//     for each consumer: run it on the runs of that piece

#include <algorithm>

#include "codegen/arithmetic.h"
#include "cpu/emit/templates.h"
#include "cpu/emit/tiling.h"

namespace vitrify::cpu {
namespace {

using codegen::Value;

/// As `task_intervals`, with the rows and columns that a product's tiles and panels stand for.
std::map<int, Interval> stored_intervals(BodyEmitter& emitter) {
  const ScheduledKernel& producer = emitter.kernel();
  std::map<int, Interval> intervals = task_intervals(emitter);
  if (producer.kernel_template() != KernelTemplate::Product) return intervals;

  const ScheduledLoop& row = producer.loop(Role::Row);
  const Interval& tiles = intervals.at(producer.loop(role::tiles).variable);
  intervals.at(row.variable) = {deal_rows(emitter, row, tiles.begin).begin,
                                deal_rows(emitter, row, tiles.end).begin};
  const int64_t width = emitter.builder().target().panel_width(producer.tile_dtype());
  const Interval& panels = intervals.at(producer.loop(role::panels).variable);
  Interval& columns = intervals.at(producer.loop(Role::Column).variable);
  columns = {panels.begin * width, codegen::min(panels.end * width, columns.end)};
  return intervals;
}

}  // namespace

Extent emit_consumers(BodyEmitter& emitter) {
  const ScheduledKernel& producer = emitter.kernel();
  if (producer.stages.empty() || producer.kernel_template() == KernelTemplate::Stages) return 0;
  const Stage& stage = producer.stages.front().stage;
  const Extent& offset = producer.stores[stage.consumed].access.offset;
  const std::map<int, Interval> intervals = stored_intervals(emitter);
  std::vector<ScheduledLoop> loops = producer.loops;
  std::erase_if(loops,
                [&](const ScheduledLoop& loop) { return !offset.depends_on(loop.variable); });
  std::ranges::stable_partition(
      loops, [&](const ScheduledLoop& loop) { return stride_along(offset, loop.variable) != 1; });

  Extent scratch_bytes;
  const std::function<void(const BodyEmitter&, size_t)> visit = [&](const BodyEmitter& outer,
                                                                    size_t depth) {
    const int variable = loops[depth].variable;
    const Interval& own = intervals.at(variable);
    if (depth + 1 < loops.size()) {
      return emitter.builder().loop(own.begin, own.end, 1, [&](const Value& position) {
        visit(outer.with(variable, position), depth + 1);
      });
    }
    const auto run_at = [&](const Value& position) {
      return unsigned_div(outer.with(variable, position).index(offset - offset.constant_term()),
                          stage.run);
    };
    const Interval runs{run_at(own.begin), run_at(own.end)};
    for (const ScheduledKernel& consumer : producer.stages) {
      BodyEmitter inner(emitter.builder(), consumer, producer.writes());
      scratch_bytes = max(scratch_bytes, emit_loops(inner, runs));
    }
  };
  visit(emitter, 0);
  return scratch_bytes;
}

}  // namespace vitrify::cpu
