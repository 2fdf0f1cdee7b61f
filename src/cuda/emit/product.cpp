// Matmul, and convolution as an implicit GEMM: the two differ only in their left side's offset and
// guards. A *slice* is a few chunks of the depth, of all the operands. Shared memory holds a ring
// of them, each in a *stage*.
//
//   start copying the first slices
//   for each slice
//     wait for it, and for all warps to be done with an earlier one
//     start copying a later slice over that one; past the end, zeros
//     each warp multiplies its part
//     if it ends a group of the left side, scale the sums into float32 totals
//   the epilogue

#include "cuda/emit/decode.h"
#include "cuda/emit/epilogue.h"
#include "cuda/schedule/tiles.h"

namespace vitrify::cuda {
namespace {

using codegen::Value;
using codegen::Values;

class ProductEmitter {
 public:
  explicit ProductEmitter(const BodyEmitter& emitter)
      : builder_(emitter.builder()),
        kernel_(emitter.kernel()),
        tile_(kernel_.tile()),
        how_(kernel_.multiplication()),
        depth_(kernel_.loop(Role::Depth)),
        dtype_(kernel_.operands[0].dtype),
        layout_(lay_out_stage(tile_, how_, dtype_)),
        slice_length_(tile_.chunks * chunk_length(dtype_)),
        overlaps_(tile_.uses(MatrixInstruction::Kind::WarpGroup) && tile_.stages > 3 &&
                  !how_.is_packed() && how_.scale_group == 0),
        corner_(find_corner(emitter, builder_.block())),
        end_(corner_.batch.index(depth_.extent)) {
    const Value start = builder_.shared_memory(int64_t{tile_.stages} * layout_.bytes);
    const int words = tile_.rows / chunk_length(DType::I32);
    columns_ = {start, tile_.columns, tile_.chunks};
    rows_ = {start + layout_.rows_offset, tile_.rows, layout_.row_chunks};
    places_ = {start + layout_.places_offset, layout_.place_groups, words, layout_.words_pitch};
    factors_ = {start + layout_.factors_offset, layout_.factor_groups, words, layout_.words_pitch};
    std::tie(warp_row_, warp_column_) = warp_corner(builder_, tile_);
    plan_copies();
  }

  void run() {
    builder_.loop(builder_.number(0), builder_.number(lead()), 1, [&](const Value& slice) {
      fetch(builder_.to_index(slice) * slice_length_, slice * layout_.bytes);
    });
    // The sums, and then the stages to read and to fill.
    Values state = zeros(how_.scale_group > 0 ? DType::F32 : sum_dtype(dtype_, how_.element));
    const size_t count = state.size();
    state.insert(state.end(), {builder_.number(0), builder_.number(lead() * layout_.bytes)});
    if (how_.scale_group == 0) {
      state = builder_.loop(builder_.index(0), end_, slice_length_, state,
                            std::bind_front(&ProductEmitter::take_slice, this));
    } else {
      state = builder_.loop(builder_.index(0), end_, how_.scale_group, state,
                            std::bind_front(&ProductEmitter::take_group, this));
    }
    state.resize(count);
    if (overlaps_) state = builder_.wait_for_batches(state, 0);
    builder_.wait_for_copies(0);
    finish_tile(corner_, state);
  }

 private:
  /// How many slices ahead the copies are.
  int lead() const { return tile_.stages - (overlaps_ ? 2 : 1); }

  Values zeros(DType dtype) const {
    const Value zero = builder_.constant(Scalar::integer(dtype, 0));
    return Values(tile_.rows * tile_.columns / kernel_.threads,
                  zero);  // NOLINT(*-braced-init-list)
  }

  /// Row `i` of the block's left side, or of its right. A chunk of words has `count` of them.
  TileCopy::Source locate(Role role, Value i, const Value& step, int count = 1) const {
    const Loop& loop = kernel_.loop(role);
    const int length = role == Role::Row ? tile_.result_rows() : kernel_.block_columns();
    BodyEmitter own = corner_.batch;
    for (const Loop& pair : kernel_.loops_with(Role::Reduced)) {
      const Value half = role == Role::Row ? builder_.index(0) : unsigned_div(i, length);
      own = own.with(pair.variable, half);
      i = i - half * length;
    }
    i = i + (role == Role::Row ? corner_.row : corner_.column);
    if (divide_exactly(loop.extent, length)) return {own.with(loop.variable, i), step};
    // Sums past the edge are dropped. Repeating the last row for them costs no instruction in the
    // loop, but it does cost reading. Zeros would not do for places.
    const Value last = own.index(floor_div(loop.extent - 1, count) * count);
    if (count > 1 || provably_less_equal(length, loop.extent)) {
      return {own.with(loop.variable, codegen::min(i, last)), step};
    }
    return {own.with(loop.variable, i), step, i <= last};
  }

  void plan_copies() {
    auto operand = kernel_.operands.begin();
    const auto add = [&](const SharedTile& shape, const TileCopy::Locate& locate) {
      const std::span guards =
          std::span(kernel_.guards).first(copies_.empty() ? kernel_.guards.size() : 0);
      copies_.emplace_back(corner_.batch, *operand++, guards, depth_, shape, locate);
    };
    add(tile_.is_transposed ? columns_ : rows_, [&](const Value& row, const Value& chunk) {
      return locate(Role::Row, row, chunk * chunk_length(dtype_));
    });
    add(tile_.is_transposed ? rows_ : columns_, [&](const Value& row, const Value& chunk) {
      const Value along = chunk * chunk_length(kernel_.operands[1].dtype);
      if (!how_.is_packed()) return locate(Role::Column, row, along);
      TileCopy::Source source = locate(Role::Column, row, builder_.index(0));
      source.lead = along;
      return source;
    });
    const auto add_words = [&](const SharedTile& shape, int64_t group) {
      const int count = chunk_length(DType::I32);
      add(shape, [&](const Value& row, const Value& chunk) {
        return locate(Role::Column, chunk * count, row * group, count);
      });
    };
    if (how_.is_sparse) add_words(places_, Matmul::places_group);
    if (how_.factor_group > 0) add_words(factors_, how_.factor_group);
  }

  void fetch(const Value& first, const Value& stage) const {
    // A packed side has whole slices, and so have the operands after it.
    const bool is_whole = divide_exactly(depth_.extent, slice_length_).has_value();
    for (const TileCopy& copy : copies_) {
      copy.start(stage, first, end_, is_whole || (how_.is_packed() && &copy != copies_.data()));
    }
    builder_.commit_copies();
  }

  Values multiply_stage(const Value& stage, const Values& sums) const {
    const WarpRows rows{rows_.moved_by(stage), warp_row_, tile_.rows / tile_.warp_rows};
    const WarpRows columns{columns_.moved_by(stage), warp_column_,
                           tile_.columns / tile_.warp_columns};
    if (!how_.is_packed()) return multiply(tile_.instruction, rows, columns, sums);
    const PackedSlice slice{rows, places_.moved_by(stage), factors_.moved_by(stage)};
    return multiply(*tile_.instruction, decode_rows(*tile_.instruction, how_, slice), columns,
                    sums);
  }

  Values take_slice(const Value& first, Values state) const {
    const Value reading = state.end()[-2];
    const Value filling = state.back();
    state.resize(state.size() - 2);
    const bool is_asynchronous = tile_.uses(MatrixInstruction::Kind::WarpGroup);
    builder_.forbid_unrolling();
    builder_.wait_for_copies(lead() - 1);
    if (is_asynchronous) builder_.publish_copies();
    builder_.barrier();
    if (is_asynchronous) state = multiply_stage(reading, state);
    fetch(first + lead() * slice_length_, filling);
    state = is_asynchronous ? builder_.wait_for_batches(state, overlaps_ ? 1 : 0)
                            : multiply_stage(reading, state);
    const auto next = [&](const Value& stage) {
      return select(equal(stage, (tile_.stages - 1) * layout_.bytes), 0, stage + layout_.bytes);
    };
    state.insert(state.end(), {next(reading), overlaps_ ? next(filling) : reading});
    return state;
  }

  /// The row of the product to which a sum belongs, from this lane's first.
  int row_of(size_t sum) const {
    const auto fragment = static_cast<int>(sum / fragment_size);
    const int across = tile_.columns / tile_.warp_columns / fragment_columns;
    return tile_.is_transposed
               ? fragment % across * fragment_columns + static_cast<int>(sum % 2)
               : fragment / across * fragment_rows + static_cast<int>(sum / 2 % 2) * 8;
  }

  Values take_group(const Value& first, Values totals) const {
    Values state = zeros(DType::I32);
    const size_t count = state.size();
    // These loads have the whole group in which to arrive.
    const Value own = tile_.is_transposed ? warp_column_ + (builder_.lane() & 3) * 2
                                          : warp_row_ + (builder_.lane() >> 2);
    const Loop& rows = kernel_.loop(Role::Row);
    BodyEmitter group = corner_.batch.with(depth_.variable, first);
    for (const Loop& pair : kernel_.loops_with(Role::Reduced))
      group = group.with(pair.variable, builder_.index(0));
    std::map<int, Value> scales;
    for (size_t i = 0; i < count; ++i) {
      if (scales.contains(row_of(i))) continue;
      const Value row = corner_.row + builder_.to_index(own + row_of(i));
      scales[row_of(i)] = group.with(rows.variable, codegen::min(row, group.index(rows.extent - 1)))
                              .load(kernel_.operands.back());
    }
    state.insert(state.end(), totals.end() - 2, totals.end());
    state = builder_.loop(
        builder_.index(0), builder_.index(how_.scale_group), slice_length_, state,
        [&](const Value& within, const Values& now) { return take_slice(first + within, now); });
    for (size_t i = 0; i < count; ++i) {
      state[i] = mul_add(convert(state[i], DType::F32), scales[row_of(i)], totals[i]);
    }
    return state;
  }

  Builder& builder_;
  const ScheduledKernel& kernel_;
  const TileSchedule& tile_;
  Matmul how_;
  const Loop& depth_;
  DType dtype_;  ///< Of the left side.
  StageLayout layout_;
  int slice_length_;
  /// Whether a slice's products run on while the next one's start, and so keep its stage longer.
  bool overlaps_;
  Corner corner_;
  Value end_;
  // In the first stage.
  SharedTile columns_{};
  SharedTile rows_{};
  SharedTile places_{};
  SharedTile factors_{};
  Value warp_row_;
  Value warp_column_;
  std::vector<TileCopy> copies_;  ///< By operand.
};

}  // namespace

void emit_product(const BodyEmitter& emitter) { ProductEmitter(emitter).run(); }

}  // namespace vitrify::cuda
