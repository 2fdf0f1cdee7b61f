// Matmul and convolution on Hopper. A block lasts as long as the kernel, and takes one tile after
// another. Its warps have two jobs, and meet only at the ring's barriers.
//
//   the last warp: for each slice of each tile
//     wait for a free stage, and have the copy engine fill it
//   each team: for each of its tiles
//     wait for its turn
//     for each slice: wait for it, start multiplying it, and free the one before
//     pass the turn on
//     the epilogue, while the other team multiplies and the ring fills

#include "cuda/emit/epilogue.h"
#include "cuda/emit/ring.h"
#include "cuda/schedule/tiles.h"

namespace vitrify::cuda {
namespace {

using codegen::Value;
using codegen::Values;

/// The tiles that run at once are then near a square, and so share more of what they read.
constexpr int stacked_tiles = 16;
// Three warp groups share 504 registers for each of their threads.
constexpr int copying_registers = 40;
constexpr int multiplying_registers = 232;
/// Those of a kernel whose warps lend none.
constexpr int usual_registers = 168;
/// For addresses, counters and the body's work.
constexpr int working_registers = 64;

class BulkProductEmitter {
 public:
  explicit BulkProductEmitter(const BodyEmitter& emitter)
      : emitter_(emitter),
        builder_(emitter.builder()),
        kernel_(emitter.kernel()),
        tile_(kernel_.tile()),
        depth_(kernel_.loop(Role::Depth)),
        layout_(lay_out_stage(tile_, kernel_.multiplication(), kernel_.operands[0].dtype)),
        slice_length_(tile_.chunks * chunk_length(kernel_.operands[0].dtype)),
        bands_(tile_.rows / tile_.warp_rows / fragment_rows),
        ring_(builder_, kernel_, layout_.bytes, tile_.warp_rows, tile_.teams),
        slices_(convert(emitter_.index(ceil_div(depth_.extent, slice_length_)), DType::I32)) {
    const Extent all = kernel_.tile_count();
    tiles_ =
        provably_less_equal(all, tile_.most_blocks)
            ? builder_.number(1)
            : convert(
                  unsigned_div(emitter_.index(all - 1) - builder_.block(), builder_.blocks()) + 1,
                  DType::I32);
  }

  void run() {
    const Value warp = builder_.uniform_warp();
    const int multiplying = tile_.teams * tile_.warp_rows;
    builder_.branch(
        warp >= multiplying,
        [&] {
          if (tile_.lends_registers()) builder_.resize_registers(copying_registers, false);
          builder_.when(equal(warp, multiplying), [&] { builder_.in_one_lane([&] { copy(); }); });
          return Values{};
        },
        [&] {
          if (tile_.lends_registers()) builder_.resize_registers(multiplying_registers, true);
          multiply(warp);
          return Values{};
        });
  }

 private:
  /// Of this block's n-th tile.
  Corner corner_of(const Value& n) const {
    return find_corner(emitter_, builder_.block() + builder_.to_index(n) * builder_.blocks(),
                       stacked_tiles);
  }

  BodyEmitter at_corner(const Corner& corner) const {
    return corner.batch.with(kernel_.loop(Role::Row).variable, corner.row)
        .with(kernel_.loop(Role::Column).variable, corner.column);
  }

  /// That of each half of a gated pair, or the only one.
  std::vector<BodyEmitter> boxes_of(const BodyEmitter& tile, const Value& slice) const {
    return halves_of(tile.with(depth_.variable, builder_.to_index(slice) * slice_length_));
  }

  void copy_right(const Ring::Use& use, const std::vector<BodyEmitter>& boxes) const {
    ring_.announce(use, builder_.number(layout_.bytes));
    for (int half = 0; const BodyEmitter& box : boxes)
      ring_.copy(use, half++ * kernel_.block_columns() * box_pitch, 1, box);
  }

  void copy_left(const Ring::Use& use, const std::vector<BodyEmitter>& boxes) const {
    ring_.copy(use, layout_.rows_offset, 0, boxes[0]);
  }

  void copy() const {
    const Value zero = builder_.number(0);
    // The first weights are on their way while the kernel before this one ends.
    const Value early = tile_.has_steady_right ? codegen::min(slices_, tile_.stages) : zero;
    const BodyEmitter first = at_corner(corner_of(zero));
    builder_.loop(zero, early, 1,
                  [&](const Value& slice) { copy_right({slice, zero}, boxes_of(first, slice)); });
    builder_.wait_for_earlier_kernels();
    builder_.loop(zero, early, 1,
                  [&](const Value& slice) { copy_left({slice, zero}, boxes_of(first, slice)); });

    const Ring::Use start = ring_.use(early);
    builder_.loop(
        zero, tiles_, 1, {start.stage, start.parity}, [&](const Value& n, const Values& state) {
          const BodyEmitter tile = at_corner(corner_of(n));
          return builder_.loop(select(equal(n, 0), early, zero), slices_, 1, state,
                               [&](const Value& slice, const Values& now) {
                                 builder_.forbid_unrolling();
                                 const Ring::Use use{now[0], now[1]};
                                 const std::vector<BodyEmitter> boxes = boxes_of(tile, slice);
                                 ring_.wait_until_free(use);
                                 copy_right(use, boxes);
                                 copy_left(use, boxes);
                                 const Ring::Use next = ring_.next(use);
                                 return Values{next.stage, next.parity};
                               });
        });
  }

  void multiply(const Value& warp) const {
    const Value team = tile_.teams > 1 ? unsigned_div(warp, tile_.warp_rows) : builder_.number(0);
    const Value group = unsigned_div(warp - team * tile_.warp_rows, group_warps);
    const Value groups_row = group * (bands_ * group_warps * fragment_rows);
    const int registers = tile_.lends_registers() ? multiplying_registers : usual_registers;
    builder_.wait_for_earlier_kernels();
    builder_.loop(team, tiles_, tile_.teams, [&](const Value& n) {
      builder_.forbid_unrolling();
      DirectEpilogue epilogue(corner_of(n), groups_row + (warp & (group_warps - 1)) * fragment_rows,
                              bands_, registers - tile_.sums() - working_registers);
      epilogue.finish(multiply_tile(n, team, groups_row));
    });
  }

  Values multiply_tile(const Value& n, const Value& team, const Value& first_row) const {
    const DType dtype = sum_dtype(kernel_.operands[0].dtype, tile_.instruction->element);
    const Ring::Use first = ring_.use(n * slices_);
    // The sums, the use, and the stage before it.
    Values state(tile_.sums(), builder_.constant(Scalar::integer(dtype, 0)));
    state.insert(state.end(), {first.stage, first.parity, first.stage});
    // The first team's first turn has come already.
    if (tile_.teams > 1)
      builder_.wait_for_phase(ring_.other_barrier(team), ((n >> 1) ^ team ^ 1) & 1);
    const auto pass_turn = [&](const Value& is_over) {
      if (tile_.teams == 1) return;
      builder_.when(is_over, [&] { builder_.arrive_as_warp(ring_.other_barrier(team ^ 1)); });
    };
    state = builder_.loop(
        builder_.number(0), slices_, 1, state, [&](const Value& slice, const Values& now) {
          builder_.forbid_unrolling();
          const Ring::Use use{now.end()[-3], now.end()[-2]};
          ring_.wait(use);
          Values sums =
              multiply_stage(ring_.start_of(use), first_row, part_of(now, 0, tile_.sums()));
          pass_turn(equal(slice, slices_ - 1));
          sums = builder_.wait_for_batches(sums, 1);
          builder_.when(slice > 0, [&] { ring_.release({now.back()}); });
          const Ring::Use next = ring_.next(use);
          sums.insert(sums.end(), {next.stage, next.parity, use.stage});
          return sums;
        });
    // With anything between the loop and this wait, ptxas may make each product wait.
    const Values sums = builder_.wait_for_batches(part_of(state, 0, tile_.sums()), 0);
    pass_turn(equal(slices_, 0));
    builder_.when(slices_ > 0, [&] { ring_.release({state.back()}); });
    return sums;
  }

  Values multiply_stage(const Value& stage, const Value& first_row, Values sums) const {
    const Value rows = stage + first_row * box_pitch + layout_.rows_offset;
    const size_t count = sums.size() / bands_;
    sums = builder_.begin_batch(sums);
    for (int offset = 0; offset < box_pitch; offset += 2 * chunk_bytes) {
      const Value right = builder_.describe_tile(stage, bulk_chunks, offset);
      for (int band = 0; band < bands_; ++band) {
        const Value left = builder_.describe_tile(
            rows, bulk_chunks, band * group_warps * fragment_rows * box_pitch + offset);
        std::ranges::copy(builder_.multiply_tiles(*tile_.instruction, {left}, right,
                                                  part_of(sums, band * count, count)),
                          &sums[band * count]);
      }
    }
    builder_.commit_batch();
    return sums;
  }

  BodyEmitter emitter_;
  Builder& builder_;
  const ScheduledKernel& kernel_;
  const TileSchedule& tile_;
  const Loop& depth_;
  StageLayout layout_;
  int slice_length_;
  int bands_;  ///< The instructions that a warp group needs for its rows.
  Ring ring_;
  Value slices_;  ///< Of a tile.
  Value tiles_;   ///< Of this block.
};

}  // namespace

void emit_bulk_product(const BodyEmitter& emitter) { BulkProductEmitter(emitter).run(); }

}  // namespace vitrify::cuda
