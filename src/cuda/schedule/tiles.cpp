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
constexpr int most_bulk_stages = 12;

constexpr int least_stages = 3;
/// A swizzled tile repeats after this many bytes, and `wgmma` takes that from its addresses.
constexpr int swizzle_bytes = 1024;

// The model of time, in a multiprocessor's cycles. These are published figures or guesses, but for
// those that name a card.

/// An A100's multiply-adds of float16, and of float32 without the tensor cores.
constexpr double tensor_rate = 1024;
constexpr double scalar_rate = 64;
/// The bytes that come from the L2 cache.
constexpr double copy_rate = 64;
constexpr double memory_latency = 800;
/// A block takes this long to decode and multiply a slice of codes, however few its rows are, so
/// only other blocks can fill a multiprocessor. An H100 took 550 to 900 for int4.
constexpr double decoding_latency = 700;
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
  const double slice_latency =
      std::max(memory_latency / (tile.stages - 1), how.codes ? decoding_latency : 0);
  const double waiting =
      static_cast<double>(ceil_div(turns, resident)) * (memory_latency + slices * slice_latency);
  // A block that has its multiprocessor alone waits for its first copies with nothing to do.
  const auto starts = static_cast<double>(resident == 1 ? turns : 1);
  return std::max(working + starts * memory_latency, waiting);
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

}  // namespace vitrify::cuda
