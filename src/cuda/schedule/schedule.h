#pragma once

#include "cuda/schedule/kernel.h"

/// A schedule says how a kernel's loops are dealt to blocks and threads. It is tuned for the
/// symbols' hints and right for any size. No sum depends on the order in which blocks run.
namespace vitrify::cuda {

/// Fuses, lays out and schedules a graph whose algorithms have been chosen.
Plan make_plan(const Graph& graph, const Target& target, bool fuses = true);

}  // namespace vitrify::cuda
