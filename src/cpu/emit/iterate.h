#pragma once

#include <functional>
#include <map>

#include "cpu/emit/body_emitter.h"

/// Loops as a schedule describes them, with their tails.
namespace vitrify::cpu {

struct Interval {
  codegen::Value begin;
  codegen::Value end;
};

/// For each loop, by its variable, the part that the current task covers.
std::map<int, Interval> task_intervals(BodyEmitter& emitter);

/// Gets the emitter of one trip, the shifts of the copies that are in flight, and the carried
/// values.
using Trip =
    std::function<codegen::Values(BodyEmitter&, const std::vector<Shift>&, const codegen::Values&)>;

/// Runs `loop` over `interval`, which begins at a multiple of a whole trip and ends at one or at
/// the loop's extent. A vectorised loop has `lanes` lanes. What does not fill a trip gets shorter
/// ones.
codegen::Values iterate(BodyEmitter& emitter, const ScheduledLoop& loop, const Interval& interval,
                        int lanes, const codegen::Values& carried, const Trip& trip);

/// Runs `loop` in pieces of its `chunk`, or as one piece if it has none. An empty loop is one piece
/// too.
codegen::Values for_each_chunk(BodyEmitter& emitter, const ScheduledLoop& loop,
                               const codegen::Values& carried,
                               const std::function<codegen::Values(BodyEmitter&, const Interval&,
                                                                   const codegen::Values&)>& body);

/// Each of `outer` together with each of `inner`.
std::vector<Shift> cross(const std::vector<Shift>& outer, const std::vector<Shift>& inner);

}  // namespace vitrify::cpu
