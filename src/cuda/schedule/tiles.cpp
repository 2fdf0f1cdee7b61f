#include "cuda/schedule/tiles.h"

#include <array>

#include "base/checked.h"

namespace vitrify::cuda {
namespace {

using checked::ceil_div;
using checked::round_up;
using enum MatrixInstruction::Kind;

// rows, columns, the grid of warps, and the most chunks and stages

constexpr auto by_multiply_adds = std::to_array<TileSchedule>(
    {{128, 128, 2, 4, 4, 4}, {64, 64, 2, 2, 4, 4}, {16, 64, 1, 4, 4, 4}, {64, 16, 4, 1, 4, 4}});
/// Small tiles wait for memory, so they keep more of it on its way.
constexpr auto by_warps = std::to_array<TileSchedule>({{128, 256, 2, 4, 8, 3},
                                                       {128, 128, 2, 2, 4, 4},
                                                       {128, 64, 2, 2, 8, 3},
                                                       {64, 64, 2, 2, 8, 4},
                                                       {32, 32, 2, 2, 8, 6},
                                                       {16, 64, 1, 4, 8, 6},
                                                       {64, 16, 4, 1, 8, 6}});
/// No two warps decode the same row, unless the columns are so many that it costs little.
constexpr auto by_warps_if_packed = std::to_array<TileSchedule>({{128, 256, 4, 2, 8, 3},
                                                                 {128, 128, 4, 1, 8, 3},
                                                                 {128, 128, 4, 2, 8, 3},
                                                                 {128, 64, 4, 1, 8, 4},
                                                                 {64, 64, 4, 1, 8, 4},
                                                                 {64, 16, 4, 1, 8, 8}});
/// With three stages, two blocks of the square tile share a multiprocessor. 160 and 192 divide the
/// widths of diffusion models.
constexpr auto by_warp_groups = std::to_array<TileSchedule>({{128, 256, 8, 1, 8, 4},
                                                             {128, 192, 8, 1, 8, 4},
                                                             {128, 160, 8, 1, 8, 3},
                                                             {128, 128, 8, 1, 8, 3},
                                                             {64, 128, 4, 1, 8, 4},
                                                             {64, 64, 4, 1, 8, 4},
                                                             {64, 32, 4, 1, 8, 6}});

/// The rows and columns of a bulk tile, its warp groups, and the teams of those.
struct BulkTile {
  int rows;
  int columns;
  int groups;
  int teams = 1;
};
constexpr auto in_bulk = std::to_array<BulkTile>(
    {{128, 256, 2},    {256, 128, 2},    {256, 160, 2},   {256, 192, 2},   {128, 192, 2},
     {128, 160, 2},    {128, 128, 2},    {128, 96, 2},    {128, 64, 2},    {128, 192, 1, 2},
     {128, 160, 1, 2}, {128, 128, 1, 2}, {128, 64, 1, 2}, {64, 256, 1, 2}, {64, 128, 1, 2},
     {64, 128, 1},     {64, 96, 1},      {64, 64, 1},     {64, 32, 1},     {64, 16, 1}});
/// Room for the barriers, and what the driver keeps for each block.
constexpr int64_t barrier_bytes = 1024;
constexpr int most_bulk_stages = 12;

/// The registers of a thread that its sums may take.
constexpr int most_sums = 128;
constexpr int least_stages = 3;
/// A swizzled tile repeats after this many bytes, and `wgmma` takes that from its addresses.
constexpr int swizzle_bytes = 1024;

// The model of time, in a multiprocessor's cycles. These are published figures or guesses. None has
// been fitted to a card.

/// An A100's multiply-adds of float16, and of float32 without the tensor cores.
constexpr double tensor_rate = 1024;
constexpr double scalar_rate = 64;
/// The bytes that come from the L2 cache.
constexpr double copy_rate = 64;
constexpr double memory_latency = 800;
/// The sums that pass through a typical epilogue.
constexpr double epilogue_rate = 8;
/// A small kernel within a graph: about 2 microseconds.
constexpr double launch_cycles = 3500;
constexpr int64_t most_resident_blocks = 4;
/// Each is a load in the kernel that adds them.
constexpr int64_t most_parts = 8;
/// The bytes that a multiprocessor's copy engine brings from the L2 cache while all are at it, and
/// those that `wgmma` takes from shared memory at no cost to itself.
constexpr double bulk_copy_rate = 56;
constexpr double bulk_read_rate = 300;
/// A slice's barriers, and the arithmetic that finds a tile.
constexpr double slice_cycles = 20;
constexpr double tile_cycles = 300;
/// The sums that pass through an epilogue that stores from registers.
constexpr double direct_epilogue_rate = 10;
/// How much longer the last epilogue takes if only one warp group is left to do it.
constexpr double lone_epilogue_factor = 1.5;

/// The columns of attention's result that a warp's registers can hold, with its statistics.
constexpr int64_t most_value_columns = 144;
/// Up to these columns and chunks, they can hold twice the queries, which then share each load.
constexpr int64_t most_columns_if_tall = 80;
/// A warp group holds its queries and its sums in registers.
constexpr int64_t widest_bulk_head = 160;
/// With fewer, most of a warp group's 64 rows are idle.
constexpr int64_t least_bulk_queries = 32;
/// Up to so many steps, the keys are shared evenly among them, so that few are masked.
constexpr int64_t most_even_steps = 4;
// The registers of a thread of attention, besides its fragments: for addresses and statistics, and
// for a block's bias.
constexpr int64_t attention_registers = 40;
constexpr int64_t bias_registers = 64;
/// A multiprocessor has this many for each thread of a warp group, and gives them out in eights.
constexpr int64_t group_registers = 512;

int64_t shared_bytes(const TileSchedule& tile, const Matmul& how, DType left) {
  return std::max(tile.stages * lay_out_stage(tile, how, left).bytes,
                  tile.result_rows() * staging_pitch(tile, sum_dtype(left, how.element)));
}

/// A tile as this product would have it, if it can.
std::optional<TileSchedule> fitted(TileSchedule tile, const Target& target, const Matmul& how,
                                   const ProductShape& shape) {
  tile.is_transposed = how.is_packed();
  const int64_t run =
      how.scale_group > 0 ? how.scale_group : round_up(shape.depth, 4 * chunk_length(shape.left));
  if (!how.is_packed() && run % (8 * chunk_length(shape.left)) != 0 &&
      (how.scale_group > 0 || run < 16 * chunk_length(shape.left))) {
    tile.chunks = 4;
  }
  const int copies = how.scale_group > 0 || size_in_bytes(shape.left) == 8 ? 2 : 1;
  const int sums = tile.sums() * copies;
  // Multiply-adds keep more of both sides in registers, and so does decoding beside a warp's
  // columns.
  const bool is_crowded = !tile.instruction || (how.factor_group > 0 && tile.uses(Warp));
  if (sums > (is_crowded ? most_sums / 2 : most_sums)) return std::nullopt;
  while (tile.stages > least_stages && shared_bytes(tile, how, shape.left) > target.shared_bytes) {
    --tile.stages;
  }
  return shared_bytes(tile, how, shape.left) <= target.shared_bytes ? std::optional(tile)
                                                                    : std::nullopt;
}

int64_t count_tiles(const TileSchedule& tile, const ProductShape& shape) {
  return shape.batch * ceil_div(shape.rows, tile.result_rows()) *
         ceil_div(shape.columns, tile.result_columns());
}

std::vector<TileSchedule> bulk_tiles(const Target& target, const Matmul& how,
                                     const ProductShape& shape) {
  const auto* instruction =
      how.element ? find_instruction(target, WarpGroup, *how.element) : nullptr;
  std::vector<TileSchedule> tiles;
  if (instruction == nullptr || !shape.has_maps || how.is_packed() || how.scale_group > 0)
    return tiles;
  for (int number = 0; number < std::ssize(in_bulk); ++number) {
    if (target.pinned_tile.value_or(number) != number) continue;
    const auto [rows, columns, groups, teams] = in_bulk.at(number);
    if (shape.halves > 1 && columns % (shape.halves * piece_columns) != 0) continue;
    TileSchedule tile{.rows = rows,
                      .columns = columns,
                      .warp_rows = groups * group_warps,
                      .warp_columns = 1,
                      .chunks = bulk_chunks,
                      .instruction = instruction,
                      .is_bulk = true,
                      .teams = teams};
    // A lone warp group leaves room for another block, of this kernel or of the next.
    tile.resident = groups * teams == 1 ? 2 : 1;
    tile.most_blocks = tile.resident * target.multiprocessors;
    const int64_t room = target.shared_bytes / tile.resident - 2 * barrier_bytes;
    tile.stages = static_cast<int>(
        std::min<int64_t>(room / lay_out_stage(tile, how, shape.left).bytes, most_bulk_stages));
    if (tile.stages >= least_stages) tiles.push_back(tile);
  }
  return tiles;
}

double bulk_cycles(const TileSchedule& tile, const Target& target, const ProductShape& shape) {
  const auto turns =
      static_cast<double>(ceil_div(count_tiles(tile, shape), target.multiprocessors));
  const auto slices =
      static_cast<double>(ceil_div(shape.depth, int64_t{tile.chunks} * chunk_length(shape.left)));
  const double area = tile.rows * tile.columns;
  const double bytes = (tile.rows + tile.columns) * box_pitch;
  const double multiplying =
      area * tile.chunks * chunk_length(DType::F16) / (tensor_rate * tile.instruction->speed) +
      bytes / bulk_read_rate + slice_cycles;
  const double main = slices * std::max(multiplying, bytes / bulk_copy_rate);
  const double epilogue = area / direct_epilogue_rate + tile_cycles;
  // Another team, or another block, multiplies during an epilogue.
  if (tile.teams == 1 && tile.resident == 1) return turns * (main + epilogue);
  return (turns - 1) * std::max(main, epilogue) + main + epilogue * lone_epilogue_factor;
}

double cycles(const TileSchedule& tile, const Target& target, const Matmul& how,
              const ProductShape& shape) {
  if (tile.is_bulk) return bulk_cycles(tile, target, shape);
  const int64_t turns = ceil_div(count_tiles(tile, shape), target.multiprocessors);
  const int64_t resident = std::clamp<int64_t>(
      target.shared_bytes / shared_bytes(tile, how, shape.left), 1, most_resident_blocks);
  const auto slices =
      static_cast<double>(ceil_div(shape.depth, int64_t{tile.chunks} * chunk_length(shape.left)));
  const double area = tile.rows * tile.columns;
  const double rate = tile.instruction ? tensor_rate * tile.instruction->speed : scalar_rate * 2;
  const double slice = area * tile.chunks * chunk_length(DType::F16) / rate +
                       lay_out_stage(tile, how, shape.left).bytes / copy_rate;
  const double working = static_cast<double>(turns) * (slices * slice + area / epilogue_rate);
  const double waiting = static_cast<double>(ceil_div(turns, resident)) * memory_latency *
                         (1 + slices / (tile.stages - 1));
  // A block that has its multiprocessor alone waits for its first copies with nothing to do.
  const auto starts = static_cast<double>(resident == 1 ? turns : 1);
  return std::max(working + starts * memory_latency, waiting);
}

std::optional<TileSchedule> bulk_attention_tile(const Target& target, const AttentionShape& shape) {
  const std::optional<Element> element = element_of(shape.dtype);
  const auto* instruction = element ? find_instruction(target, WarpGroup, *element) : nullptr;
  const int64_t depth = shape.depth.constant_term();
  const int64_t columns = shape.columns.constant_term();
  if (instruction == nullptr || !shape.has_maps || std::max(depth, columns) > widest_bulk_head ||
      shape.queries < least_bulk_queries || columns == 0) {
    return std::nullopt;
  }
  const int stages = 2;
  const int row_bytes = (panels(shape.dtype, depth) + panels(shape.dtype, columns)) * box_pitch;
  int64_t keys = row_bytes > 2 * box_pitch ? 64 : 128;
  if (const int64_t all = shape.keys.range().high; all > 0 && all <= most_even_steps * keys)
    keys = round_up(ceil_div(all, ceil_div(all, keys)), 16);
  const int64_t bytes = stages * keys * row_bytes + 2 * barrier_bytes;
  if (bytes > target.shared_bytes) return std::nullopt;
  const int64_t registers = keys / 2 + columns / 2 + round_up(depth, 16) / 4 + attention_registers +
                            (shape.has_bias ? bias_registers : 0);
  // A block is one warp group. While one takes its softmax, the others have the tensor cores.
  const int64_t resident = std::min({group_registers / round_up(registers, 8),
                                     target.shared_bytes / bytes, most_resident_blocks});
  return TileSchedule{.rows = 64,
                      .columns = static_cast<int>(columns),
                      .warp_rows = group_warps,
                      .warp_columns = 1,
                      .stages = stages,
                      .keys = static_cast<int>(keys),
                      .instruction = instruction,
                      .is_bulk = true,
                      .resident = static_cast<int>(resident)};
}

}  // namespace

int64_t typical(const Extent& extent, const Integers& hints, int64_t least_if_varying) {
  return std::max(
      {extent.evaluate(hints), std::min(least_if_varying, extent.range().high), int64_t{1}});
}

TileSchedule choose_tile(const Target& target, const Matmul& how, const ProductShape& shape) {
  std::vector<TileSchedule> candidates = bulk_tiles(target, how, shape);
  const auto consider = [&](std::span<const TileSchedule> tiles, MatrixInstruction::Kind kind) {
    const auto* instruction = how.element ? find_instruction(target, kind, *how.element) : nullptr;
    if (how.element && instruction == nullptr) return;
    for (TileSchedule tile : tiles) {
      tile.instruction = instruction;
      if (const auto own = fitted(tile, target, how, shape)) candidates.push_back(*own);
    }
  };
  if (!how.element) {
    consider(by_multiply_adds, Warp);
  } else if (how.is_sparse) {
    consider(by_warps_if_packed, Sparse);
  } else if (candidates.empty()) {
    consider(by_warp_groups, WarpGroup);
    consider(how.is_packed() ? std::span<const TileSchedule>(by_warps_if_packed) : by_warps, Warp);
  }
  expect(!candidates.empty(), "the card has a tile for each product that was selected");
  return std::ranges::min(
      candidates, {}, [&](const TileSchedule& tile) { return cycles(tile, target, how, shape); });
}

int64_t choose_parts(const Target& target, const Matmul& how, const ProductShape& shape,
                     int64_t step) {
  if (target.pinned_parts)
    return shape.depth % (*target.pinned_parts * step) == 0 ? *target.pinned_parts : 1;
  const auto cost = [&](int64_t parts) {
    ProductShape cut = shape;
    cut.batch *= parts;
    cut.depth /= parts;
    const double own = cycles(choose_tile(target, how, cut), target, how, cut);
    // Each sum is written and read again.
    const auto bytes = static_cast<double>(cut.batch * shape.rows * shape.columns * 8);
    return parts == 1 ? own
                      : own + launch_cycles + bytes / (copy_rate / 2) / target.multiprocessors;
  };
  int64_t best = 1;
  for (int64_t parts = 2; parts <= most_parts; ++parts) {
    if (shape.depth % (parts * step) == 0 && cost(parts) < cost(best)) best = parts;
  }
  return best;
}

StageLayout lay_out_stage(const TileSchedule& tile, const Matmul& how, DType left) {
  const int depth = tile.chunks * chunk_length(left);
  StageLayout layout{};
  const int64_t stored = how.stored_length(depth) * (how.codes ? 1 : size_in_bytes(left));
  layout.row_chunks = static_cast<int>(stored / chunk_bytes);
  layout.place_groups = how.is_sparse ? depth / Matmul::places_group : 0;
  layout.factor_groups =
      how.factor_group > 0 ? static_cast<int>(ceil_div(depth, how.factor_group)) : 0;
  // A warp reads 16 words of each of two groups, which must lie in different banks.
  layout.words_pitch = (tile.rows + 16) * 4;
  layout.rows_offset = tile.columns * tile.chunks * chunk_bytes;
  layout.places_offset = layout.rows_offset + tile.rows * layout.row_chunks * chunk_bytes;
  layout.factors_offset = layout.places_offset + layout.place_groups * layout.words_pitch;
  layout.bytes = static_cast<int>(
      round_up(layout.factors_offset + layout.factor_groups * layout.words_pitch, swizzle_bytes));
  return layout;
}

int staging_pitch(const TileSchedule& tile, DType sums) {
  // The gap keeps the rows that a warp writes at once in different banks.
  return (tile.result_columns() + (tile.is_transposed ? 4 : 8)) * size_in_bytes(sums);
}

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
  if (const std::optional<TileSchedule> tile = bulk_attention_tile(target, shape)) return tile;
  const int64_t depth = shape.depth.constant_term();
  const int64_t parts = ceil_div(shape.columns.constant_term(), most_value_columns);
  const auto width = static_cast<int>(round_up(ceil_div(shape.columns.constant_term(), parts), 16));
  const int key_pitch = row_pitch(head_chunks(dtype, depth));
  const int value_pitch = row_pitch(width / chunk_length(dtype));
  const std::optional<Element> element = element_of(dtype);
  const bool is_tall = element && !shape.has_bias &&
                       std::max<int64_t>(width, depth) <= most_columns_if_tall &&
                       shape.batch * (shape.queries / 128) >= target.multiprocessors;
  const int height = is_tall ? 32 : 16;
  // Warps that have no query of their own still share the copying.
  for (int warps = 4; warps > 0; --warps) {
    for (int keys = element ? 64 : 32; keys >= 16; keys /= 2) {
      // A thread holds its sums, a block's scores, and as much of the bias.
      if (height * (width + keys * (shape.has_bias ? 2 : 1)) / warp_size > most_sums) continue;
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
