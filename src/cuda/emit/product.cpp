// Matmul, and convolution as an implicit GEMM: the two differ only in their left side's offset and
// guards. A *slice* is a few chunks of the depth, of both sides.
//
//   start copying the first slices
//   for each slice
//     wait for it, and for all warps to be done with the one before
//     start copying a later slice over that one
//     each warp multiplies its part
//   the epilogue

#include "cuda/emit/tile.h"
#include "cuda/schedule/schedule.h"
#include "cuda/select/operations.h"

namespace vitrify::cuda {

using codegen::Value;
using codegen::Values;

void emit_product(const BodyEmitter& emitter) {
  Builder& builder = emitter.builder();
  const ScheduledKernel& kernel = emitter.kernel();
  const auto& tile = std::get<TileSchedule>(kernel.schedule);
  const DType dtype = kernel.operands[0].dtype;
  const Loop& depth = kernel.loop(Role::Depth);
  Corner corner = find_corner(emitter);

  const int stage_bytes = (tile.rows + tile.columns) * row_pitch(slice_chunks);
  const SharedTile left{builder.shared_memory(pipeline_stages * stage_bytes), tile.rows,
                        slice_chunks};
  const SharedTile right{left.start + left.bytes(), tile.columns, slice_chunks};
  const TileCopy left_copy(corner.batch, kernel.operands[0], kernel.guards, kernel.loop(Role::Row),
                           depth, depth, corner.row, left);
  const TileCopy right_copy(corner.batch, kernel.operands[1], {}, kernel.loop(Role::Column), depth,
                            depth, corner.column, right);
  const int slice_length = slice_chunks * chunk_length(dtype);
  const Value slices = corner.batch.index(ceil_div(depth.extent, slice_length));
  static_assert((pipeline_stages & (pipeline_stages - 1)) == 0);
  const auto holding = [&](const SharedTile& side, const Value& slice) {
    return side.stage(slice & (pipeline_stages - 1), stage_bytes);
  };
  // Past the last slice the group is empty, so that waiting can count on there being one.
  const auto fetch = [&](const Value& slice) {
    builder.when(slice < slices, [&] {
      left_copy.start(holding(left, slice), slice * slice_length);
      right_copy.start(holding(right, slice), slice * slice_length);
    });
    builder.commit_copies();
  };

  const int height = tile.rows / tile.warp_rows;
  const int width = tile.columns / tile.warp_columns;
  const Value warp_row = unsigned_div(builder.warp(), tile.warp_columns);
  const Value warp_column = builder.warp() - warp_row * tile.warp_columns;
  builder.loop(builder.index(0), builder.index(pipeline_stages - 1), 1, fetch);
  const Values zeros(height * width / warp_size,
                     builder.constant(Scalar::integer(sum_dtype(dtype), 0)));
  const Values sums =
      builder.loop(builder.index(0), slices, 1, zeros, [&](const Value& slice, const Values& now) {
        builder.wait_for_copies(pipeline_stages - 2);
        builder.barrier();
        fetch(slice + (pipeline_stages - 1));
        return multiply(builder, kernel, {holding(left, slice), warp_row * height, height},
                        {holding(right, slice), warp_column * width, width}, now);
      });
  finish_tile(corner, sums);
}

}  // namespace vitrify::cuda
