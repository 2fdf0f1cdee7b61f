#pragma once

#include "plan/plan.h"

/// A reduction of short runs, such as the search for the scale of each group of activations, is too
/// wide to be fused element by element with the kernel that makes those runs. It can still *ride*
/// in that kernel, its *host*: each task ends by reducing the runs that it has stored, which are
/// then in its own core's cache.
namespace vitrify::plan {

/// Merges each step that can ride into the step before it.
void seat_riders(Plan& plan, const Target& target, const Integers& hints);

/// Lengthens the tasks of a host until none ends within a run.
void keep_runs_whole(Kernel& host, const Target& target);

}  // namespace vitrify::plan
