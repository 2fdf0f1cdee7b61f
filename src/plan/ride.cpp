#include "plan/ride.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "base/checked.h"
#include "plan/loops.h"
#include "plan/schedule.h"

namespace vitrify::plan {
namespace {

/// A host of few tasks gives each no more than this many of the rider's: some microseconds.
constexpr int64_t most_rider_tasks = 4;

/// `loops` from the innermost on, if `offset` steps by `unit` and leaves no gap as they run.
std::optional<std::vector<Loop>> dense_order(const Extent& offset, std::vector<Loop> loops,
                                             Extent unit) {
  std::erase_if(loops, [](const Loop& loop) { return loop.extent == 1; });
  for (auto next = loops.begin(); next != loops.end(); ++next) {
    const auto found = std::find_if(next, loops.end(), [&](const Loop& loop) {
      return stride_along(offset, loop.variable) == unit;
    });
    if (found == loops.end()) return std::nullopt;
    std::iter_swap(next, found);
    unit *= next->extent;
  }
  return loops;
}

/// How many runs `store` fills, if they lie side by side and each can be left to one task.
std::optional<Extent> count_runs(const Kernel& host, const Store& store, int64_t run) {
  const Extent& offset = store.access.offset;
  std::vector<Loop> loops = host.loops;
  std::erase_if(loops, [&](const Loop& loop) {
    const bool counts_results =
        loop.role == Role::Parallel || loop.role == Role::Row || loop.role == Role::Column;
    return !counts_results && !offset.depends_on(loop.variable);
  });
  const auto order = dense_order(offset, loops, 1);
  if (!order || order->empty() || !store.binds.empty()) return std::nullopt;
  if (host.skeleton == Skeleton::Tile && order->front().role != Role::Column) return std::nullopt;
  std::optional<Extent> count = divide_exactly(order->front().extent, run);
  for (size_t i = 1; count && i < order->size(); ++i) *count *= (*order)[i].extent;
  return count;
}

bool can_host(const Step& step) {
  const Kernel& kernel = step.kernel;
  return step.regions.empty() && kernel.loops_with(Role::Serial).empty() &&
         (kernel.skeleton == Skeleton::Loops || kernel.skeleton == Skeleton::Tile);
}

/// The elements that each result reduces, if the kernel takes its results one at a time.
std::optional<int64_t> run_of(const Step& step) {
  const Kernel& kernel = step.kernel;
  if (!step.regions.empty() || kernel.skeleton != Skeleton::Loops ||
      kernel.loops.back().role != Role::Reduced) {
    return std::nullopt;
  }
  Extent run = 1;
  for (const Loop& loop : kernel.loops) {
    if (loop.role == Role::Reduced) {
      run *= loop.extent;
    } else if (loop.role != Role::Parallel || loop.vectorized || loop.unroll > 1) {
      return std::nullopt;
    }
  }
  return run == 0 ? std::nullopt : run.constant();
}

/// Makes one step of a host and a rider.
class Seating {
 public:
  Seating(const Plan& plan, Step host, const Step& rider)
      : plan_(plan), step_(std::move(host)), host_(step_.kernel), rider_(rider.kernel) {
    for (const Access& write : host_.writes()) writers_.emplace(write.slot, write);
    move_to_slots_of_host(rider);
  }

  std::optional<Step> merge(const Step& rider, int64_t run) && {
    const std::vector<Access> reads = reads_of_stored();
    if (reads.empty() || has_conflict_ || (host_.riders.empty() && !choose_store(reads, run)))
      return std::nullopt;
    if (!number_runs(reads.front())) return std::nullopt;
    const auto is_own = [&](const Access& read) { return stays_in_own_run(read); };
    if (!std::ranges::all_of(reads_of_stored(), is_own)) return std::nullopt;

    host_.riders.push_back(std::move(rider_));
    step_.values.insert(step_.values.end(), rider.values.begin(), rider.values.end());
    step_.work.insert(step_.work.end(), rider.work.begin(), rider.work.end());
    return std::move(step_);
  }

 private:
  /// Where a run's elements of one buffer lie: `length` of them, from `first + length * number` on.
  struct Slab {
    int64_t first;
    int64_t length;
  };

  void move_to_slots_of_host(const Step& rider) {
    const auto move = [&](Access& access) {
      const int buffer = rider.buffers[access.slot];
      const int64_t origin = rider.origins[access.slot];
      access.slot =
          static_cast<int>(std::ranges::find(step_.buffers, buffer) - step_.buffers.begin());
      if (access.slot == std::ssize(step_.buffers)) {
        step_.buffers.push_back(buffer);
        step_.origins.push_back(origin);
      }
      const int64_t shift = origin - step_.origins[access.slot];
      has_conflict_ = has_conflict_ || shift % size_in_bytes(access.dtype) != 0;
      access.offset += shift / size_in_bytes(access.dtype);
    };
    const auto used_by_host = std::ssize(step_.buffers);
    for (Store& store : rider_.stores) {
      move(store.access);
      // Other tasks of the host may still be reading an input, under this name or another.
      has_conflict_ = has_conflict_ || store.access.slot < used_by_host ||
                      plan_.buffers[step_.buffers[store.access.slot]].kind == Buffer::Kind::Updated;
    }
    for (Instruction& step : rider_.body) {
      if (auto* load = std::get_if<instruction::Load>(&step.operation)) move(load->access);
    }
  }

  std::vector<Access> reads_of_stored() const {
    std::vector<Access> reads = rider_.accesses();
    std::erase_if(reads, [&](const Access& access) { return !writers_.contains(access.slot); });
    return reads;
  }

  bool choose_store(const std::vector<Access>& reads, int64_t run) {
    const auto store = std::ranges::find(host_.stores, reads.front().slot,
                                         [](const Store& each) { return each.access.slot; });
    host_.ridden = static_cast<int>(store - host_.stores.begin());
    host_.run = run;
    return count_runs(host_, *store, run).has_value();
  }

  /// The slabs of a buffer that the host or an earlier rider fills.
  std::optional<Slab> slab_of(const Access& read) const {
    const Access& write = writers_.find(read.slot)->second;
    if (writers_.count(read.slot) > 1 || write.dtype != read.dtype) return std::nullopt;
    const auto is_it = [&](const Store& store) { return store.access == write; };
    for (const Kernel& earlier : host_.riders) {
      if (std::ranges::any_of(earlier.stores, is_it)) return slab_touched(earlier, write.offset);
    }
    if (!(write.offset - host_.stores[host_.ridden].access.offset).is_constant())
      return std::nullopt;
    return Slab{write.offset.constant_term(), host_.run};
  }

  /// The slabs within which a rider's access stays.
  static std::optional<Slab> slab_touched(const Kernel& rider, const Extent& offset) {
    const Loop& number = rider.loops.front();
    const std::optional<Extent> stride = stride_along(offset, number.variable);
    if (!stride || !stride->is_constant()) return std::nullopt;
    const Range within = (offset - number.index() * *stride - offset.constant_term()).range();
    if (within.low < 0 || within.high >= stride->constant_term()) return std::nullopt;
    return Slab{offset.constant_term(), stride->constant_term()};
  }

  /// Replaces the rider's parallel loops by one that counts the host's runs, which `read` follows.
  bool number_runs(const Access& read) {
    const std::optional<Slab> slab = slab_of(read);
    if (!slab) return false;
    const auto order = dense_order(read.offset, rider_.loops_with(Role::Parallel), slab->length);
    if (!order) return false;
    Loop number{unused_variable(rider_), 1, Role::Parallel};
    for (const Loop& loop : *order) number.extent *= loop.extent;
    if (number.extent != count_runs(host_, host_.stores[host_.ridden], host_.run)) return false;

    Extent rest = number.index();
    for (const Loop& loop : *order) {
      const Extent position = &loop == &order->back() ? rest : mod(rest, loop.extent);
      rider_.for_each_index(
          [&](Extent& index) { index = index.substitute(loop.variable, position); });
      rest = floor_div(rest, loop.extent);
    }
    std::erase_if(rider_.loops, [](const Loop& loop) { return loop.role == Role::Parallel; });
    rider_.loops.insert(rider_.loops.begin(), number);
    return true;
  }

  bool stays_in_own_run(const Access& read) const {
    const std::optional<Slab> own = slab_of(read);
    if (!own) return false;
    const Range within = (read.offset - rider_.loops.front().index() * own->length).range();
    return within.low >= own->first && within.high < own->first + own->length;
  }

  const Plan& plan_;
  Step step_;
  Kernel& host_;
  Kernel rider_;
  std::multimap<int, Access> writers_;  ///< By slot, the stores of the host and its earlier riders.
  bool has_conflict_ = false;
};

/// Whether the `merged` kernel shares the work out as well as its two parts did.
bool is_balanced(const Kernel& merged, const Kernel& host, const Kernel& rider,
                 const Integers& hints) {
  const auto tasks = [&](const Kernel& kernel) { return kernel.task_count().evaluate(hints); };
  if (tasks(merged) == tasks(host)) {
    return tasks(merged) >= std::min(wanted_tasks, tasks(rider) / most_rider_tasks);
  }
  // A product whose depth is cut has as many partial sums as fit in the cache.
  const auto is_cut = [](const Loop& loop) { return loop.chunk > 0 && !loop.is_distributed(); };
  const bool may_grow = host.skeleton != Skeleton::Tile || std::ranges::none_of(host.loops, is_cut);
  return may_grow && tasks(merged) >= wanted_tasks;
}

}  // namespace

void seat_riders(Plan& plan, const Target& target, const Integers& hints) {
  std::vector<Step> steps;
  for (Step& step : plan.steps) {
    const std::optional<int64_t> run = run_of(step);
    std::optional<Step> merged = run && !steps.empty() && can_host(steps.back())
                                     ? Seating(plan, steps.back(), step).merge(step, *run)
                                     : std::nullopt;
    if (merged) keep_runs_whole(merged->kernel, target);
    if (!merged || !is_balanced(merged->kernel, steps.back().kernel, step.kernel, hints)) {
      steps.push_back(std::move(step));
      continue;
    }
    std::erase_if(plan.refusals, [&](const Refusal& refusal) {
      return std::ranges::count(step.values, refusal.value) > 0;
    });
    steps.back() = std::move(*merged);
  }
  plan.steps = std::move(steps);
}

void keep_runs_whole(Kernel& host, const Target& target) {
  if (host.riders.empty()) return;
  if (host.skeleton == Skeleton::Tile) {
    const int64_t width = target.panel_width(host.tile_dtype());
    Loop& panels = host.loop(Role::Panels);
    panels.chunk = checked::round_up(panels.chunk, host.run / std::gcd(host.run, width));
    return;
  }
  for (Loop& loop : host.loops) {
    if (!loop.is_distributed() ||
        stride_along(host.stores[host.ridden].access.offset, loop.variable) != 1) {
      continue;
    }
    const int64_t trip = int64_t{loop.unroll} * (loop.vectorized ? target.loop_lanes() : 1);
    loop.chunk = checked::round_up(loop.chunk, std::lcm(host.run, trip));
  }
}

}  // namespace vitrify::plan
