#include "cpu/schedule/consumers.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "base/checked.h"
#include "cpu/schedule/merging.h"
#include "cpu/schedule/schedule.h"
#include "kernel/loops.h"

namespace vitrify::cpu {
namespace {

/// A producer of few tasks gives each no more than this many of the consumer's: some microseconds.
constexpr int64_t most_consumer_tasks = 4;

/// `loops` from the innermost on, if `offset` steps by `unit` and leaves no gap as they run.
std::optional<std::vector<ScheduledLoop>> dense_order(const Extent& offset,
                                                      std::vector<ScheduledLoop> loops,
                                                      Extent unit) {
  std::erase_if(loops, [](const ScheduledLoop& loop) { return loop.extent == 1; });
  for (auto next = loops.begin(); next != loops.end(); ++next) {
    const auto found = std::find_if(next, loops.end(), [&](const ScheduledLoop& loop) {
      return stride_along(offset, loop.variable) == unit;
    });
    if (found == loops.end()) return std::nullopt;
    std::iter_swap(next, found);
    unit *= next->extent;
  }
  return loops;
}

/// How many runs `store` fills, if they lie side by side and each can be left to one task.
std::optional<Extent> count_runs(const ScheduledKernel& producer, const Store& store, int64_t run) {
  const Extent& offset = store.access.offset;
  std::vector<ScheduledLoop> loops = producer.loops;
  std::erase_if(loops, [&](const ScheduledLoop& loop) {
    const bool counts_results =
        loop.role == Role::Parallel || loop.role == Role::Row || loop.role == Role::Column;
    return !counts_results && !offset.depends_on(loop.variable);
  });
  const auto order = dense_order(offset, loops, 1);
  if (!order || order->empty() || !store.binds.empty()) return std::nullopt;
  if (producer.kernel_template() == KernelTemplate::Product && order->front().role != Role::Column)
    return std::nullopt;
  std::optional<Extent> count = divide_exactly(order->front().extent, run);
  for (size_t i = 1; count && i < order->size(); ++i) *count *= (*order)[i].extent;
  return count;
}

bool takes_consumers(const Step& step) {
  if (!step.is_kernel()) return false;
  const ScheduledKernel& kernel = step.kernel();
  return kernel.loops_with(Role::Serial).empty() &&
         (kernel.kernel_template() == KernelTemplate::Loops ||
          kernel.kernel_template() == KernelTemplate::Product);
}

/// The elements that each result reduces, if the kernel takes its results one at a time.
std::optional<int64_t> run_of(const Step& step) {
  if (!step.is_kernel()) return std::nullopt;
  const ScheduledKernel& kernel = step.kernel();
  if (kernel.kernel_template() != KernelTemplate::Loops ||
      kernel.loops.back().role != Role::Reduced || kernel.reduced_range()) {
    return std::nullopt;
  }
  Extent run = 1;
  for (const ScheduledLoop& loop : kernel.loops) {
    if (loop.role == Role::Reduced) {
      run *= loop.extent;
    } else if (loop.role != Role::Parallel || loop.vectorized || loop.unroll > 1) {
      return std::nullopt;
    }
  }
  return run == 0 ? std::nullopt : run.constant();
}

/// Makes one step of a producer and a consumer.
class ConsumerFusion {
 public:
  ConsumerFusion(const Plan& plan, Step producer, const Step& consumer)
      : plan_(plan),
        step_(std::move(producer)),
        producer_(step_.kernel()),
        consumer_(consumer.kernel()) {
    for (const Access& write : producer_.writes()) writers_.emplace(write.slot, write);
    if (!producer_.stages.empty()) stage_ = producer_.stages.front().stage;
    move_to_slots_of_producer(consumer);
  }

  std::optional<Step> merge(int64_t run) && {
    const std::vector<Access> reads = reads_of_stored();
    if (reads.empty() || has_conflict_ || (producer_.stages.empty() && !choose_store(reads, run)))
      return std::nullopt;
    if (!number_runs(reads.front())) return std::nullopt;
    const auto is_own = [&](const Access& read) { return stays_in_own_run(read); };
    if (!std::ranges::all_of(reads_of_stored(), is_own)) return std::nullopt;

    producer_.stages.push_back(std::move(consumer_));
    return std::move(step_);
  }

 private:
  /// Where a run's elements of one buffer lie: `length` of them, from `first + length * number` on.
  struct Run {
    int64_t first;
    int64_t length;
  };

  void move_to_slots_of_producer(const Step& consumer) {
    const auto used_by_producer = std::ssize(step_.buffers);
    has_conflict_ = !move_into(step_, consumer, consumer_);
    for (const Store& store : consumer_.stores) {
      // Other tasks of the producer may still be reading an input, under this name or another.
      has_conflict_ = has_conflict_ || store.access.slot < used_by_producer ||
                      plan_.buffers[step_.buffers[store.access.slot]].kind == Buffer::Kind::Updated;
    }
  }

  std::vector<Access> reads_of_stored() const {
    std::vector<Access> reads = consumer_.accesses();
    std::erase_if(reads, [&](const Access& access) { return !writers_.contains(access.slot); });
    return reads;
  }

  bool choose_store(const std::vector<Access>& reads, int64_t run) {
    const auto store = std::ranges::find(producer_.stores, reads.front().slot,
                                         [](const Store& each) { return each.access.slot; });
    stage_.consumed = static_cast<int>(store - producer_.stores.begin());
    stage_.run = run;
    return count_runs(producer_, *store, run).has_value();
  }

  /// The runs of a buffer that the producer or an earlier consumer fills.
  std::optional<Run> run_in(const Access& read) const {
    const Access& write = writers_.find(read.slot)->second;
    if (writers_.count(read.slot) > 1 || write.dtype != read.dtype) return std::nullopt;
    const auto is_it = [&](const Store& store) { return store.access == write; };
    for (const ScheduledKernel& earlier : producer_.stages) {
      if (std::ranges::any_of(earlier.stores, is_it)) return run_touched(earlier, write.offset);
    }
    if (!(write.offset - producer_.stores[stage_.consumed].access.offset).is_constant())
      return std::nullopt;
    return Run{write.offset.constant_term(), stage_.run};
  }

  /// The runs within which a consumer's access stays.
  static std::optional<Run> run_touched(const ScheduledKernel& consumer, const Extent& offset) {
    const ScheduledLoop& number = consumer.loops.front();
    const std::optional<Extent> stride = stride_along(offset, number.variable);
    if (!stride || !stride->is_constant()) return std::nullopt;
    const Range within = (offset - number.index() * *stride - offset.constant_term()).range();
    if (within.low < 0 || within.high >= stride->constant_term()) return std::nullopt;
    return Run{offset.constant_term(), stride->constant_term()};
  }

  /// Replaces the consumer's parallel loops by one that counts the producer's runs, which `read`
  /// follows.
  bool number_runs(const Access& read) {
    const std::optional<Run> own = run_in(read);
    if (!own) return false;
    const auto order = dense_order(read.offset, consumer_.loops_with(Role::Parallel), own->length);
    if (!order) return false;
    ScheduledLoop number{{unused_variable(consumer_), 1, Role::Parallel}};
    for (const ScheduledLoop& loop : *order) number.extent *= loop.extent;
    if (number.extent != count_runs(producer_, producer_.stores[stage_.consumed], stage_.run))
      return false;

    Extent rest = number.index();
    for (const ScheduledLoop& loop : *order) {
      const Extent position = &loop == &order->back() ? rest : mod(rest, loop.extent);
      consumer_.for_each_index(
          [&](Extent& index) { index = index.substitute(loop.variable, position); });
      rest = floor_div(rest, loop.extent);
    }
    std::erase_if(consumer_.loops,
                  [](const ScheduledLoop& loop) { return loop.role == Role::Parallel; });
    consumer_.loops.insert(consumer_.loops.begin(), number);
    return true;
  }

  bool stays_in_own_run(const Access& read) const {
    const std::optional<Run> own = run_in(read);
    if (!own) return false;
    const Range within = (read.offset - consumer_.loops.front().index() * own->length).range();
    return within.low >= own->first && within.high < own->first + own->length;
  }

  const Plan& plan_;
  Step step_;
  ScheduledKernel& producer_;
  ScheduledKernel consumer_;
  Stage& stage_ = consumer_.stage;
  std::multimap<int, Access>
      writers_;  ///< By slot, the stores of the producer and its earlier consumers.
  bool has_conflict_ = false;
};

/// Whether the `merged` kernel shares the work out as well as its two parts did.
bool is_balanced(const ScheduledKernel& merged, const ScheduledKernel& producer,
                 const ScheduledKernel& consumer, const Integers& hints) {
  const auto tasks = [&](const ScheduledKernel& kernel) {
    return kernel.task_count().evaluate(hints);
  };
  if (tasks(merged) == tasks(producer)) {
    return tasks(merged) >= std::min(wanted_tasks, tasks(consumer) / most_consumer_tasks);
  }
  // A product whose depth is cut has as many partial sums as fit in the cache.
  const auto is_cut = [](const ScheduledLoop& loop) {
    return loop.chunk > 0 && !loop.is_distributed();
  };
  const bool may_grow = producer.kernel_template() != KernelTemplate::Product ||
                        std::ranges::none_of(producer.loops, is_cut);
  return may_grow && tasks(merged) >= wanted_tasks;
}

}  // namespace

void fuse_consumers(Plan& plan, const Target& target, const Integers& hints) {
  std::vector<Step> steps;
  for (Step& step : plan.steps) {
    const std::optional<int64_t> run = run_of(step);
    std::optional<Step> merged = run && !steps.empty() && takes_consumers(steps.back())
                                     ? ConsumerFusion(plan, steps.back(), step).merge(*run)
                                     : std::nullopt;
    if (merged) keep_runs_whole(merged->kernel(), target);
    if (!merged || !is_balanced(merged->kernel(), steps.back().kernel(), step.kernel(), hints)) {
      steps.push_back(std::move(step));
      continue;
    }
    forget_remarks(plan.remarks, step);
    steps.back() = std::move(*merged);
  }
  plan.steps = std::move(steps);
}

void keep_runs_whole(ScheduledKernel& producer, const Target& target) {
  if (producer.stages.empty()) return;
  const Stage& stage = producer.stages.front().stage;
  if (producer.kernel_template() == KernelTemplate::Product) {
    const int64_t width = producer.fitted(target).panel_width(producer.tile_dtype());
    ScheduledLoop& panels = producer.loop(role::panels);
    panels.chunk = checked::round_up(panels.chunk, stage.run / std::gcd(stage.run, width));
    return;
  }
  for (ScheduledLoop& loop : producer.loops) {
    if (!loop.is_distributed() ||
        stride_along(producer.stores[stage.consumed].access.offset, loop.variable) != 1) {
      continue;
    }
    const int64_t trip = int64_t{loop.unroll} * (loop.vectorized ? target.loop_lanes() : 1);
    loop.chunk = checked::round_up(loop.chunk, std::lcm(stage.run, trip));
  }
}

}  // namespace vitrify::cpu
