#pragma once

#include <compare>
#include <string>
#include <vector>

#include "cpu/select/operations.h"
#include "fusion/plan.h"
#include "kernel/summary.h"

namespace vitrify::cpu {

/// The loop nest that a generator builds around a kernel's body.
enum class KernelTemplate : uint8_t {
  Loops,
  Product,
  Attention,
  WinogradInput,  ///< It has no body, and fills the buffer of its one store.
  Winograd,
  Sort,
  Stages,  ///< It has no body either. Each task takes its stages on by one line.
};

struct ScheduledLoop : Loop {
  /// If not 0, the loop is cut into pieces of this length: into tasks if `is_distributed`, and
  /// otherwise into partial results.
  int64_t chunk = 0;
  /// Iterations, or vectors of them, that are in flight together.
  int unroll = 1;
  bool vectorized = false;
  /// Loads that run along this loop, across the vectors, are made in squares and transposed.
  bool transposed = false;
  /// Each iteration asks for the lines that the next will be the first to touch.
  bool prefetched = false;

  bool is_distributed() const {
    return chunk > 0 && role != Role::Reduced && role != Role::Depth && role != Role::Key;
  }
  auto operator<=>(const ScheduledLoop&) const = default;
};

struct TileSchedule {
  /// The numbers of rows for which a register tile is generated, descending.
  std::vector<int> heights;
  /// If not 0, the last panel is not full and has tiles of its own, with this many vectors.
  int last_vectors = 0;
  /// Whether a task takes each tile across its panels, rather than each panel down its tiles.
  bool panels_inside = false;
  /// Whether a panel that serves several tiles is first decoded, once, into scratch memory.
  bool decodes_panels = false;
  /// Whether a tile that has a panel to itself prefetches it, rather than leave that to the
  /// processor.
  bool fetches_ahead = false;
  /// Otherwise so many tiles in a row, perhaps of several tasks, each fetch a share of the next.
  int64_t fetching_tiles = 1;
  /// Whether a whole tile's epilogue takes its sums from registers, with a copy for each.
  bool finishes_in_registers = false;

  auto operator<=>(const TileSchedule&) const = default;
};

/// The lines of a tensor that task `y` of an image needs: `step * y` plus those from `first` up to
/// `end`. Task `y - 1` has left all before `first_new`.
struct Footprint {
  int64_t step = 1;
  int64_t first = 0;
  int64_t first_new = 0;
  int64_t end = 1;

  auto operator<=>(const Footprint&) const = default;
};

/// A tensor between two stages, of which scratch memory holds a few lines.
struct LineBuffer {
  int slot;
  int64_t line_bytes;
  Footprint footprint;
  bool has_halo;  ///< Whether a task reads lines that those before it have made.

  int64_t bytes(int64_t longest_streak) const;
  auto operator<=>(const LineBuffer&) const = default;
};

/// What a kernel needs to be a stage of another's tasks.
struct Stage {
  // If that other is only a list of stages, this one's indices hold the variables of the image and
  // the line.
  int64_t lines = 0;  ///< In an image.
  Footprint footprint;
  // Otherwise it follows that kernel's own template, and its footprint is what the task has just
  // stored. Its first loop counts the runs of `run` elements that the store `consumed` fills.
  int consumed = -1;
  int64_t run = 0;

  auto operator<=>(const Stage&) const = default;
};

/// All that decides one kernel's code, and nothing else: two that are equal share it.
struct ScheduledKernel : Nest<ScheduledLoop> {
  /// Instructions that a row keeps in scratch memory between its passes, instead of redoing them.
  std::vector<int> kept;
  TileSchedule tile;
  /// What each task runs after the template, in order, and in this kernel's slots.
  std::vector<ScheduledKernel> stages;
  Stage stage;
  std::vector<LineBuffer> line_buffers;
  /// After so many tasks in a row, the buffers are full, and the next makes its halo anew.
  int64_t longest_streak = 0;

  KernelTemplate kernel_template() const;
  /// That of a product, whose depth loops count steps.
  const Packing& packing() const;
  /// `target`, with this kernel's register tile.
  Target fitted(const Target& target) const;
  /// The number of Winograd's form, or -1.
  int winograd() const;
  bool keeps_taps() const;

  Extent task_count() const;
  /// The type of the sums in a product's register tile.
  DType tile_dtype() const;
  /// The stores, with those of the stages.
  std::vector<Access> writes() const;

  std::strong_ordering operator<=>(const ScheduledKernel& other) const;
  bool operator==(const ScheduledKernel& other) const { return (*this <=> other) == 0; }
};

using Plan = fusion::Plan<ScheduledKernel>;
using Step = fusion::Step<ScheduledKernel>;

Kernel unscheduled(const ScheduledKernel& kernel);
Summary summarize(const ScheduledKernel& kernel);
std::string to_string(const ScheduledKernel& kernel);

}  // namespace vitrify::cpu
