#include "cuda/emit/tile.h"

namespace vitrify::cuda {

using codegen::Value;

SharedAddress SharedTile::at(const Value& row, const Value& chunk, int more_rows,
                             int more_chunks) const {
  if (pitch != chunks * chunk_bytes || 8 % chunks != 0) {
    return {start + (row * pitch + chunk * chunk_bytes),
            more_rows * pitch + more_chunks * chunk_bytes};
  }
  const Value swizzle = unsigned_div(row & 7, 8 / chunks);
  return {start + (row * pitch + ((chunk + more_chunks) ^ swizzle) * chunk_bytes),
          more_rows * pitch};
}

Corner find_corner(const BodyEmitter& emitter, const Value& number, int stack) {
  BodyEmitter own = emitter;
  const ScheduledKernel& kernel = emitter.kernel();
  const int height = kernel.tile().result_rows();
  const Value down = own.index(ceil_div(kernel.loop(Role::Row).extent, height));
  const Value across =
      own.index(ceil_div(kernel.loop(Role::Column).extent, kernel.block_columns()));
  const Value batch = unsigned_div(number, down * across);
  Value rest = number - batch * down * across;
  const Value first = unsigned_div(rest, across * stack) * stack;
  rest = rest - first * across;
  const bool is_even = stack == 1 || down.constant().value_or(1) % stack == 0;
  const Value rows = is_even ? emitter.builder().index(stack) : codegen::min(down - first, stack);
  const Value column = unsigned_div(rest, rows);
  return {at_trip(own, Role::Parallel, batch), (first + rest - column * rows) * height,
          column * kernel.block_columns()};
}

TileCopy::TileCopy(const BodyEmitter& emitter, const Access& matrix, std::span<const Guard> guards,
                   const Loop& moving, const SharedTile& shape, const Locate& locate)
    : guards_(guards),
      variable_(moving.variable),
      moving_offset_(terms_with(matrix.offset, {variable_})),
      is_linear_(stride_along(matrix.offset, variable_)) {
  Builder& builder = emitter.builder();
  const int threads = emitter.kernel().threads;
  // Then a thread's chunks lie one below another, and share their addresses.
  const bool is_regular = threads % (8 * shape.chunks) == 0;
  const int total = shape.rows * shape.chunks;
  for (int done = 0; done < total; done += threads) {
    const Value number = is_regular ? builder.thread() : builder.thread() + done;
    const Value row = unsigned_div(number, shape.chunks);
    const Value chunk = number - row * shape.chunks;
    const int more_rows = is_regular ? done / shape.chunks : 0;
    Chunk each{locate(builder.to_index(row + more_rows), builder.to_index(chunk))};
    BodyEmitter& own = each.source.emitter;
    each.base = own.advance(own.buffer(matrix), matrix.offset - moving_offset_);
    if (each.source.lead) each.base = each.base + each.source.lead;
    if (is_linear_)
      each.base = own.with(variable_, each.source.step).advance(each.base, moving_offset_);
    for (const Guard& guard : guards) {
      each.guards.push_back(own.index(guard.index - terms_with(guard.index, {variable_})));
    }
    each.target = shape.at(row, chunk, more_rows);
    each.exists = done + threads > total ? builder.thread() < total - done
                                         : builder.constant(Scalar::integer(DType::Bool, 1));
    chunks_.push_back(std::move(each));
  }
}

void TileCopy::start(const Value& offset, const Value& first, const Value& end,
                     bool is_whole) const {
  Builder& builder = Builder::of(first);
  for (const Chunk& each : chunks_) {
    builder.when(each.exists, [&] {
      const auto& [emitter, step, is_there, lead] = each.source;
      BodyEmitter own = emitter.with(variable_, first + step);
      Value is_valid = (is_whole ? first : first + step) < end;
      if (is_there) is_valid = is_valid & is_there;
      for (size_t i = 0; const auto& [index, bound] : guards_) {
        const Value position = each.guards[i++] + own.index(terms_with(index, {variable_}));
        is_valid = is_valid & builder.is_within(position, own.index(bound));
      }
      if (is_linear_) own = emitter.with(variable_, first);
      builder.copy_async({each.target.base + offset, each.target.offset},
                         own.advance(each.base, moving_offset_), is_valid);
    });
  }
}

}  // namespace vitrify::cuda
