#pragma once

#include "cpu/isa.h"
#include "cpu/schedule/kernel.h"
#include "graph/graph.h"

/// A schedule says how a kernel's loops are vectorised, unrolled and cut into tasks. It is tuned
/// for the symbols' hints, with room to grow, and right for any size. The order of its
/// arithmetic never depends on the number of cores.
namespace vitrify::cpu {

/// Fuses, lays out and schedules a graph whose algorithms have been chosen. Without `fuses`, each
/// operation but a view gets its own kernel.
Plan make_plan(const Graph& graph, const Target& target, bool fuses = true);

ScheduledKernel schedule_as_one_task(const Kernel& kernel, const Target& target,
                                     const Integers& hints);

void schedule_loops(ScheduledKernel& kernel, const Target& target, const Integers& hints);
void schedule_sort(ScheduledKernel& kernel, const Integers& hints);
void schedule_tile(ScheduledKernel& kernel, const Target& processor, const Integers& hints);
void schedule_winograd_input(ScheduledKernel& kernel, const Integers& hints);
void schedule_winograd(ScheduledKernel& kernel, const Target& target, const Integers& hints);
void schedule_attention(ScheduledKernel& kernel, const Target& target);
/// Cuts a product's tasks further, until they are enough for the target's cores.
void share_among_cores(ScheduledKernel& kernel, const Target& target, const Integers& hints);

/// A scheduled kernel, followed by the same under each other schedule that may suit it.
std::vector<ScheduledKernel> schedules_to_try(const ScheduledKernel& kernel, const Target& target,
                                              const Integers& hints);

/// The length of the pieces, if `total` is cut into as few equal pieces of at most `most` as it can
/// be.
inline int64_t even_piece(int64_t total, int64_t most) {
  const int64_t pieces = std::max<int64_t>((total + most - 1) / most, 1);
  return std::max<int64_t>((total + pieces - 1) / pieces, 1);
}

}  // namespace vitrify::cpu
