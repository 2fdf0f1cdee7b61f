#include "cpu/schedule/stages.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <set>

#include "cpu/schedule/lines.h"
#include "cpu/schedule/merging.h"
#include "cpu/schedule/schedule.h"
#include "fusion/product.h"

namespace vitrify::cpu {
namespace {

/// The widest stride of a window that is looked for.
constexpr int64_t widest_stride = 4;
/// With fewer rows in a line, a product would read its weights too often.
constexpr int64_t least_rows = 24;
/// Lines are tasks, and a thread's first must make its halo.
constexpr int64_t least_lines = wanted_tasks / 2;
/// Halos add up along a chain. No stage may then need more than so many tasks' lines at once.
constexpr int64_t widest_halo = 5;
/// The buffers must take this many tasks in a row, or halos would be made too often.
constexpr int64_t least_streak = 4;
/// A task makes at least this part of the L2 cache, or starting it would cost more than it saves.
constexpr int64_t most_tasks_in_cache = 256;

bool can_be_stage(const Step& step, const Graph& graph) {
  if (!step.is_kernel()) return false;
  const ScheduledKernel& kernel = step.kernel();
  const bool is_plain =
      kernel.kernel_template() == KernelTemplate::Loops ||
      (kernel.kernel_template() == KernelTemplate::Product &&
       kernel.iterations({Role::Parallel}) == 1 &&
       fusion::attributes_of<PanelMatmul>(kernel.as<op::Target>())->narrow_vectors == 0);
  return is_plain && std::ranges::none_of(
                         step.values, [&](Value value) { return graph[value].is<op::Scatter>(); });
}

/// The one buffer that a step writes.
std::optional<int> written_buffer(const Step& step) {
  std::set<int> buffers;
  for (const Access& write : step.kernel().writes()) buffers.insert(step.buffers[write.slot]);
  return buffers.size() == 1 ? std::optional(*buffers.begin()) : std::nullopt;
}

/// A kernel on its way to being a stage.
struct Part {
  Kernel kernel;
  Stage stage;
  /// How much of the depth each access of the first operand stands for.
  int64_t run;
};

/// What some accesses touch of a buffer, in elements.
struct Reach {
  DType dtype;
  Extent image_stride;
  int64_t line_stride;
  Range range;  ///< In line 0 of image 0.
};

/// That of all the accesses to `slot`, if they move alike.
std::optional<Reach> reach_of(const Part& part, int slot) {
  std::optional<Reach> all;
  for (size_t number = 0; const Access& access : part.kernel.accesses()) {
    const size_t position = number++;
    if (access.slot != slot) continue;
    const std::optional<Extent> by_image = stride_along(access.offset, image_variable);
    const std::optional<Extent> by_line = stride_along(access.offset, line_variable);
    const bool is_operand = position < part.kernel.operands.size();
    if (!by_image || !by_line || !by_line->is_constant() || (is_operand && position > 0)) {
      return std::nullopt;
    }
    Range range = access.offset.substitute(image_variable, 0).substitute(line_variable, 0).range();
    if (range.low < 0 || range.high == INT64_MAX) return std::nullopt;
    if (is_operand) range.high += part.run - 1;
    if (!all) all = {access.dtype, *by_image, by_line->constant_term(), range};
    if (all->dtype != access.dtype || all->image_stride != *by_image ||
        all->line_stride != *by_line)
      return std::nullopt;
    all->range = {std::min(all->range.low, range.low), std::max(all->range.high, range.high)};
  }
  return all;
}

bool touches(const Part& part, int slot) {
  return std::ranges::count(part.kernel.accesses(), slot, &Access::slot) > 0;
}

bool writes(const Part& part, int slot) { return part.kernel.stores.front().access.slot == slot; }

/// Makes one step of several, of which all but the last write only temporaries that no other step
/// knows.
class Chain {
 public:
  Chain(std::span<const Step> steps, Lines lines) : lines_(std::move(lines)) {
    for (const Step& step : steps.first(steps.size() - 1)) {
      const int buffer = written_buffer(step).value();
      if (std::ranges::count(slots_.buffers, buffer) > 0) continue;
      slots_.buffers.push_back(buffer);
      slots_.origins.push_back(0);
    }
    temporaries_ = static_cast<int>(slots_.buffers.size());
    for (const Step& step : steps) add(step);
  }

  std::optional<Step> merge(const Plan& plan, const Target& target, const Integers& hints) && {
    Part& last = parts_.back();
    last.stage.lines = lines_.count;
    if (!is_sound_ || !peel(last.kernel, line_variable, lines_.count) || !writes_apart(plan)) {
      return std::nullopt;
    }
    // A reader's footprint is known before those of what it reads.
    for (int slot = temporaries_; slot-- > 0;) {
      if (!connect(slot)) return std::nullopt;
    }
    ScheduledKernel merged;
    merged.loops = {{{image_variable, lines_.images, role::image}, 1},
                    {{line_variable, lines_.count, role::line}, 1}};
    merged.line_buffers = buffers_;
    merged.longest_streak = longest_streak(target);
    const auto is_short = [](const Part& part) {
      const Footprint& own = part.stage.footprint;
      return own.end - own.first > widest_halo * own.step ||
             (part.kernel.as<op::Target>() &&
              part.kernel.loop(Role::Row).extent.constant().value_or(0) < least_rows);
    };
    int64_t task_bytes = 0;
    for (const LineBuffer& each : buffers_) task_bytes += each.line_bytes * each.footprint.step;
    if (task_bytes * most_tasks_in_cache < target.l2_bytes ||
        merged.longest_streak < least_streak || std::ranges::any_of(parts_, is_short) ||
        merged.task_count().evaluate(hints) < least_lines) {
      return std::nullopt;
    }
    for (Part& part : parts_) {
      part.kernel.for_each_access([&](Access& access) {
        if (access.slot < temporaries_) access.offset = access.offset.substitute(image_variable, 0);
      });
      merged.stages.push_back(schedule_as_one_task(part.kernel, target, hints));
      merged.stages.back().stage = part.stage;
    }
    return Step{slots_, std::move(merged)};
  }

 private:
  /// A kernel that fills borders becomes a part for each of them, as they lie in different lines.
  void add(const Step& step) {
    Kernel kernel = unscheduled(step.kernel());
    is_sound_ =
        is_sound_ && move_into(slots_, step, kernel) && peel(kernel, image_variable, lines_.images);
    const int64_t run = step.kernel().packing().step_depth();
    if (kernel.accesses().size() > kernel.stores.size() ||
        kernel.stores.front().access.slot >= temporaries_) {
      parts_.push_back({kernel, {}, run});
      return;
    }
    for (const Store& store : kernel.stores) {
      parts_.push_back({kernel, {}, run});
      parts_.back().kernel.stores = {store};
    }
  }

  /// Whether the last stage writes nothing that a later task might yet read.
  bool writes_apart(const Plan& plan) const {
    return std::ranges::all_of(parts_.back().kernel.stores, [&](const Store& store) {
      const int slot = store.access.slot;
      return slot >= temporaries_ &&
             plan.buffers[slots_.buffers[slot]].kind != Buffer::Kind::Updated &&
             std::ranges::count_if(parts_, [&](const Part& part) { return touches(part, slot); }) ==
                 1;
    });
  }

  /// Finds the lines of a temporary, and the footprints of the parts that write it.
  bool connect(int slot) {
    const auto reads = [&](const Part& part) { return touches(part, slot) && !writes(part, slot); };
    if (std::ranges::count_if(parts_, reads) != 1) return false;
    const Part& reader = *std::ranges::find_if(parts_, reads);
    const std::optional<Reach> read = reach_of(reader, slot);
    if (!read || reader.stage.lines == 0 || read->line_stride <= 0 ||
        !stays_in_image(*read, reader.stage.lines)) {
      return false;
    }
    for (int64_t stride = 1; stride <= widest_stride; ++stride) {
      if (read->line_stride % stride != 0) continue;
      const int64_t length = read->line_stride / stride;
      const int64_t top = read->range.low / length;
      const int64_t height = read->range.high / length + 1 - top;
      const Footprint& wanted = reader.stage.footprint;
      Footprint own{.step = wanted.step * stride,
                    .first = wanted.first * stride + top,
                    .end = (wanted.end - 1) * stride + top + height};
      own.first_new = std::max(wanted.first_new * stride + top, own.end - own.step);

      std::vector<Part> parts = parts_;
      const auto fits = [&](Part& part) {
        return !writes(part, slot) || place_writer(part, *read, length, own);
      };
      if (!std::ranges::all_of(parts, fits)) continue;
      parts_ = std::move(parts);
      buffers_.push_back({slot, length * size_in_bytes(read->dtype), own, height > stride});
      return true;
    }
    return false;
  }

  bool stays_in_image(const Reach& reach, int64_t lines) const {
    return lines_.images == 1 ||
           provably_less_equal(reach.range.high + reach.line_stride * (lines - 1) + 1,
                               reach.image_stride);
  }

  /// Cuts a part into lines such that each writes one of a buffer's, which have this `length`.
  bool place_writer(Part& part, const Reach& read, int64_t length, const Footprint& wanted) const {
    const int slot = part.kernel.stores.front().access.slot;
    const std::optional<Reach> image = reach_of(part, slot);
    if (!image || image->dtype != read.dtype || image->image_stride != read.image_stride ||
        !stays_in_image(*image, 1)) {
      return false;
    }
    const int64_t top = image->range.low / length;
    const int64_t lines = image->range.high / length + 1 - top;
    if (!peel(part.kernel, line_variable, lines)) return false;
    const std::optional<Reach> line = reach_of(part, slot);
    if (!line || (lines > 1 && line->line_stride != length) || line->range.low / length != top ||
        line->range.high / length != top) {
      return false;
    }
    part.stage = {lines,
                  {wanted.step, wanted.first - top, wanted.first_new - top, wanted.end - top}};
    return true;
  }

  /// As long as leaves room in the L2 cache for the weights, and for what streams through.
  int64_t longest_streak(const Target& target) const {
    int64_t room = target.l2_bytes * 5 / 8;
    for (const Part& part : parts_) {
      if (!part.kernel.as<op::Target>()) continue;
      const Extent elements = part.kernel.iterations({Role::Column, Role::Reduced, Role::Depth});
      if (!elements.is_constant()) return 0;
      room -= elements.constant_term() * part.run * size_in_bytes(part.kernel.operands[0].dtype);
    }
    const auto fits = [&](int64_t streak) {
      int64_t bytes = 0;
      for (const LineBuffer& buffer : buffers_) bytes += buffer.bytes(streak);
      return bytes <= room;
    };
    int64_t streak = 0;
    while (streak < lines_.count && fits(streak + 1)) ++streak;
    return streak;
  }

  Lines lines_;
  fusion::Slots slots_;  ///< The temporaries come first, in the order in which they are written.
  int temporaries_;
  std::vector<Part> parts_;
  std::vector<LineBuffer> buffers_;
  bool is_sound_ = true;
};

/// The last stage's lines decide all others'. A stage that suggests none has its producer's.
std::optional<Step> merge(std::span<const Step> steps, const Plan& plan, const Target& target,
                          const Integers& hints) {
  std::set<Lines> tried;
  for (const Step& step : std::views::reverse(steps)) {
    const std::optional<Lines> lines = natural_lines(unscheduled(step.kernel()));
    if (!lines || !tried.insert(*lines).second) continue;
    if (auto merged = Chain(steps, *lines).merge(plan, target, hints)) return merged;
  }
  return std::nullopt;
}

}  // namespace

void fuse_stages(Plan& plan, const Graph& graph, const Target& target, const Integers& hints) {
  std::map<int, std::set<size_t>> users;
  for (size_t i = 0; i < plan.steps.size(); ++i) {
    for (const int buffer : plan.steps[i].buffers) users[buffer].insert(i);
  }
  // Where a chain from `first` to `last` would start with one more temporary, too large for the L2
  // cache.
  const auto extend = [&](size_t first, size_t last) -> std::optional<size_t> {
    if (first == 0 || !can_be_stage(plan.steps[first - 1], graph)) return std::nullopt;
    const std::optional<int> buffer = written_buffer(plan.steps[first - 1]);
    if (!buffer || plan.buffers[*buffer].kind != Buffer::Kind::Arena ||
        plan.buffers[*buffer].bytes.evaluate(hints) < target.l2_bytes * 7 / 8 ||
        *users[*buffer].rbegin() > last) {
      return std::nullopt;
    }
    const size_t start = *users[*buffer].begin();
    const auto fills_it = [&](const Step& step) {
      return can_be_stage(step, graph) && written_buffer(step) == buffer;
    };
    return std::ranges::all_of(std::span(plan.steps).first(first).subspan(start), fills_it)
               ? std::optional(start)
               : std::nullopt;
  };

  std::vector<Step> steps;
  for (size_t end = plan.steps.size(); end > 0;) {
    size_t first = end - 1;
    std::optional<Step> merged;
    for (std::optional<size_t> start = first; start && can_be_stage(plan.steps[end - 1], graph);) {
      start = extend(first, end - 1);
      std::optional<Step> longer =
          start ? merge(std::span(plan.steps).first(end).subspan(*start), plan, target, hints)
                : std::nullopt;
      if (!longer) break;
      merged = std::move(longer);
      first = *start;
    }
    for (size_t i = first; i + 1 < end; ++i) {
      plan.buffers[written_buffer(plan.steps[i]).value()].bytes = 0;
      forget_remarks(plan.remarks, plan.steps[i + 1]);
    }
    steps.push_back(merged ? std::move(*merged) : std::move(plan.steps[first]));
    end = first;
  }
  std::ranges::reverse(steps);
  plan.steps = std::move(steps);
}

}  // namespace vitrify::cpu
