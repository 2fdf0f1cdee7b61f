#pragma once

#include <string>
#include <variant>

#include "cuda/arch.h"
#include "fusion/plan.h"
#include "kernel/summary.h"

namespace vitrify::cuda {

/// Maps, rows and scatters. A *point* is one trip of the parallel loops, and `reducers` threads
/// share its reduced ones.
struct LoopsSchedule {
  int reducers = 1;
  /// Whether neighbouring threads share a point, rather than have neighbouring ones.
  bool reducers_inside = false;
  auto operator<=>(const LoopsSchedule&) const = default;
};

/// A block's part of a product's result, which its warps share as a grid.
struct TileSchedule {
  int rows;
  int columns;
  int warp_rows;
  int warp_columns;
  int keys = 0;  ///< In attention, how many a block takes at a time.
  auto operator<=>(const TileSchedule&) const = default;
};

/// A block sorts one row.
struct SortSchedule {
  auto operator<=>(const SortSchedule&) const = default;
};

/// All that decides one kernel's code, and nothing else: two that are equal share it.
struct ScheduledKernel : Kernel {
  std::variant<LoopsSchedule, TileSchedule, SortSchedule> schedule;
  int threads = 0;  ///< In a block.
  /// A thread takes `width` steps of this loop at once, so that its accesses are wide.
  int vector_variable = -1;
  int width = 1;
  int slots = 0;
  /// Whether it writes to an input, and so must do nothing once the call has met a fault.
  bool halts = false;

  const Loop& vector_loop() const {
    return *std::ranges::find(loops, vector_variable, &Loop::variable);
  }
  /// A loop's trips for a thread, which takes a vector at a time.
  Extent trips(const Loop& loop) const {
    return loop.variable == vector_variable ? floor_div(loop.extent, width) : loop.extent;
  }
  Extent trips(Role role) const;
  /// The tensor cores' instruction for its product, if they multiply it.
  const MatrixInstruction* instruction() const;
  /// How many blocks it has.
  Extent task_count() const;

  auto operator<=>(const ScheduledKernel&) const = default;
};

using Plan = fusion::Plan<ScheduledKernel>;

/// How many elements `access` can move in one instruction, if a thread has `width` steps of `loop`.
int access_width(const Access& access, const Loop& loop, int width);

Summary summarize(const ScheduledKernel& kernel);
std::string to_string(const ScheduledKernel& kernel);

}  // namespace vitrify::cuda
