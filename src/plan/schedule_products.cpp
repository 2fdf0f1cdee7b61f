#include <algorithm>
#include <cstdlib>

#include "base/checked.h"
#include "plan/schedule.h"

namespace vitrify::plan {
namespace {

using checked::ceil_div;

int64_t knob(const char* name, int64_t value) {
  const char* text = std::getenv(name);
  return text ? std::atoll(text) : value;
}

/// Steps along the depth in one trip of the innermost loop.
constexpr int depth_unroll = 4;
/// With this many rows, computing a short tile at full height wastes under one percent.
constexpr int64_t many_rows = 512;
/// Multiply-adds in a task, at least: some microseconds.
constexpr int64_t least_task_work = 1 << 18;
/// Keys in one block of attention, in tiles. Their scores stay in the L1 cache.
constexpr int key_tiles = 16;

std::vector<int> tile_heights(const Extent& rows, int64_t typical, int most) {
  if (const std::optional<int64_t> count = rows.constant()) {
    const auto height = static_cast<int>(even_piece(*count, most));
    if (*count % height == 0 || *count >= many_rows) return {height};
    return {height, height - 1};
  }
  std::vector<int> heights{most};
  if (typical < many_rows) heights.push_back(most - 1);
  if (rows.range().low <= 2 && typical < many_rows) heights.push_back(2);
  return heights;
}

}  // namespace

void schedule_tile(Kernel& kernel, const Target& target, const Integers& hints) {
  const auto length = [&](const Loop& loop) {
    return std::max<int64_t>(loop.extent.evaluate(hints), 1);
  };
  const DType dtype = kernel.operands[0].dtype;
  const int64_t bytes = size_in_bytes(dtype);
  const int64_t width = target.panel_width(dtype);
  const int64_t height = target.isa.tile_rows;
  const int64_t rows = length(kernel.loop(Role::Row));
  const int64_t columns = length(kernel.loop(Role::Column));
  const int64_t tiles = length(kernel.loop(Role::Tiles));
  const int64_t panels = length(kernel.loop(Role::Panels));
  kernel.tile.heights = tile_heights(kernel.loop(Role::Row).extent, rows, target.isa.tile_rows);

  int64_t batch = 1;
  int64_t depth = 1;
  for (Loop& loop : kernel.loops) {
    if (loop.role == Role::Depth) depth *= length(loop);
    if (loop.role != Role::Parallel) continue;
    batch *= length(loop);
    loop.chunk = 1;
  }
  kernel.loops.back().unroll = static_cast<int>(knob("K_UNROLL", depth_unroll));

  // A panel is used by one tile after another, and so should stay near: cut a long depth.
  const int64_t longest_depth = knob("K_DEPTH", target.l2_bytes / 8) / (width * bytes);
  Loop& outer_depth = kernel.loop(Role::Depth);
  int64_t block_depth = depth;
  if (depth > longest_depth && tiles > 1) {
    const int64_t inner = depth / length(outer_depth);
    outer_depth.chunk = checked::round_up(
        even_piece(length(outer_depth), std::max<int64_t>(longest_depth / inner, 1)),
        outer_depth.unroll);
    block_depth = outer_depth.chunk * inner;
  }

  // The rows of a block are read again for each panel, from the L2 cache.
  const int64_t tile_work = height * width * depth;
  const int64_t row_bytes = knob("K_ABLOCK", target.l2_bytes * 3 / 4);
  int64_t block_tiles =
      even_piece(tiles, std::max<int64_t>(row_bytes / (height * block_depth * bytes), 1));
  int64_t block_panels = outer_depth.chunk > 0 ? knob("K_PANELS", 4) : 1;
  const auto tasks = [&] {
    return batch * ceil_div(tiles, block_tiles) * ceil_div(panels, block_panels);
  };

  const int64_t weight_bytes = depth * panels * width * bytes;
  kernel.tile.panels_inside = weight_bytes <= knob("K_INSIDE", target.l2_bytes / 2) &&
                              rows >= columns && outer_depth.chunk == 0;
  if (kernel.tile.panels_inside) {
    block_panels = panels;
    block_tiles =
        std::max(ceil_div(least_task_work, tile_work * panels), tiles * batch / (2 * wanted_tasks));
  } else {
    while (tasks() < knob("K_TASKS", 16) && block_panels > 1) block_panels /= 2;
    while (tasks() < knob("K_TASKS", 16) && block_tiles > 16)
      block_tiles = even_piece(tiles, ceil_div(block_tiles, 2));
    block_panels = std::max(block_panels, least_task_work / (tile_work * block_tiles));
  }
  kernel.tile.prefetch = !kernel.tile.panels_inside && knob("K_PREFETCH", 1);
  kernel.loop(Role::Tiles).chunk = block_tiles;
  kernel.loop(Role::Panels).chunk = even_piece(panels, block_panels);

  // Each thread takes a run of tasks, and so should take its own share of the larger side.
  if (columns > rows && ceil_div(tiles, block_tiles) > 1 && knob("K_SWAP", 0)) {
    std::swap(kernel.loop(Role::Tiles), kernel.loop(Role::Panels));
  }
}

void schedule_attention(Kernel& kernel, const Target& target) {
  for (Loop& loop : kernel.loops) {
    if (loop.role == Role::Parallel || loop.role == Role::Panels) loop.chunk = 1;
  }
  kernel.loop(Role::Depth).unroll = depth_unroll;
  kernel.loop(Role::Key).unroll = depth_unroll;
  kernel.loop(Role::Key).chunk = int64_t{key_tiles} * target.isa.tile_rows;
}

}  // namespace vitrify::plan
