// The end of a task whose kernel has riders. A *stretch* is what the task has stored side by side,
// which is a whole number of runs.
//
//   for each stretch
//     for each rider: run it on the runs of that stretch

#include <algorithm>

#include "jit/arithmetic.h"
#include "kernels/skeletons.h"
#include "kernels/tile.h"

namespace vitrify::kernels {
namespace {

using jit::Value;
using plan::Loop;
using plan::Role;

/// As `task_intervals`, with the rows and columns that a product's tiles and panels stand for.
std::map<int, Interval> stored_intervals(Scope& scope) {
  const plan::Kernel& host = scope.kernel();
  std::map<int, Interval> intervals = task_intervals(scope);
  if (host.skeleton != plan::Skeleton::Tile) return intervals;

  const Loop& row = host.loop(Role::Row);
  const Interval& tiles = intervals.at(host.loop(Role::Tiles).variable);
  intervals.at(row.variable) = {deal_rows(scope, row, tiles.begin).begin,
                                deal_rows(scope, row, tiles.end).begin};
  const int64_t width = scope.builder().target().panel_width(host.tile_dtype());
  const Interval& panels = intervals.at(host.loop(Role::Panels).variable);
  Interval& columns = intervals.at(host.loop(Role::Column).variable);
  columns = {panels.begin * width, jit::min(panels.end * width, columns.end)};
  return intervals;
}

}  // namespace

Extent emit_riders(Scope& scope) {
  const plan::Kernel& host = scope.kernel();
  if (host.riders.empty()) return 0;
  const Extent& offset = host.stores[host.ridden].access.offset;
  const std::map<int, Interval> intervals = stored_intervals(scope);
  std::vector<Loop> loops = host.loops;
  std::erase_if(loops, [&](const Loop& loop) { return !offset.depends_on(loop.variable); });
  std::ranges::stable_partition(
      loops, [&](const Loop& loop) { return plan::stride_along(offset, loop.variable) != 1; });

  Extent scratch_bytes;
  const std::function<void(const Scope&, size_t)> visit = [&](const Scope& outer, size_t depth) {
    const int variable = loops[depth].variable;
    const Interval& own = intervals.at(variable);
    if (depth + 1 < loops.size()) {
      return scope.builder().loop(own.begin, own.end, 1, [&](const Value& position) {
        visit(outer.with(variable, position), depth + 1);
      });
    }
    const auto run_at = [&](const Value& position) {
      return unsigned_div(outer.with(variable, position).index(offset - offset.constant_term()),
                          host.run);
    };
    const Interval runs{run_at(own.begin), run_at(own.end)};
    for (const plan::Kernel& rider : host.riders) {
      Scope inner = scope.for_rider(rider);
      scratch_bytes = max(scratch_bytes, emit_loops(inner, runs));
    }
  };
  visit(scope, 0);
  return scratch_bytes;
}

}  // namespace vitrify::kernels
