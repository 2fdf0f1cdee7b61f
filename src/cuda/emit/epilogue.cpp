#include "cuda/emit/epilogue.h"

#include "codegen/elementwise.h"
#include "cuda/schedule/tiles.h"

namespace vitrify::cuda {
namespace {

using codegen::Value;
using codegen::Values;

class Epilogue {
 public:
  Epilogue(const Corner& corner, DType dtype)
      : corner_(corner),
        builder_(corner.batch.builder()),
        kernel_(corner.batch.kernel()),
        tile_(kernel_.tile()),
        dtype_(dtype),
        pitch_(staging_pitch(tile_, dtype)),
        is_split_(kernel_.width == 8 && size_in_bytes(dtype) == 4),
        staging_(builder_.shared_memory(int64_t{tile_.result_rows()} * pitch_)) {}

  void run(const Values& sums) const {
    builder_.barrier();
    stage(sums);
    builder_.barrier();
    const Loop& rows = kernel_.loop(Role::Row);
    const Loop& columns = kernel_.loop(Role::Column);
    const int vectors = kernel_.block_columns() / kernel_.width;
    // A thread keeps to its column, so it loads a bias once. Rows are taken in pairs.
    const int across = std::min(vectors, kernel_.threads);
    const int down = std::max(kernel_.threads / across / 2 * 2, 1);
    const Value first_turn = unsigned_div(builder_.thread(), across);
    const Value first_vector = builder_.thread() - first_turn * across;
    builder_.loop(first_vector, builder_.number(vectors), across, [&](const Value& vector) {
      const Value column = vector * kernel_.width;
      const Value j = corner_.column + builder_.to_index(column);
      BodyEmitter own = corner_.batch;
      builder_.when((first_turn < down) & (j < own.index(columns.extent)), [&] {
        BodyEmitter strip = own.with(columns.variable, j);
        load_ahead(strip, [&](int load) { return is_same_for_all_rows(strip, load); });
        builder_.loop(
            first_turn, builder_.number(tile_.result_rows()), down, [&](const Value& turn) {
              const Value row = is_split_ && vectors % 8 == 4 ? half_the_banks_apart(turn) : turn;
              const Value i = corner_.row + builder_.to_index(row);
              BodyEmitter element = strip;
              builder_.when(i < element.index(rows.extent), [&] {
                finish(element.with(rows.variable, i), staging_ + row * pitch_ + offset_of(column));
              });
            });
      });
    });
  }

 private:
  bool is_same_for_all_rows(const BodyEmitter& strip, int position) const {
    return std::ranges::all_of(kernel_.loops, [&](const Loop& loop) {
      return loop.role == Role::Parallel || loop.role == Role::Column ||
             !strip.depends_on(position, loop.variable);
    });
  }

  /// Of a column in its row. If a vector takes two loads, its second half lies apart, so that
  /// neighbouring threads read neighbouring chunks.
  template <typename Column>
  Column offset_of(const Column& column) const {
    if (!is_split_) return column * size_in_bytes(dtype_);
    return ((column >> 3) * 4 + (column & 3) +
            ((column >> 2) & 1) * (tile_.result_columns() / 2 + 4)) *
           4;
  }

  /// Reorders the rows, for when eight threads that load together take half of each of two.
  Value half_the_banks_apart(const Value& row) const {
    const int distance = tile_.is_transposed ? 2 : 1;
    return row ^ (((row ^ (row >> distance)) & 1) * ((1 << distance) + 1));
  }

  void stage(const Values& sums) const {
    const auto [first_row, first_column] = warp_corner(builder_, tile_);
    const Value row = first_row + (builder_.lane() >> 2);
    const Value column = first_column + (builder_.lane() & 3) * 2;
    const Value own = tile_.is_transposed ? staging_ + column * pitch_ + offset_of(row)
                                          : staging_ + row * pitch_ + offset_of(column);
    size_t next = 0;
    for (int i = 0; i < tile_.rows / tile_.warp_rows; i += fragment_rows) {
      for (int j = 0; j < tile_.columns / tile_.warp_columns; j += fragment_columns) {
        for (const int below : {i, i + 8}) {
          if (tile_.is_transposed) {
            builder_.store_shared({own, j * pitch_ + offset_of(below)}, {sums[next]});
            builder_.store_shared({own, (j + 1) * pitch_ + offset_of(below)}, {sums[next + 1]});
          } else {
            builder_.store_shared({own, below * pitch_ + offset_of(j)}, part_of(sums, next, 2));
          }
          next += 2;
        }
      }
    }
  }

  /// The halves of a gated pair lie side by side in the tile.
  void finish(const BodyEmitter& element, const Value& address) const {
    const int count = std::min(kernel_.width, chunk_length(dtype_));
    ResultVector(element).finish([&](int half) {
      Values sums;
      for (int next = 0; next < kernel_.width; next += count) {
        const SharedAddress from{address, offset_of(half * kernel_.block_columns() + next)};
        std::ranges::copy(builder_.load_shared(from, dtype_, count), std::back_inserter(sums));
      }
      return sums;
    });
  }

  const Corner& corner_;
  Builder& builder_;
  const ScheduledKernel& kernel_;
  const TileSchedule& tile_;
  DType dtype_;
  int pitch_;
  bool is_split_;
  Value staging_;
};

}  // namespace

void finish_tile(const Corner& corner, const Values& sums) {
  Epilogue(corner, sums[0].dtype).run(sums);
}

std::vector<BodyEmitter> halves_of(const BodyEmitter& emitter) {
  const std::vector<Loop> pair = emitter.kernel().loops_with(Role::Reduced);
  if (pair.empty()) return {emitter};
  return {emitter.with(pair[0].variable, emitter.builder().index(0)),
          emitter.with(pair[0].variable, emitter.builder().index(1))};
}

void ResultVector::load_ahead() {
  const std::vector<Loop> keys = halves_[0].kernel().loops_with(Role::Key);
  for (BodyEmitter& half : halves_) {
    cuda::load_ahead(
        half, [&](int load) { return keys.empty() || !half.depends_on(load, keys[0].variable); });
  }
}

void ResultVector::finish(const std::function<Values(int)>& sums_of) {
  const ScheduledKernel& kernel = halves_[0].kernel();
  const auto lane = [&](int64_t number) {
    return codegen::Shift{{kernel.vector_variable, number}};
  };
  const int result = kernel.find<instruction::Result>();
  for (int half = 0; result >= 0 && half < std::ssize(halves_); ++half) {
    for (int i = 0; const Value& sum : sums_of(half)) halves_[half].provide(result, sum, lane(i++));
  }
  if (halves_.size() == 1) return store_vectors(halves_[0], kernel.stores);

  if (const int fold = kernel.find<instruction::Reduce>(); fold >= 0) {
    const Instruction& step = kernel.body[fold];
    const ElementOp function = step.as<instruction::Reduce>()->function;
    for (BodyEmitter& half : halves_) load_vectors(half, step.operands);
    for (int i = 0; i < kernel.width; ++i) {
      Values terms;
      for (BodyEmitter& half : halves_) terms.push_back(half.value(step.operands[0], lane(i)));
      const Value folded = codegen::emit_elementwise(function, step.dtype, terms);
      for (BodyEmitter& half : halves_) half.provide(fold, folded, lane(i));
    }
  }
  // What belongs to neither half is stored with the last.
  const int pair = kernel.loop(Role::Reduced).variable;
  std::vector<Store> own = kernel.stores;
  std::erase_if(own, [&](const Store& store) { return !store.access.offset.depends_on(pair); });
  store_vectors(halves_[0], own);
  store_vectors(halves_[1], kernel.stores);
}

}  // namespace vitrify::cuda
