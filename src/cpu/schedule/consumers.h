#pragma once

#include "cpu/isa.h"
#include "cpu/schedule/kernel.h"

/// A reduction of short runs, such as the search for the scale of each group of activations, is too
/// wide to be fused element by element with the kernel that makes those runs. It can still be a
/// *fused consumer* of that kernel: each task ends by reducing the runs that it has stored, which
/// are then in its own core's cache.
namespace vitrify::cpu {

/// Merges each step that can be a fused consumer into the step before it.
void fuse_consumers(Plan& plan, const Target& target, const Integers& hints);

/// Lengthens the tasks of a producer until none ends within a run.
void keep_runs_whole(ScheduledKernel& producer, const Target& target);

}  // namespace vitrify::cpu
