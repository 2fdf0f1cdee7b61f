#include "cuda/schedule/attention_tiles.h"

#include <array>

#include "base/checked.h"

namespace vitrify::cuda {
namespace {

using checked::ceil_div;
using checked::round_up;
using enum MatrixInstruction::Kind;

/// The columns of the result that a warp's registers can hold, with its statistics.
constexpr int64_t most_value_columns = 144;
/// Up to these columns and chunks, they can hold twice the queries, which then share each load.
constexpr int64_t most_columns_if_tall = 80;

/// Of one `wgmma`.
constexpr int64_t most_bulk_columns = 256;
constexpr int group_rows = group_warps * fragment_rows;
/// With fewer, most of a warp group's rows are idle.
constexpr int64_t least_bulk_queries = 32;
/// Up to so many steps, the keys are shared evenly among them, so that few are masked.
constexpr int64_t most_even_steps = 4;
constexpr int64_t most_stages = 5;
// The registers of a thread, besides its fragments: for addresses and statistics, for masking, and
// by the kind of bias.
constexpr int64_t own_registers = 32;
constexpr int64_t masking_registers = 8;
constexpr std::array<int64_t, 3> bias_registers{0, 16, 64};
/// A multiprocessor has this many for each thread of a warp group, and gives them out in eights.
constexpr int64_t group_registers = 512;
constexpr int64_t most_registers = 255;

// The model of time, in a multiprocessor's cycles. It is fitted to an H100's times for heads of 40
// to 512 and for 77 to 16,384 keys.

/// A warp group's, for each key, each column of its two products, and each step.
constexpr double key_cycles = 3.5;
constexpr double column_cycles = 0.029;
constexpr double step_cycles = 110;
/// By the warp groups on a multiprocessor. While one takes its softmax, others have the tensor
/// cores.
constexpr std::array<double, 4> slowdowns{1.6, 1.15, 1.06, 1};
constexpr double overlap_factor = 0.94;
/// The copy engine's, for a row of a box, and for one that it must end with zeros.
constexpr double row_cycles = 2;
constexpr double short_row_cycles = 7.9;
/// A block's wait for its queries, and its epilogue.
constexpr double block_cycles = 2500;

/// A block of so many warp groups, beside as many others as there is room for.
std::optional<TileSchedule> fitted(TileSchedule tile, const Target& target,
                                   const AttentionShape& shape) {
  const int64_t all = shape.keys.range().high;
  if (all > 0 && all <= most_even_steps * tile.keys)
    tile.keys = static_cast<int>(round_up(ceil_div(all, ceil_div(all, tile.keys)), 16));
  const int64_t groups = tile.rows / group_rows;
  const bool masks = shape.is_causal || !divide_exactly(shape.keys, tile.keys);
  const int64_t registers = round_up(
      tile.sums() + tile.keys / 2 + (tile.overlaps_softmax ? tile.keys / 4 : 0) + own_registers +
          (masks ? masking_registers : 0) + bias_registers.at(static_cast<size_t>(shape.bias)),
      8);
  const int64_t depth_bytes = int64_t{panels(shape.dtype, shape.depth.constant_term())} * box_pitch;
  const int64_t stage_bytes =
      tile.keys * (depth_bytes + int64_t{panels(shape.dtype, tile.columns)} * box_pitch);
  const int64_t other_bytes = tile.rows * depth_bytes + int64_t{2} * barrier_bytes;
  const int64_t least_stages = tile.overlaps_softmax ? 3 : 2;
  const int64_t resident =
      std::min(std::min(group_registers / registers, std::ssize(slowdowns)) / groups,
               target.shared_bytes / (other_bytes + least_stages * stage_bytes));
  if (resident == 0 || registers > most_registers) return std::nullopt;
  // With more warp groups, the others do the overlapping.
  if (tile.overlaps_softmax && (resident * groups > 2 || all <= tile.keys)) return std::nullopt;
  tile.resident = static_cast<int>(resident);
  tile.stages =
      static_cast<int>(std::min({(target.shared_bytes / resident - other_bytes) / stage_bytes,
                                 most_stages, std::max(all / tile.keys, least_stages)}));
  return tile;
}

std::vector<TileSchedule> bulk_tiles(const Target& target, const AttentionShape& shape) {
  const std::optional<Element> element = element_of(shape.dtype);
  const auto* instruction = element ? find_instruction(target, WarpGroup, *element) : nullptr;
  int64_t columns = shape.columns.constant_term();
  std::vector<TileSchedule> tiles;
  if (instruction == nullptr || !shape.has_maps || shape.queries < least_bulk_queries ||
      columns == 0) {
    return tiles;
  }
  if (const int64_t parts = ceil_div(columns, most_bulk_columns); parts > 1)
    columns = round_up(ceil_div(columns, parts), panel_length);
  for (int groups = 1; groups <= std::ssize(slowdowns); ++groups) {
    for (const int keys : {128, 96, 64, 32}) {
      for (const bool overlaps : {false, true}) {
        const TileSchedule tile{.rows = groups * group_rows,
                                .columns = static_cast<int>(columns),
                                .warp_rows = groups * group_warps,
                                .warp_columns = 1,
                                .keys = keys,
                                .instruction = instruction,
                                .is_bulk = true,
                                .overlaps_softmax = overlaps};
        if (const auto own = fitted(tile, target, shape)) tiles.push_back(*own);
      }
    }
  }
  return tiles;
}

double cycles(const TileSchedule& tile, const Target& target, const AttentionShape& shape) {
  const int64_t depth = shape.depth.constant_term();
  const int64_t groups = tile.rows / group_rows;
  const int64_t turns = ceil_div(shape.batch * ceil_div(shape.queries, tile.rows) *
                                     ceil_div(shape.columns.constant_term(), tile.columns),
                                 target.multiprocessors);
  const double alone =
      tile.keys * (key_cycles + column_cycles * static_cast<double>(depth + tile.columns)) +
      step_cycles;
  const double working = alone * static_cast<double>(groups) *
                         slowdowns.at(groups * std::min<int64_t>(turns, tile.resident) - 1) *
                         (tile.overlaps_softmax ? overlap_factor : 1);
  double copying = 0;
  for (const int64_t length : {depth, int64_t{tile.columns}}) {
    const bool is_short = length % panel_length != 0;
    copying += tile.keys * (panels(shape.dtype, length) * row_cycles +
                            (is_short ? short_row_cycles - row_cycles : 0));
  }
  const int64_t steps = ceil_div(shape.typical_keys, tile.keys);
  return static_cast<double>(turns * steps) * std::max(working, copying) +
         static_cast<double>(turns) / static_cast<double>(std::min<int64_t>(turns, tile.resident)) *
             block_cycles;
}

}  // namespace

int panels(DType dtype, int64_t length) {
  return static_cast<int>(ceil_div(length, int64_t{bulk_chunks} * chunk_length(dtype)));
}

int head_chunks(DType dtype, int64_t depth) {
  return static_cast<int>(round_up(ceil_div(depth, chunk_length(dtype)), 2));
}

std::optional<TileSchedule> attention_tile(const Target& target, const AttentionShape& shape) {
  const DType dtype = shape.dtype;
  if (!shape.depth.is_constant() || !shape.columns.is_constant() || shape.depth == 0 ||
      dtype == DType::F64 || shape.depth.constant_term() > target.shared_bytes) {
    return std::nullopt;
  }
  if (const std::vector<TileSchedule> tiles = bulk_tiles(target, shape); !tiles.empty()) {
    return std::ranges::min(tiles, {},
                            [&](const TileSchedule& tile) { return cycles(tile, target, shape); });
  }
  const int64_t depth = shape.depth.constant_term();
  const int64_t parts = ceil_div(shape.columns.constant_term(), most_value_columns);
  const auto width = static_cast<int>(round_up(ceil_div(shape.columns.constant_term(), parts), 16));
  const int key_pitch = row_pitch(head_chunks(dtype, depth));
  const int value_pitch = row_pitch(width / chunk_length(dtype));
  const std::optional<Element> element = element_of(dtype);
  const bool has_bias = shape.bias != AttentionShape::Bias::None;
  const bool is_tall = element && !has_bias &&
                       std::max<int64_t>(width, depth) <= most_columns_if_tall &&
                       shape.batch * (shape.queries / 128) >= target.multiprocessors;
  const int height = is_tall ? 32 : 16;
  // Warps that have no query of their own still share the copying.
  for (int warps = 4; warps > 0; --warps) {
    for (int keys = element ? 64 : 32; keys >= 16; keys /= 2) {
      // A thread holds its sums, a block's scores, and as much of the bias.
      if (height * (width + keys * (has_bias ? 2 : 1)) / warp_size > most_sums) continue;
      // The queries, and two blocks of keys and values.
      if (height * warps * key_pitch + 2 * keys * (key_pitch + value_pitch) <=
          target.shared_bytes) {
        return TileSchedule{
            .rows = height * warps,
            .columns = width,
            .warp_rows = warps,
            .warp_columns = 1,
            .keys = keys,
            .instruction = element ? find_instruction(target, Warp, *element) : nullptr};
      }
    }
  }
  return std::nullopt;
}

}  // namespace vitrify::cuda
