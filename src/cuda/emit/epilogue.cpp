// A block's sums pass through shared memory, so that each thread gets a vector of one row, and the
// body is emitted once.

#include "codegen/elementwise.h"
#include "cuda/emit/microkernel.h"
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
        load_vectors(strip, loads_of_columns(strip));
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
  /// The loads that are the same for every row.
  std::vector<int> loads_of_columns(const BodyEmitter& strip) const {
    std::vector<int> loads;
    for (int position = 0; position < std::ssize(kernel_.body); ++position) {
      const Instruction& step = kernel_.body[position];
      const auto is_steady = [&](const Loop& loop) {
        return loop.role == Role::Parallel || loop.role == Role::Column ||
               !strip.depends_on(position, loop.variable);
      };
      if (step.as<instruction::Load>() && step.operands.empty() &&
          std::ranges::all_of(kernel_.loops, is_steady)) {
        loads.push_back(position);
      }
    }
    return loads;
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

  codegen::Shift lane(int64_t number) const { return {{kernel_.vector_variable, number}}; }

  void provide_sums(BodyEmitter& element, const Value& address, int more_columns) const {
    const int count = std::min(kernel_.width, chunk_length(dtype_));
    const int result = kernel_.find<instruction::Result>();
    for (int next = 0; result >= 0 && next < kernel_.width;) {
      const SharedAddress from{address, offset_of(more_columns + next)};
      for (const Value& sum : builder_.load_shared(from, dtype_, count)) {
        element.provide(result, sum, lane(next++));
      }
    }
  }

  /// The halves of a gated pair lie side by side in the tile. What belongs to neither is stored
  /// with the last.
  void finish(BodyEmitter element, const Value& address) const {
    if (kernel_.loops_with(Role::Reduced).empty()) {
      provide_sums(element, address, 0);
      return store_vectors(element, kernel_.stores);
    }
    const int pair = kernel_.loop(Role::Reduced).variable;
    std::vector<BodyEmitter> halves;
    for (const int half : {0, 1}) {
      provide_sums(halves.emplace_back(element.with(pair, builder_.index(half))), address,
                   half * kernel_.block_columns());
    }
    if (const int fold = kernel_.find<instruction::Reduce>(); fold >= 0) {
      const Instruction& step = kernel_.body[fold];
      const ElementOp function = step.as<instruction::Reduce>()->function;
      for (BodyEmitter& half : halves) load_vectors(half, step.operands);
      for (int i = 0; i < kernel_.width; ++i) {
        Values terms;
        for (BodyEmitter& half : halves) terms.push_back(half.value(step.operands[0], lane(i)));
        const Value folded = codegen::emit_elementwise(function, step.dtype, terms);
        for (BodyEmitter& half : halves) half.provide(fold, folded, lane(i));
      }
    }
    std::vector<Store> own = kernel_.stores;
    std::erase_if(own, [&](const Store& store) { return !store.access.offset.depends_on(pair); });
    store_vectors(halves[0], own);
    store_vectors(halves[1], kernel_.stores);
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

}  // namespace vitrify::cuda
