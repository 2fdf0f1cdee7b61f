#include <algorithm>

#include "base/checked.h"
#include "cpu/schedule/consumers.h"
#include "cpu/schedule/schedule.h"
#include "cpu/select/winograd.h"
#include "kernel/loops.h"

namespace vitrify::cpu {
namespace {

using checked::ceil_div;

/// Steps along the depth in one trip of the innermost loop. More measures no faster.
constexpr int depth_unroll = 4;
/// With this many rows, computing a short tile at full height wastes under one percent.
constexpr int64_t many_rows = 512;
/// Multiply-adds in a task, at least: some microseconds.
constexpr int64_t least_task_work = 1 << 16;
/// The same where tasks would otherwise be too few: still ten times as long as claiming one.
constexpr int64_t least_small_task_work = 1 << 13;
/// Up to this many steps, passing the sums through memory adds some percent to a tile. An epilogue
/// of this cost is copied for each of them instead.
constexpr int64_t longest_short_depth = 128;
constexpr int most_copied_cost = 16;
/// A panel that serves this many tiles can stream from memory without holding them up.
constexpr int64_t tiles_per_fetch = 8;
/// Decoding a panel takes about as long as one tile, so this many leave it a few percent.
constexpr int64_t tiles_per_decoding = 24;
/// Panels that share one chunk of the rows, where the depth is cut.
constexpr int64_t panels_per_chunk = 4;
/// A task packs its rows for AMX, which should then serve this many panels, and each of those
/// this many tiles.
constexpr int64_t least_amx_block = 2;
/// A last panel has tiles of its own, which double the code, if they spare this part of the work.
constexpr int64_t least_spared_part = 24;
/// Channels that a task of Winograd's input transform covers, over all its patches.
constexpr int64_t transformed_channels = 512;
/// Keys in one block of attention, in tiles. Their scores stay in the L1 cache.
constexpr int key_tiles = 16;
/// The same for AMX. Half as many are still whole instructions of the second product.
constexpr int64_t amx_keys = 128;

/// Memory is fastest when it is read in several places at once. So if a panel is used only once,
/// the tile takes a step in each part of it in turn.
void read_in_streams(ScheduledKernel& kernel) {
  const ScheduledLoop depth = kernel.loops.back();
  const std::optional<Extent> part = divide_exactly(depth.extent, depth_unroll);
  if (!part || kernel.loops_with(Role::Depth).size() > 1) return;
  const ScheduledLoop stream{{unused_variable(kernel), depth_unroll, Role::Depth}};
  kernel.loops.back().extent = *part;
  const Extent index = stream.index() * *part + kernel.loops.back().index();
  kernel.for_each_index([&](Extent& offset) { offset = offset.substitute(depth.variable, index); });
  kernel.loops.push_back(stream);
}

bool is_summed(const ScheduledLoop& loop) {
  return loop.role == Role::Reduced || loop.role == Role::Depth;
}

int64_t length(const ScheduledLoop& loop, const Integers& hints) {
  return std::max<int64_t>(loop.extent.evaluate(hints), 1);
}

std::vector<int> tile_heights(const ScheduledLoop& rows, int most, const Integers& hints) {
  const int64_t count = length(rows, hints);
  if (rows.extent.is_constant()) {
    const auto height = static_cast<int>(even_piece(count, most));
    if (count % height == 0 || count >= many_rows) return {height};
    return {height, height - 1};
  }
  if (count >= many_rows) return {most};
  if (rows.extent.range().low > 2) return {most, most - 1};
  return {most, most - 1, 2};
}

/// One register's rows, or two's.
std::vector<int> amx_heights(const ScheduledLoop& rows) {
  const Range range = rows.extent.range();
  if (range.high <= amx_rows / 2) return {amx_rows / 2};
  if (range.low > amx_rows / 2) return {amx_rows};
  return {amx_rows, amx_rows / 2};
}

/// The most steps that one instruction can take, such that none is left over.
int amx_steps(const ScheduledLoop& innermost, const Packing& packing) {
  int steps = amx_depth_bytes / packing.step_bytes();
  while (!divide_exactly(innermost.extent, steps)) --steps;
  return steps;
}

/// The vectors in a tile of the last of the panels that `across` is cut into, or 0 if those of
/// the other panels serve. They do not if they would read past the end, and it `must_stop` there.
int last_vectors(const ScheduledLoop& across, const Target& target, DType dtype,
                 bool must_stop = false) {
  const int64_t full = target.isa.tile_vectors;
  if (divide_exactly(across.extent, target.panel_width(dtype))) return 0;
  const std::optional<int64_t> count = across.extent.constant();
  if (!count) return must_stop ? target.isa.tile_vectors : 0;
  const int64_t vectors = ceil_div(*count, target.tile_lanes(dtype));
  const int64_t spared = checked::round_up(vectors, full) - vectors;
  return must_stop || spared * least_spared_part >= vectors ? static_cast<int>(full - spared) : 0;
}

/// Whether the epilogue is cheap, and each tile's vectors are whole and lie along its accesses.
bool suits_registers(const ScheduledKernel& kernel, const Target& target) {
  const ScheduledLoop& columns = kernel.loop(Role::Column);
  const DType dtype = kernel.tile_dtype();
  const int unit =
      kernel.tile.last_vectors > 0 ? target.tile_lanes(dtype) : target.panel_width(dtype);
  const auto is_plain = [&](const Access& access) {
    const std::optional<Extent> stride = stride_along(access.offset, columns.variable);
    return stride == 0 || stride == 1;
  };
  int cost = 0;
  for (const Instruction& step : kernel.body) {
    const auto* load = step.as<instruction::Load>();
    if (step.as<instruction::Bind>() || (load && !is_plain(load->access))) return false;
    if (const auto* apply = step.as<instruction::Apply>()) cost += info(apply->function).cost;
  }
  return cost <= most_copied_cost && divide_exactly(columns.extent, unit) &&
         kernel.stores.size() == 1 && is_plain(kernel.stores.front().access);
}

/// Gives a small product more tasks. Neighbouring ones share what the larger did, so a thread that
/// takes them in turn finds the same in its cache.
void split_finer(ScheduledKernel& kernel, const Integers& hints, int64_t tile_work, bool rows_fit) {
  ScheduledLoop& tiles = kernel.loop(role::tiles);
  ScheduledLoop& panels = kernel.loop(role::panels);
  const auto halve = [&](ScheduledLoop& loop) {
    const int64_t before = loop.chunk;
    while (loop.chunk > 1 && kernel.task_count().evaluate(hints) < wanted_tasks * 3 / 4 &&
           tile_work * tiles.chunk * panels.chunk >= 2 * least_small_task_work) {
      loop.chunk = even_piece(length(loop, hints), ceil_div(loop.chunk, 2));
    }
    return loop.chunk < before;
  };
  if (kernel.tile.panels_inside) {
    halve(tiles);
    halve(panels);
    return;
  }
  halve(panels);
  if (rows_fit && panels.chunk == 1 && halve(tiles)) {
    kernel.tile.fetching_tiles = length(tiles, hints);
    if (&tiles < &panels) std::swap(tiles, panels);
  }
}

}  // namespace

void schedule_tile(ScheduledKernel& kernel, const Target& processor, const Integers& hints) {
  const Target target = kernel.fitted(processor);
  const Packing& packing = kernel.packing();
  const DType dtype = kernel.tile_dtype();
  const int64_t width = target.panel_width(dtype);
  const int height = packing.tile_rows(target.isa);
  const bool is_amx = packing.unit == Unit::Tiles;
  // For one step: of a row, and of a column once it is decoded.
  const int64_t bytes = int64_t{packing.step_depth()} * size_in_bytes(kernel.operands[0].dtype);
  const int64_t traced_tiles = length(kernel.loop(role::tiles), hints);
  // A short first prompt must not leave each later tile to fetch and decode a panel by itself.
  const int64_t tiles = std::max(
      traced_tiles, std::min(kernel.loop(role::tiles).extent.range().high, 2 * tiles_per_decoding));
  const int64_t panels = length(kernel.loop(role::panels), hints);
  kernel.tile.heights = is_amx ? amx_heights(kernel.loop(Role::Row))
                               : tile_heights(kernel.loop(Role::Row), height, hints);
  // The body scales each group's sums while they are in registers.
  const bool has_groups = !kernel.loops_with(Role::Reduced).empty();
  kernel.tile.last_vectors = last_vectors(kernel.loop(Role::Column), target, dtype, has_groups);
  const bool is_one_tile = kernel.loop(role::tiles).extent == 1;
  const bool is_ready = kernel.operands[1].dtype == dtype || packing.dot == DType::BF16;
  const bool needs_decoding = !is_ready || packing.sparse || packing.unit == Unit::Blocks ||
                              packing.step_rows() != packing.slices();
  kernel.tile.decodes_panels = needs_decoding && (!is_one_tile || is_amx);
  // Panels of bytes are too short for the processor to pick up several streams in them.
  kernel.tile.fetches_ahead = packing.slices() > 1 || size_in_bytes(kernel.operands[1].dtype) == 1;
  if (is_one_tile && !kernel.tile.fetches_ahead) read_in_streams(kernel);
  const int slices = target.sums_pairs(packing.dot) ? packing.slices_in_int16() : depth_unroll;
  kernel.loops.back().unroll =
      is_amx ? amx_steps(kernel.loops.back(), packing) : std::max(slices / packing.slices(), 1);

  int64_t batch = 1;
  int64_t depth = 1;
  for (ScheduledLoop& loop : kernel.loops) {
    if (is_summed(loop)) depth *= length(loop, hints);
    if (loop.role != Role::Parallel) continue;
    batch *= length(loop, hints);
    loop.chunk = 1;
  }

  // One tile after another uses a panel, so cut a depth that would give it much of the L2 cache.
  const int64_t longest_depth = target.l2_bytes / 8 / (width * bytes);
  ScheduledLoop& outer_depth = *std::ranges::find_if(kernel.loops, is_summed);
  const int64_t inner_depth = depth / length(outer_depth, hints);
  // That keeps all of a panel's tiles in one task, so it must pay more where tasks are few.
  const bool is_small = batch * traced_tiles * panels < tiles_per_fetch * wanted_tasks;
  const bool is_cut = depth > longest_depth * (is_small ? 2 : 1) && tiles > 1;
  if (is_cut) {
    const int64_t most = std::max<int64_t>(longest_depth / inner_depth, 1);
    outer_depth.chunk =
        checked::round_up(even_piece(length(outer_depth, hints), most), outer_depth.unroll);
  }

  kernel.tile.finishes_in_registers = !is_cut && !has_groups && depth <= longest_short_depth &&
                                      !is_one_tile && !is_amx && suits_registers(kernel, target);

  const int64_t tile_work = height * width * depth * packing.step_depth();
  int64_t block_tiles = 1;
  int64_t block_panels = panels;
  // Small weights stay in the L2 cache while the rows stream past, and results come in sequence.
  kernel.tile.panels_inside = !is_cut && !kernel.tile.decodes_panels &&
                              traced_tiles * height >= panels * width &&
                              depth * panels * width * bytes <= target.l2_bytes / 2;
  if (kernel.tile.panels_inside) {
    block_tiles = std::max(ceil_div(least_task_work, tile_work * panels),
                           traced_tiles * batch / (2 * wanted_tasks));
  } else {
    // Otherwise a block of rows stays there while the panels stream past.
    const int64_t tile_bytes = height * (is_cut ? outer_depth.chunk * inner_depth : depth) * bytes;
    // Decoding a panel again for another block costs more than reading rows from the next cache.
    const bool decodes = kernel.tile.decodes_panels;
    const int64_t room = decodes && !is_amx ? 2 * target.l2_bytes : target.l2_bytes * 3 / 4;
    const int64_t least_tiles = is_amx    ? least_amx_block
                                : decodes ? tiles_per_decoding
                                          : tiles_per_fetch;
    block_tiles = even_piece(tiles, std::max(room / tile_bytes, is_cut ? least_tiles : 1));
    block_panels = is_cut || is_amx ? panels_per_chunk : 1;
    const auto has_few_tasks = [&] {
      return batch * ceil_div(traced_tiles, block_tiles) * ceil_div(panels, block_panels) <
             wanted_tasks;
    };
    while (has_few_tasks() && block_panels > (is_amx ? least_amx_block : 1)) block_panels /= 2;
    while (has_few_tasks() && block_tiles > 2 * least_tiles)
      block_tiles = even_piece(tiles, ceil_div(block_tiles, 2));
    block_panels =
        std::max(block_panels, least_task_work / (tile_work * std::min(block_tiles, traced_tiles)));
  }
  kernel.loop(role::tiles).chunk = block_tiles;
  kernel.loop(role::panels).chunk = even_piece(panels, block_panels);
  kernel.tile.fetching_tiles = block_tiles;
  if (!is_cut && !is_amx && !kernel.tile.decodes_panels &&
      kernel.loop(role::tiles).extent.is_constant()) {
    split_finer(kernel, hints, tile_work,
                tiles * height * depth * bytes <= target.l2_bytes * 3 / 4);
  }
}

void schedule_winograd_input(ScheduledKernel& kernel, const Integers& hints) {
  kernel.loop(role::patch).chunk =
      ceil_div(transformed_channels, length(kernel.loop(Role::Depth), hints));
}

void schedule_winograd(ScheduledKernel& kernel, const Target& target, const Integers& hints) {
  kernel.tile.heights = tile_heights(kernel.loop(role::patch), target.isa.tile_rows, hints);
  kernel.tile.last_vectors = last_vectors(kernel.loop(Role::Column), target, DType::F32);
  kernel.loop(Role::Depth).unroll = depth_unroll;
  ScheduledLoop& tiles = kernel.loop(role::tiles);
  ScheduledLoop& panels = kernel.loop(role::panels);
  // A task that transforms its own patches takes every panel, so that none is transformed twice,
  // and few patches, so that they stay in the L2 cache.
  const bool transforms_input = kernel.operands.size() == 2;
  const bool has_few_tasks =
      ceil_div(length(tiles, hints), 2 * tiles_per_fetch) * length(panels, hints) < wanted_tasks;
  const int64_t most =
      transforms_input || has_few_tasks ? tiles_per_fetch / 2 : 2 * tiles_per_fetch;
  tiles.chunk = even_piece(length(tiles, hints), most);
  panels.chunk = transforms_input ? length(panels, hints) : 1;
  if (!kernel.keeps_taps()) return;
  tiles.chunk = even_piece(length(tiles, hints), tiles_per_transform);
  ScheduledLoop& channels = kernel.loop(Role::Depth);
  const int64_t channel_bytes = winograd_form(kernel.winograd()).positions() *
                                target.panel_width(DType::F32) * int64_t{sizeof(float)};
  const int64_t room = std::max<int64_t>(target.l2_bytes / 3 / channel_bytes, depth_unroll);
  channels.chunk = checked::round_up(even_piece(length(channels, hints), room), depth_unroll);
}

void schedule_attention(ScheduledKernel& kernel, const Target& target) {
  const auto queries = std::ranges::find(kernel.loops, Role::Row, &Loop::role);
  const Extent panels = ceil_div(queries->extent, target.panel_width(kernel.tile_dtype()));
  kernel.loops.insert(queries, {{unused_variable(kernel), panels, role::panels}});
  for (ScheduledLoop& loop : kernel.loops) {
    if (loop.role == Role::Parallel || loop.role == role::panels) loop.chunk = 1;
  }
  kernel.tile.last_vectors = last_vectors(kernel.loop(Role::Row), target, kernel.tile_dtype());
  kernel.loop(Role::Depth).unroll = depth_unroll;
  kernel.loop(Role::Key).unroll = depth_unroll;
  const DType keys = kernel.operands[1].dtype;
  const Packing packing = size_in_bytes(keys) < 4 ? packing_for_dot(target, keys) : Packing();
  const bool is_amx = packing.unit == Unit::Tiles;
  kernel.tile.heights = {packing.tile_rows(target.isa)};
  kernel.loop(Role::Key).chunk = is_amx ? amx_keys : int64_t{key_tiles} * target.isa.tile_rows;
}

void share_among_cores(ScheduledKernel& kernel, const Target& target, const Integers& hints) {
  const bool is_winograd = kernel.kernel_template() == KernelTemplate::Winograd;
  if (!is_winograd && kernel.kernel_template() != KernelTemplate::Product) return;
  const int64_t work = summarize(kernel).multiply_adds.evaluate(hints);
  const int64_t wanted = std::min(target.least_tasks() * 3 / 4, work / least_small_task_work);
  const auto halve = [&](ScheduledLoop& loop) {
    while (loop.chunk > 1 && kernel.task_count().evaluate(hints) < wanted) {
      loop.chunk = even_piece(length(loop, hints), ceil_div(loop.chunk, 2));
    }
  };
  if (!is_winograd) halve(kernel.loop(role::panels));
  // Rows that may grow will make their own tasks.
  ScheduledLoop& tiles = kernel.loop(role::tiles);
  const int64_t before = tiles.chunk;
  if (tiles.extent.is_constant()) halve(tiles);
  if (tiles.chunk < before) kernel.tile.fetching_tiles = tiles.chunk;
}

std::vector<ScheduledKernel> schedules_to_try(const ScheduledKernel& kernel, const Target& target,
                                              const Integers& hints) {
  std::vector<ScheduledKernel> kernels{kernel};
  for (const int64_t quarters : {1, 2, 8}) {
    ScheduledKernel other = kernel;
    if (kernel.kernel_template() == KernelTemplate::Product) {
      // The blocks that another size of cache would get.
      Target imagined = target;
      imagined.l2_bytes = target.l2_bytes * quarters / 4;
      std::ranges::find_if(other.loops, is_summed)->chunk = 0;
      schedule_tile(other, imagined, hints);
      share_among_cores(other, target, hints);
      keep_runs_whole(other, target);
    } else if (kernel.kernel_template() == KernelTemplate::Winograd) {
      ScheduledLoop& tiles = other.loop(role::tiles);
      tiles.chunk = even_piece(length(tiles, hints), ceil_div(tiles.chunk * quarters, 4));
    } else if (kernel.kernel_template() == KernelTemplate::Attention && quarters > 1) {
      other.loop(Role::Key).chunk = kernel.loop(Role::Key).chunk * quarters / 4;
    }
    if (std::ranges::count(kernels, other) == 0) kernels.push_back(other);
  }
  return kernels;
}

}  // namespace vitrify::cpu
