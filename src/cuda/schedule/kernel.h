#pragma once

#include <string>
#include <variant>

#include "cuda/arch.h"
#include "cuda/schedule/tensor_map.h"
#include "cuda/select/operations.h"
#include "fusion/plan.h"
#include "kernel/summary.h"

namespace vitrify::cuda {

/// Maps, rows and scatters. A *point* is one trip of the parallel loops, and `reducers` threads
/// share its reduced ones.
struct LoopsSchedule {
  int reducers = 1;
  /// Whether neighbouring threads share a point, rather than have neighbouring ones.
  bool reducers_inside = false;
  bool holds_row = false;  ///< Whether a thread keeps its trips in registers, from pass to pass.
  auto operator<=>(const LoopsSchedule&) const = default;
};

/// A block's part of a product, which its warps share as a grid. Its rows and columns are those of
/// the matrix instruction.
struct TileSchedule {
  int rows;
  int columns;
  int warp_rows;
  int warp_columns;
  int chunks = 0;  ///< The depth of a slice.
  int stages = 0;  ///< The slices that are in shared memory at once.
  int keys = 0;    ///< In attention, how many a block takes at a time.
  /// With none, plain multiply-adds do the work.
  const MatrixInstruction* instruction = nullptr;
  /// Whether its rows are the product's columns. Only rows can be sparse, or come from registers.
  bool is_transposed = false;

  // In a *bulk* tile the copy engine fills the stages, and warp groups multiply.

  bool is_bulk = false;
  /// The grids of warps in a block, which take turns at the tensor cores, each with its own tiles.
  int teams = 1;
  int resident = 1;  ///< The blocks that must fit on a multiprocessor.
  /// If not 0, there are at most so many blocks, and each takes one tile after another.
  int most_blocks = 0;
  /// Whether the right side has a map from `map_interleaved`.
  bool is_interleaved = false;
  /// Whether no kernel of the program writes the right side, so that copying it need not wait.
  bool has_steady_right = false;
  /// In attention, whether a step's softmax runs while the values of the last are weighed.
  bool overlaps_softmax = false;

  int team_threads() const { return warp_rows * warp_columns * warp_size; }
  int sums() const { return rows * columns / team_threads(); }  ///< Of a thread.
  /// Whether a whole warp group issues the copies, in order to lend its registers to the others.
  bool lends_registers() const;
  int threads() const;
  int result_rows() const { return is_transposed ? columns : rows; }
  int result_columns() const { return is_transposed ? rows : columns; }
  bool uses(MatrixInstruction::Kind kind) const { return instruction && instruction->kind == kind; }
  auto operator<=>(const TileSchedule&) const = default;
};

/// A block sorts one row.
struct SortSchedule {
  auto operator<=>(const SortSchedule&) const = default;
};

/// The library has its own.
struct LibrarySchedule {
  auto operator<=>(const LibrarySchedule&) const = default;
};

/// All that decides one kernel's code, and nothing else: two that are equal share it.
struct ScheduledKernel : Kernel {
  std::variant<LoopsSchedule, TileSchedule, SortSchedule, LibrarySchedule> schedule;
  int threads = 0;  ///< In a block.
  /// A thread takes `width` steps of this loop at once, so that its accesses are wide.
  int vector_variable = -1;
  int width = 1;
  int slots = 0;
  /// Whether it writes to an input, and so must do nothing once the call has met a fault.
  bool halts = false;
  /// Whether it may start before the kernel before it has ended, and waits for that by itself.
  bool starts_early = false;
  std::vector<TensorMap> maps;  ///< Of a bulk tile's last two operands.

  const Loop& vector_loop() const {
    return *std::ranges::find(loops, vector_variable, &Loop::variable);
  }
  /// A loop's trips for a thread, which takes a vector at a time.
  Extent trips(const Loop& loop) const {
    return loop.variable == vector_variable ? floor_div(loop.extent, width) : loop.extent;
  }
  Extent trips(Role role) const;
  const TileSchedule& tile() const { return std::get<TileSchedule>(schedule); }
  /// The tensor cores' instruction for its product, if they multiply it.
  const MatrixInstruction* instruction() const;
  /// How its product multiplies. A convolution's is that of a plain matmul.
  Matmul multiplication() const;
  /// The columns of the result that a block makes: half of its tile's, if it folds a gated pair.
  int block_columns() const;
  Extent tile_count() const;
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
