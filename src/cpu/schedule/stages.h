#pragma once

#include "cpu/isa.h"
#include "cpu/schedule/kernel.h"

/// Steps that pass large tensors from one to the next become the *stages* of one kernel. Its task
/// makes one line of the last stage, and first what that line needs of the earlier ones, in scratch
/// memory. So expanding, a depthwise convolution and projecting never leave the L2 cache.
///
/// A window also reads lines that earlier tasks needed, its *halo*. A thread that has just run
/// those tasks still holds them, and any other makes them again, with the same bits.
namespace vitrify::cpu {

/// Merges each run of steps that gains from it, outside the plan's regions. The others must
/// have no schedule yet.
void fuse_stages(Plan& plan, const Graph& graph, const Target& target, const Integers& hints);

}  // namespace vitrify::cpu
