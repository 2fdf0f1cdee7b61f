#include "cpu/emit/iterate.h"

#include <ranges>

#include "codegen/arithmetic.h"

namespace vitrify::cpu {

using codegen::Value;
using codegen::Values;

std::map<int, Interval> task_intervals(BodyEmitter& emitter) {
  Builder& builder = emitter.builder();
  std::map<int, Interval> intervals;
  Value task = builder.task();
  for (const ScheduledLoop& loop : std::views::reverse(emitter.kernel().loops)) {
    Interval& interval = intervals[loop.variable] = {builder.index(0), emitter.index(loop.extent)};
    const Extent count = loop.is_distributed() ? ceil_div(loop.extent, loop.chunk) : 1;
    if (count == 1) continue;
    const Value rest = unsigned_div(task, emitter.index(count));
    interval.begin = (task - rest * emitter.index(count)) * loop.chunk;
    const Value end = interval.begin + loop.chunk;
    interval.end = divide_exactly(loop.extent, loop.chunk) ? end : codegen::min(end, interval.end);
    task = rest;
  }
  return intervals;
}

Values iterate(BodyEmitter& emitter, const ScheduledLoop& loop, const Interval& interval, int lanes,
               const Values& carried, const Trip& trip) {
  Builder& builder = emitter.builder();
  const int64_t width = loop.vectorized ? lanes : 1;
  const int64_t step = width * loop.unroll;
  const auto run = [&](const Value& first, int64_t copies, const Value& active, const Values& in) {
    BodyEmitter inner = loop.vectorized ? emitter.with_lanes(loop.variable, first, lanes, active)
                                        : emitter.with(loop.variable, first);
    std::vector<Shift> shifts;
    for (int64_t copy = 0; copy < copies; ++copy) shifts.push_back({{loop.variable, copy * width}});
    return trip(inner, shifts, in);
  };
  const auto run_all = [&](const Value& begin, const Value& end, int64_t copies, const Values& in) {
    return builder.loop(begin, end, copies * width, in, [&](const Value& first, const Values& now) {
      return run(first, copies, {}, now);
    });
  };
  const auto last_multiple = [&](int64_t multiple) {
    const bool is_exact = divide_exactly(loop.extent, multiple).has_value();
    return is_exact ? interval.end : unsigned_div(interval.end, multiple) * multiple;
  };

  const Value whole_trips = last_multiple(step);
  Values values = carried;
  if (loop.extent.range().high >= step)
    values = run_all(interval.begin, whole_trips, loop.unroll, values);
  if (divide_exactly(loop.extent, step)) return values;

  if (const std::optional<int64_t> extent = loop.extent.constant()) {
    const auto finish = [&] {
      const int64_t copies = *extent % step / width;
      const int64_t active = *extent % width;
      Values now = values;
      if (copies > 0) now = run(builder.index(*extent - *extent % step), copies, {}, now);
      if (active > 0) now = run(builder.index(*extent - active), 1, builder.index(active), now);
      return now;
    };
    return builder.branch(whole_trips < interval.end, finish, [&] { return values; });
  }
  const Value whole_vectors = last_multiple(width);
  if (loop.unroll > 1) values = run_all(whole_trips, whole_vectors, 1, values);
  if (divide_exactly(loop.extent, width)) return values;
  return builder.branch(
      whole_vectors < interval.end,
      [&] { return run(whole_vectors, 1, interval.end - whole_vectors, values); },
      [&] { return values; });
}

Values for_each_chunk(
    BodyEmitter& emitter, const ScheduledLoop& loop, const Values& carried,
    const std::function<Values(BodyEmitter&, const Interval&, const Values&)>& body) {
  Builder& builder = emitter.builder();
  const Interval whole{builder.index(0), emitter.index(loop.extent)};
  if (loop.chunk == 0) return body(emitter, whole, carried);
  return builder.loop(whole.begin, emitter.index(max(loop.extent, 1)), loop.chunk, carried,
                      [&](const Value& begin, const Values& now) {
                        BodyEmitter inner = emitter;
                        return body(inner, {begin, codegen::min(begin + loop.chunk, whole.end)},
                                    now);
                      });
}

std::vector<Shift> cross(const std::vector<Shift>& outer, const std::vector<Shift>& inner) {
  std::vector<Shift> all;
  for (const Shift& first : outer) {
    for (const Shift& second : inner) all.emplace_back(first).insert(second.begin(), second.end());
  }
  return all;
}

}  // namespace vitrify::cpu
