#include <algorithm>
#include <ranges>

#include "base/checked.h"
#include "cpu/schedule/schedule.h"

namespace vitrify::cpu {
namespace {

using checked::ceil_div;
using checked::round_up;

/// Instructions on single elements in one task: some microseconds, against some tens of nanoseconds
/// to claim it.
constexpr int64_t task_work = 1 << 15;
/// A kernel that would have too few tasks gets smaller ones, down to this.
constexpr int64_t least_task_work = 1 << 11;
/// Each task of a scatter reads and checks every index, so it takes this much of each slice.
constexpr int64_t least_scattered_run = 64;
/// A size that is traced while it is small, as that of a KV cache is, will soon be this large. A
/// product of such sizes is taken to grow no more than `most_growth` times.
constexpr int64_t grown_size = 512;
constexpr int64_t most_growth = 32;
/// Independent sums that hide an addition's latency.
constexpr int accumulators = 4;
/// A range's rows are often gathered from afar, so one trip takes much of each.
constexpr int range_vectors = 8;
/// Outputs along a row that a window computes together, sharing their loads. With the taps of one
/// row of a filter, they fit in 16 registers.
constexpr int window_outputs = 8;
/// A wide window's task: few enough channels for its rows to stay in the L1 cache, and enough rows
/// of results for each row of taps that the halo adds little.
constexpr int64_t window_channels = 32;
constexpr int64_t rows_per_tap_row = 2;
constexpr int64_t small_window = 3;
/// The longest innermost reduced loop that is unrolled whole, and the most taps that make a window.
constexpr int64_t longest_unrolled = 7;
constexpr int64_t most_taps = 256;
/// A window holds a copy of a tap's arithmetic for each tap and output. Beyond this cost, that only
/// slows compilation.
constexpr int most_tap_cost = 16;
/// Additions into one accumulator before it joins the total, so that rounding errors stay small.
constexpr int64_t longest_run = 256;
/// A value that costs this much is kept between a row's passes, if the row fits in the L2 cache.
constexpr int least_kept_cost = 10;
constexpr int64_t longest_kept_row = 1 << 14;

class Scheduler {
 public:
  Scheduler(ScheduledKernel& kernel, const Target& target, const Integers& hints)
      : kernel_(kernel),
        lanes_(target.loop_lanes()),
        target_(target),
        hints_(hints),
        grown_(hints),
        outermost_(kernel.loops.front().variable) {
    for (int64_t& size : grown_) size = std::max(size, grown_size);
  }

  void run() {
    if (kernel_.reduced_range()) {
      vectorize_across_range();
      return distribute();
    }
    if (!transpose() && !update_along_rows()) vectorize();
    if (kernel_.loops.back().role == Role::Reduced) {
      unroll_reduction();
      shorten_runs();
      keep_costly_values();
    }
    distribute();
  }

 private:
  /// A schedule for a short inner loop would be slow for a long one, and the converse costs little.
  int64_t length(const ScheduledLoop& loop) const {
    const int64_t traced = std::max<int64_t>(loop.extent.evaluate(hints_), 1);
    if (loop.role == Role::Reduced && kernel_.reduced_range()) return ceil_div(traced, ranges());
    if (loop.variable == outermost_ || loop.extent.is_constant()) return traced;
    const int64_t grown =
        std::min(loop.extent.evaluate(grown_), std::max(traced * most_growth, grown_size));
    return std::max(traced, grown);
  }

  /// They are taken to share their axis evenly.
  int64_t ranges() const {
    int64_t count = 1;
    for (const ScheduledLoop& loop : kernel_.loops_with(Role::Parallel)) {
      if (kernel_.has_range_along(loop)) count *= length(loop);
    }
    return count;
  }

  void vectorize_across_range() {
    ScheduledLoop& across = kernel_.loops.end()[-2];
    if (across.extent == 1 || kernel_.has_range_along(across)) return;
    across.vectorized = true;
    across.unroll =
        static_cast<int>(std::clamp<int64_t>(length(across) / lanes_, 1, range_vectors));
  }

  int64_t step(const ScheduledLoop& loop) const {
    return int64_t{loop.unroll} * (loop.vectorized ? lanes_ : 1);
  }

  int64_t iterations(Role role) const {
    int64_t total = 1;
    for (const ScheduledLoop& loop : kernel_.loops_with(role)) total *= length(loop);
    return total;
  }

  int64_t body_cost() const {
    auto cost = static_cast<int64_t>(kernel_.stores.size());
    for (const Instruction& step : kernel_.body) {
      if (const auto* apply = step.as<instruction::Apply>()) cost += info(apply->function).cost;
      if (step.as<instruction::Load>() || step.as<instruction::Reduce>()) ++cost;
    }
    return cost;
  }

  /// The arithmetic that is redone at each step of `loop`.
  int cost_within(const ScheduledLoop& loop) const {
    const std::vector<std::set<int>> dependences = kernel_.dependences();
    int cost = 0;
    for (size_t i = 0; i < kernel_.body.size(); ++i) {
      const auto* apply = kernel_.body[i].as<instruction::Apply>();
      if (apply && dependences[i].contains(loop.variable)) cost += info(apply->function).cost;
    }
    return cost;
  }

  /// Whether each step of this many elements is to another cache line.
  bool is_far(const Extent& stride) const {
    return std::abs(stride.evaluate(hints_)) * int64_t{sizeof(float)} >= cache_line_bytes;
  }

  /// If a scatter's updates lie along its serial loops, has it take them one by one in that order.
  bool update_along_rows() {
    std::vector<ScheduledLoop>& loops = kernel_.loops;
    const Extent& target = kernel_.stores.front().access.offset;
    const auto is_serial = [](const ScheduledLoop& loop) { return loop.role == Role::Serial; };
    const auto is_slow = [&](const ScheduledLoop& loop) {
      const std::optional<Extent> stride = stride_along(target, loop.variable);
      return is_serial(loop) || loop.extent == 1 || !stride || is_far(*stride);
    };
    if (std::ranges::none_of(loops, is_serial) || !std::ranges::all_of(loops, is_slow))
      return false;
    std::ranges::stable_partition(loops, std::not_fn(is_serial));
    return true;
  }

  /// Instructions for each element, if the vectors lie along `loop`.
  double cost_along(const ScheduledLoop& loop,
                    const std::vector<std::set<int>>& dependences) const {
    const auto lanes = static_cast<double>(lanes_);
    const auto reduced = static_cast<double>(iterations(Role::Reduced));
    const auto penalty = [&](const Extent& offset) {
      const std::optional<Extent> stride = stride_along(offset, loop.variable);
      if (!stride) return 3 * lanes;
      return *stride == 0 || *stride == 1 ? 0 : is_far(*stride) ? 2 * lanes : lanes;
    };
    auto cost = static_cast<double>(body_cost());
    for (const Instruction& step : kernel_.body) {
      if (const auto* load = step.as<instruction::Load>()) {
        const bool from_data = std::ranges::any_of(
            step.operands, [&](int bind) { return dependences[bind].contains(loop.variable); });
        cost += from_data ? 2 * lanes : penalty(load->access.offset);
      }
    }
    for (const Store& store : kernel_.stores) {
      const bool each_time = kernel_.loops.back().role != Role::Reduced ||
                             store.access.offset.depends_on(kernel_.loops.back().variable);
      // A scattered store costs more than a gathered load: it must first own each line.
      cost += 1.5 * penalty(store.access.offset) / (each_time ? 1 : reduced);
    }
    const auto size = static_cast<double>(length(loop));
    const double folding = loop.role == Role::Reduced ? 2 * lanes / reduced : 0;
    return cost * static_cast<double>(ceil_div(length(loop), lanes_)) / size + folding;
  }

  /// If a map reads along one loop and writes along another, has it work in squares of the two.
  bool transpose() {
    std::vector<ScheduledLoop>& loops = kernel_.loops;
    const auto runs_along = [&](const Access& access, const ScheduledLoop& loop) {
      return length(loop) >= lanes_ && stride_along(access.offset, loop.variable) == 1;
    };
    const auto is_written = [&](const Store& store) {
      return runs_along(store.access, loops.back());
    };
    if (loops.back().role != Role::Parallel || !std::ranges::all_of(kernel_.stores, is_written))
      return false;
    for (const Access& access : kernel_.accesses()) {
      const auto read = std::ranges::find_if(loops, [&](const ScheduledLoop& loop) {
        return loop.role == Role::Parallel && runs_along(access, loop);
      });
      const std::optional<Extent> across = stride_along(access.offset, loops.back().variable);
      if (read == loops.end() || !across || *across == 0 || *across == 1) continue;
      read->transposed = true;
      read->unroll = lanes_;
      loops.back().vectorized = true;
      std::rotate(read, read + 1, loops.end() - 1);
      return true;
    }
    return false;
  }

  /// Picks the vector loop, and makes it the innermost of its role.
  void vectorize() {
    const std::vector<std::set<int>> dependences = kernel_.dependences();
    std::vector<ScheduledLoop>& loops = kernel_.loops;
    auto best = std::ranges::find(loops, Role::Parallel, &ScheduledLoop::role);
    for (auto loop = best; loop != loops.end(); ++loop) {
      if (cost_along(*loop, dependences) <= cost_along(*best, dependences)) best = loop;
    }
    if (best->extent == 1) return;
    best->vectorized = true;
    const Role role = best->role;
    std::rotate(best, best + 1, std::find_if(best, loops.end(), [&](const ScheduledLoop& loop) {
                  return loop.role != role;
                }));
  }

  void unroll_reduction() {
    std::vector<ScheduledLoop>& loops = kernel_.loops;
    const auto parallel = std::ranges::count(loops, Role::Parallel, &ScheduledLoop::role);
    ScheduledLoop& across = loops[parallel - 1];
    ScheduledLoop& along = loops.back();
    const auto vectors = [&](const ScheduledLoop& loop) {
      return static_cast<int>(std::clamp<int64_t>(length(loop) / lanes_, 1, accumulators));
    };
    const bool is_window = across.vectorized && parallel > 1 && along.extent.is_constant() &&
                           iterations(Role::Reduced) <= most_taps &&
                           cost_within(along) <= most_tap_cost &&
                           std::ranges::max(kernel_.passes_before()) == 1 &&
                           std::ranges::none_of(kernel_.stores, [&](const Store& store) {
                             return store.access.offset.depends_on(along.variable);
                           });
    if (along.vectorized) {
      along.unroll = vectors(along);
    } else if (is_window && length(along) <= longest_unrolled) {
      is_window_ = true;
      along.unroll = static_cast<int>(length(along));
      ScheduledLoop& row = loops[parallel - 2];
      row.unroll = static_cast<int>(even_piece(length(row), window_outputs));
      if (parallel > 2) loops[parallel - 3].prefetched = kernel_.find<instruction::Bind>() < 0;
    } else if (across.vectorized) {
      across.unroll = vectors(across);
      const int64_t all = iterations(Role::Parallel) / lanes_;
      while (across.unroll > 1 && all < across.unroll * target_.least_tasks()) across.unroll /= 2;
    }
  }

  void shorten_runs() {
    const auto is_float_sum = [](const Instruction& step) {
      const auto* reduce = step.as<instruction::Reduce>();
      return reduce && reduce->function == ElementOp::Add && is_float(step.dtype);
    };
    if (std::ranges::none_of(kernel_.body, is_float_sum)) return;
    int64_t run = 1;
    for (ScheduledLoop& loop : std::views::reverse(kernel_.loops)) {
      if (loop.role != Role::Reduced) return;
      const int64_t trips = ceil_div(length(loop), step(loop));
      if (!loop.extent.is_constant() || run * trips > 2 * longest_run) {
        loop.chunk = ceil_div(longest_run, run) * step(loop);
        // Partial results add up too, so an outer loop may need cutting in its turn.
        run = ceil_div(length(loop), loop.chunk);
      } else {
        run *= trips;
      }
    }
  }

  /// Keeps each costly value that a later pass over the row would compute again.
  void keep_costly_values() {
    const ScheduledLoop& row = kernel_.loops.back();
    if (!row.vectorized || iterations(Role::Reduced) != length(row) ||
        kernel_.loops_with(Role::Reduced).size() > 1 || length(row) > longest_kept_row) {
      return;
    }
    const std::vector<Instruction>& body = kernel_.body;
    const std::vector<std::set<int>> dependences = kernel_.dependences();
    const std::vector<int> passes = kernel_.passes_before();
    std::vector<int> first_pass(body.size(), -1);
    std::vector<int> cost(body.size());
    const std::function<int(int, int)> need = [&](int position, int pass) {
      if (!dependences[position].contains(row.variable)) return 0;
      if (first_pass[position] >= 0) {
        if (first_pass[position] == pass) return cost[position];
        if (cost[position] >= least_kept_cost) {
          kernel_.kept.push_back(position);
          cost[position] = 1;
        }
        return cost[position];
      }
      first_pass[position] = pass;
      const auto* apply = body[position].as<instruction::Apply>();
      int total = apply ? info(apply->function).cost : 1;
      for (const int operand : body[position].operands) total += need(operand, pass);
      return cost[position] = std::min(total, least_kept_cost);
    };
    const int last = std::ranges::max(passes);
    for (int pass = 0; pass < last; ++pass) {
      for (size_t i = 0; i < body.size(); ++i) {
        if (body[i].as<instruction::Reduce>() && passes[i] == pass + 1)
          need(body[i].operands[0], pass);
      }
    }
    for (const Store& store : kernel_.stores) need(store.value, last);
  }

  /// A window reads each row of its input once for each row of taps. If those rows would not stay
  /// in the cache, a task takes a few channels of them.
  bool cut_channels(int64_t work) {
    std::vector<ScheduledLoop>& loops = kernel_.loops;
    const auto parallel = std::ranges::count(loops, Role::Parallel, &ScheduledLoop::role);
    if (parallel < 3) return false;
    ScheduledLoop& channels = loops[parallel - 1];
    const int64_t row = length(loops[parallel - 2]);
    const int64_t tap_rows = iterations(Role::Reduced) / length(loops.back());
    // A small window reads each row so seldom that the L2 cache serves it well enough.
    const int64_t room = tap_rows > small_window ? target_.l1_bytes : target_.l2_bytes / 2;
    if (tap_rows * row * length(channels) * int64_t{sizeof(float)} <= room) return false;
    channels.chunk = window_channels;
    for (int i = 0; i < parallel - 3; ++i) loops[i].chunk = 1;
    loops[parallel - 3].chunk = even_piece(
        length(loops[parallel - 3]),
        std::max(rows_per_tap_row * tap_rows, task_work / (work * row * channels.chunk)));
    int64_t& rows = loops[parallel - 3].chunk;
    while (rows > 1 && kernel_.task_count().evaluate(hints_) < wanted_tasks) rows /= 2;
    return true;
  }

  /// Whether a loop's length varies, and those around it could never give enough tasks.
  bool must_grow_into_tasks(const ScheduledLoop& loop) const {
    Extent around = 1;
    for (const ScheduledLoop* outer = kernel_.loops.data(); outer != &loop; ++outer) {
      if (outer->role == Role::Parallel) around *= outer->extent;
    }
    return !loop.extent.is_constant() && around.range().high < wanted_tasks;
  }

  /// Inner loops stay whole while they fit in a task; the next is cut, and the outer ones are
  /// tasks.
  void distribute() {
    int64_t work = body_cost() * iterations(Role::Reduced) * iterations(Role::Serial);
    bool is_cut = false;
    if (is_window_ && cut_channels(work)) return;
    const int64_t share = work * iterations(Role::Parallel) / (2 * wanted_tasks);
    const bool is_fixed = kernel_.iterations({Role::Parallel}).is_constant();
    const int64_t room = is_fixed ? std::clamp(share, least_task_work, task_work) : task_work;
    for (ScheduledLoop& loop : std::views::reverse(kernel_.loops)) {
      if (loop.role != Role::Parallel) continue;
      const bool is_outermost = &loop == &kernel_.loop(Role::Parallel);
      if (is_cut) {
        loop.chunk = loop.unroll;
      } else if (is_outermost || work * length(loop) > room || must_grow_into_tasks(loop)) {
        const int64_t most = ceil_div(room, work);
        const bool is_even = loop.extent.is_constant();
        // Two tasks should not write to one cache line.
        const int64_t run = kernel_.loops_with(Role::Serial).empty() ? 16 : least_scattered_run;
        const int64_t unit = loop.vectorized ? round_up(run, step(loop)) : step(loop);
        loop.chunk = round_up(is_even ? even_piece(length(loop), most) : most, unit);
        is_cut = true;
      }
      work *= length(loop);
    }
  }

  ScheduledKernel& kernel_;
  int lanes_;
  const Target& target_;
  const Integers& hints_;
  Integers grown_;
  int outermost_;
  bool is_window_ = false;
};

}  // namespace

void schedule_loops(ScheduledKernel& kernel, const Target& target, const Integers& hints) {
  Scheduler(kernel, target, hints).run();
}

void schedule_sort(ScheduledKernel& kernel, const Integers& hints) {
  constexpr int64_t work_for_each_key = 64;
  const int64_t keys = std::max<int64_t>(kernel.loop(Role::Key).extent.evaluate(hints), 1);
  int64_t rows = ceil_div(task_work, work_for_each_key * keys);
  for (ScheduledLoop& loop : std::views::reverse(kernel.loops)) {
    if (loop.role != Role::Parallel) continue;
    loop.chunk = rows;
    rows = ceil_div(rows, std::max<int64_t>(loop.extent.evaluate(hints), 1));
  }
}

}  // namespace vitrify::cpu
