#include "cuda/emit/tile.h"

#include "cuda/schedule/schedule.h"

namespace vitrify::cuda {

using codegen::Value;
using codegen::Values;

namespace {

/// Rows of up to this many chunks are multiplied by straight code: a head of 128 halves.
constexpr int longest_unrolled = 16;
/// Eight more sums in each row keep a warp's pairs of them in different banks.
constexpr int staging_gap = 8;

Values part_of(const Values& all, size_t first, size_t count) {
  const std::span part = std::span(all).subspan(first, count);
  return {part.begin(), part.end()};
}

/// Two chunks of the depth, from `chunk + more_chunks` on.
Values step_on_tensor_cores(Builder& builder, const MatrixInstruction& instruction,
                            const WarpRows& left, const WarpRows& right, const Value& chunk,
                            int more_chunks, Values sums) {
  const Value lane = builder.lane();
  const auto load = [&](const WarpRows& side, const Value& row, const Value& half, int more_rows) {
    Values words = builder.load_matrices(
        side.tile.at(side.first + row, chunk + half, more_rows, more_chunks), false);
    if (instruction.operand != DType::F32) return words;
    for (Value& word : words) word = builder.round_to_tf32(word);
    return words;
  };
  Values columns;
  for (int column = 0; column < right.count; column += 2 * fragment_columns) {
    const Values pair = load(right, (lane >> 4) * 8 + (lane & 7), (lane >> 3) & 1, column);
    columns.insert(columns.end(), pair.begin(), pair.end());
  }
  auto next = sums.begin();
  for (int row = 0; row < left.count; row += fragment_rows) {
    const Values rows = load(left, lane & 15, lane >> 4, row);
    for (size_t i = 0; i < columns.size(); i += 2) {
      const Values before(next, next + fragment_size);
      next = std::ranges::copy(
                 builder.multiply_matrices(instruction, rows, part_of(columns, i, 2), before), next)
                 .out;
    }
  }
  return sums;
}

/// One chunk of the depth.
Values step_by_multiply_adds(Builder& builder, const WarpRows& left, const WarpRows& right,
                             const Value& chunk, Values sums) {
  const DType dtype = sums[0].dtype;
  const Value lane = builder.lane();
  const auto load = [&](const WarpRows& side, const Value& row, int more_rows) {
    return builder.load_shared(side.tile.at(side.first + row, chunk, more_rows), dtype,
                               chunk_length(dtype));
  };
  std::vector<Values> columns;
  for (int column = 0; column < right.count; column += fragment_columns) {
    for (const int second : {0, 1}) columns.push_back(load(right, (lane & 3) * 2 + second, column));
  }
  for (size_t half = 0; static_cast<int>(half) < left.count / 8; ++half) {
    const Values row = load(left, lane >> 2, static_cast<int>(half) * 8);
    for (size_t i = 0; i < columns.size(); ++i) {
      Value& sum =
          sums[(half / 2 * columns.size() / 2 + i / 2) * fragment_size + half % 2 * 2 + i % 2];
      for (size_t k = 0; k < row.size(); ++k) sum = mul_add(row[k], columns[i][k], sum);
    }
  }
  return sums;
}

}  // namespace

int SharedTile::bytes() const { return rows * row_pitch(chunks); }

SharedTile SharedTile::stage(const Value& count, int pitch) const {
  return {start + convert(count, DType::I32) * pitch, rows, chunks};
}

SharedAddress SharedTile::at(const Value& row, const Value& chunk, int more_rows,
                             int more_chunks) const {
  const int pitch = row_pitch(chunks);
  if (chunks != slice_chunks) {
    return {start + (row * pitch + chunk * chunk_bytes),
            more_rows * pitch + more_chunks * chunk_bytes};
  }
  return {start + (row * pitch + ((chunk + more_chunks) ^ ((row >> 1) & 3)) * chunk_bytes),
          more_rows * pitch};
}

Corner find_corner(const BodyEmitter& emitter) {
  BodyEmitter own = emitter;
  const ScheduledKernel& kernel = emitter.kernel();
  const auto& tile = std::get<TileSchedule>(kernel.schedule);
  Value rest = emitter.builder().block();
  const auto take = [&](Role role, int length) {
    const Value count = own.index(ceil_div(kernel.loop(role).extent, length));
    const Value whole = std::exchange(rest, unsigned_div(rest, count));
    return (whole - rest * count) * length;
  };
  const Value column = take(Role::Column, tile.columns);
  const Value row = take(Role::Row, tile.rows);
  return {at_trip(own, Role::Parallel, rest), row, column};
}

TileCopy::TileCopy(const BodyEmitter& emitter, const Access& matrix, std::span<const Guard> guards,
                   const Loop& rows, const Loop& depth, const Loop& moving, const Value& first,
                   const SharedTile& shape)
    : guards_(guards),
      moving_(moving),
      moving_offset_(terms_with(matrix.offset, {moving.variable})) {
  Builder& builder = emitter.builder();
  const int threads = emitter.kernel().threads;
  const int length = chunk_length(matrix.dtype);
  const auto may_pass_end = [&](const Loop& loop) {
    return !divide_exactly(loop.extent, &loop == &rows ? shape.rows : shape.chunks * length);
  };
  may_pass_end_ = may_pass_end(moving);
  const Loop& fixed = &moving == &rows ? depth : rows;
  const Value always = builder.constant(Scalar::integer(DType::Bool, 1));
  // Then a thread's chunks lie one below another, and share their addresses.
  const bool is_regular = threads % (8 * shape.chunks) == 0;
  const int total = shape.rows * shape.chunks;
  for (int done = 0; done < total; done += threads) {
    const Value number = is_regular ? builder.thread() : builder.thread() + done;
    const Value row = unsigned_div(number, shape.chunks);
    const Value chunk = number - row * shape.chunks;
    const int more_rows = is_regular ? done / shape.chunks : 0;
    Value along = builder.to_index(chunk * length);
    Value across = builder.to_index(row + more_rows);
    if (&moving == &rows) std::swap(along, across);
    BodyEmitter own = emitter.with(fixed.variable, first + across);
    const codegen::Pointer base = own.advance(own.buffer(matrix), matrix.offset - moving_offset_);
    const Value is_valid = may_pass_end(fixed) ? first + across < own.index(fixed.extent) : always;
    chunks_.push_back({own, base, row, more_rows, chunk, along, is_valid,
                       done + threads > total ? builder.thread() < total - done : always});
  }
}

void TileCopy::start(const SharedTile& to, const Value& first) const {
  for (const Chunk& each : chunks_) {
    Builder& builder = Builder::of(first);
    builder.when(each.exists, [&] {
      BodyEmitter own = each.emitter.with(moving_.variable, first + each.step);
      Value is_valid = each.is_valid;
      if (may_pass_end_) is_valid = is_valid & (first + each.step < own.index(moving_.extent));
      for (const auto& [index, bound] : guards_) {
        is_valid = is_valid & (own.index(index) >= 0) & (own.index(index) < own.index(bound));
      }
      builder.copy_async(to.at(each.row, each.chunk, each.more_rows),
                         own.advance(each.base, moving_offset_), is_valid);
    });
  }
}

Values multiply(Builder& builder, const ScheduledKernel& kernel, const WarpRows& left,
                const WarpRows& right, Values sums) {
  const MatrixInstruction* instruction = kernel.instruction();
  const int chunks = left.tile.chunks;
  if (instruction != nullptr && chunks <= longest_unrolled) {
    for (int chunk = 0; chunk < chunks; chunk += 2) {
      sums =
          step_on_tensor_cores(builder, *instruction, left, right, builder.number(0), chunk, sums);
    }
    return sums;
  }
  return builder.loop(
      builder.number(0), builder.number(chunks), instruction ? 2 : 1, sums,
      [&](const Value& chunk, const Values& now) {
        return instruction ? step_on_tensor_cores(builder, *instruction, left, right, chunk, 0, now)
                           : step_by_multiply_adds(builder, left, right, chunk, now);
      });
}

// The sums pass through shared memory, so that each thread gets a vector of one row, and the body
// is emitted once.
void finish_tile(const Corner& corner, const Values& sums) {
  Builder& builder = corner.batch.builder();
  const ScheduledKernel& kernel = corner.batch.kernel();
  const auto& tile = std::get<TileSchedule>(kernel.schedule);
  const DType dtype = sums[0].dtype;
  const int bytes = size_in_bytes(dtype);
  const int pitch = (tile.columns + staging_gap) * bytes;
  const Value staging = builder.shared_memory(tile.rows * pitch);

  const int height = tile.rows / tile.warp_rows;
  const int width = tile.columns / tile.warp_columns;
  const Value warp_row = unsigned_div(builder.warp(), tile.warp_columns);
  const Value warp_column = builder.warp() - warp_row * tile.warp_columns;
  const Value own = staging + (warp_row * height + (builder.lane() >> 2)) * pitch +
                    (warp_column * width + (builder.lane() & 3) * 2) * bytes;
  builder.barrier();
  size_t next = 0;
  for (int row = 0; row < height; row += fragment_rows) {
    for (int column = 0; column < width; column += fragment_columns) {
      for (const int below : {0, 8}) {
        builder.store_shared({own, (row + below) * pitch + column * bytes}, part_of(sums, next, 2));
        next += 2;
      }
    }
  }
  builder.barrier();

  const Loop& rows = kernel.loop(Role::Row);
  const Loop& columns = kernel.loop(Role::Column);
  const int vectors = tile.columns / kernel.width;
  builder.loop(
      builder.thread(), builder.number(tile.rows * vectors), kernel.threads,
      [&](const Value& number) {
        const Value row = unsigned_div(number, vectors);
        const Value column = (number - row * vectors) * kernel.width;
        BodyEmitter batch = corner.batch;
        const Value i = corner.row + builder.to_index(row);
        const Value j = corner.column + builder.to_index(column);
        builder.when((i < batch.index(rows.extent)) & (j < batch.index(columns.extent)), [&] {
          BodyEmitter element = batch.with(rows.variable, i).with(columns.variable, j);
          const int count = std::min(kernel.width, chunk_length(dtype));
          const int result = kernel.find<instruction::Result>();
          for (int lane = 0; result >= 0 && lane < kernel.width;) {
            const SharedAddress from{staging + row * pitch + column * bytes, lane * bytes};
            for (const Value& sum : builder.load_shared(from, dtype, count))
              element.provide(result, sum, {{columns.variable, lane++}});
          }
          store_vectors(element, kernel.stores);
        });
      });
}

}  // namespace vitrify::cuda
