#pragma once

#include <functional>
#include <map>

#include "kernels/scope.h"

/// Loops as a schedule describes them, with their tails.
namespace vitrify::kernels {

struct Interval {
  jit::Value begin;
  jit::Value end;
};

/// For each loop, by its variable, the part that the current task covers.
std::map<int, Interval> task_intervals(Scope& scope);

/// Gets the scope of one trip, the shifts of the copies that are in flight, and the carried values.
using Trip = std::function<jit::Values(Scope&, const std::vector<Shift>&, const jit::Values&)>;

/// Runs `loop` over `interval`, which begins at a multiple of a whole trip and ends at one or at
/// the loop's extent. A vectorised loop has `lanes` lanes. What does not fill a trip gets shorter
/// ones.
jit::Values iterate(Scope& scope, const plan::Loop& loop, const Interval& interval, int lanes,
                    const jit::Values& carried, const Trip& trip);

/// Runs `loop` in pieces of its `chunk`, or as one piece if it has none. An empty loop is one piece
/// too.
jit::Values for_each_chunk(
    Scope& scope, const plan::Loop& loop, const jit::Values& carried,
    const std::function<jit::Values(Scope&, const Interval&, const jit::Values&)>& body);

/// Each of `outer` together with each of `inner`.
std::vector<Shift> cross(const std::vector<Shift>& outer, const std::vector<Shift>& inner);

}  // namespace vitrify::kernels
