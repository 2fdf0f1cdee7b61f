// Flash attention. A block takes a tile of queries, 16 or 32 for each warp, and the scores of one
// block of keys at a time, which never leave the registers.
//
//   start copying the queries, and the first keys and values
//   for each block of keys, up to the diagonal if it is causal
//     wait for it, and start copying the next
//     weights = the online softmax of queries * keys
//     sums = sums * decay + weights * values
//   the epilogue, on sums / total of the weights

#include <array>

#include "cuda/emit/epilogue.h"
#include "cuda/emit/softmax.h"
#include "cuda/schedule/attention_tiles.h"

namespace vitrify::cuda {
namespace {

using codegen::Value;
using codegen::Values;

/// A warp keeps its queries in registers if they take no more of them than this.
constexpr int most_query_registers = 32;
/// Where some keys are masked, only so many are left for the queries, the scores and the sums.
constexpr int most_fragment_registers_if_masked = 152;

class AttentionEmitter {
 public:
  explicit AttentionEmitter(const BodyEmitter& emitter)
      : builder_(emitter.builder()),
        kernel_(emitter.kernel()),
        tile_(kernel_.tile()),
        key_(kernel_.loop(Role::Key)),
        dtype_(kernel_.operands[0].dtype),
        height_(tile_.rows / tile_.warp_rows),
        corner_(find_corner(emitter, builder_.block())),
        softmax_(corner_, builder_.warp() * height_, height_) {
    const int chunks = head_chunks(dtype_, kernel_.loop(Role::Depth).extent.constant_term());
    const int value_chunks = tile_.columns / chunk_length(dtype_);
    queries_ = {builder_.shared_memory(0), tile_.rows, chunks, row_pitch(chunks)};
    keys_ = {queries_.start + queries_.bytes(), tile_.keys, chunks, row_pitch(chunks)};
    values_ = {keys_.start + keys_.bytes(), tile_.keys, value_chunks, row_pitch(value_chunks)};
    builder_.shared_memory(queries_.bytes() + 2 * stage_bytes());
  }

  void run() {
    const Loop& query = kernel_.loop(Role::Row);
    const Loop& depth = kernel_.loop(Role::Depth);
    const Value origin = builder_.index(0);
    const Loop columns{kernel_.loop(Role::Column).variable, softmax_.value_columns(), Role::Column};
    const TileCopy key_copy = plan_copy(1, key_, depth, origin, keys_);
    const TileCopy value_copy = plan_copy(2, key_, columns, corner_.column, values_);
    const Value end = softmax_.end();
    const auto fetch = [&](const Value& first) {
      for (const TileCopy* copy : {&key_copy, &value_copy}) {
        copy->start(stage_of(first), first, end, softmax_.has_whole_blocks());
      }
      builder_.commit_copies();
    };
    plan_copy(0, query, depth, origin, queries_)
        .start(builder_.number(0), corner_.row, corner_.batch.index(query.extent), false);
    builder_.commit_copies();
    fetch(origin);
    hold_queries();

    // The sums, then the statistics.
    const size_t count = tile_.sums();
    const auto statistics = [&](const Values& all) {
      return part_of(all, count, all.size() - count);
    };
    Values state = softmax_.first_statistics();
    state.insert(state.begin(), count, zero());
    state =
        builder_.loop(origin, end, tile_.keys, state, [&](const Value& first, const Values& now) {
          builder_.forbid_unrolling();
          builder_.wait_for_copies(0);
          builder_.barrier();
          fetch(first + tile_.keys);
          return take_keys(first, part_of(now, 0, count), statistics(now));
        });
    builder_.wait_for_copies(0);
    finish_tile(corner_, softmax_.result(part_of(state, 0, count), statistics(state)));
  }

 private:
  Value zero() const { return builder_.constant(Scalar::real(DType::F32, 0)); }
  int stage_bytes() const { return keys_.bytes() + values_.bytes(); }

  Value stage_of(const Value& first_key) const {
    return convert(unsigned_div(first_key, tile_.keys) & 1, DType::I32) * stage_bytes();
  }

  /// Of tiles whose rows lie along `moving`, and whose chunks lie along `across` from `first` on.
  TileCopy plan_copy(int operand, const Loop& moving, const Loop& across, const Value& first,
                     const SharedTile& shape) const {
    const int length = chunk_length(dtype_);
    const bool is_whole = divide_exactly(across.extent, shape.chunks * length) &&
                          !(softmax_.is_part() && across.role == Role::Column);
    return {corner_.batch,
            kernel_.operands[operand],
            {},
            moving,
            shape,
            [&](const Value& row, const Value& chunk) {
              const Value position = first + chunk * length;
              BodyEmitter own = corner_.batch.with(across.variable, position);
              const Value is_valid = is_whole ? Value() : position < own.index(across.extent);
              return TileCopy::Source{own, row, is_valid};
            }};
  }

  WarpRows warps_queries() const { return {queries_, builder_.warp() * height_, height_}; }

  void hold_queries() {
    const int registers = height_ * queries_.chunks / 8;
    if (tile_.instruction == nullptr || registers > most_query_registers) return;
    const int all = registers + tile_.keys * height_ / warp_size + tile_.sums();
    if (!softmax_.has_whole_blocks() && all > most_fragment_registers_if_masked) return;
    builder_.wait_for_copies(1);
    builder_.barrier();
    const RowRegisters load = load_rows(*tile_.instruction, warps_queries());
    for (int step = 0; step < queries_.chunks / 2; ++step) held_queries_.push_back(load(step));
  }

  Values multiply_keys(const Value& first) const {
    const WarpRows keys{keys_.moved_by(stage_of(first)), builder_.number(0), tile_.keys};
    const Values zeros(tile_.keys * height_ / warp_size, zero());
    if (held_queries_.empty()) return multiply(tile_.instruction, warps_queries(), keys, zeros);
    return multiply(*tile_.instruction, [&](int step) { return held_queries_[step]; }, keys, zeros);
  }

  Values take_keys(const Value& first, Values sums, const Values& statistics) const {
    const OnlineSoftmax::Block block = softmax_.take(first, multiply_keys(first), statistics);
    const SharedTile values = values_.moved_by(stage_of(first));
    sums = softmax_.scaled(sums, block.decays);
    sums = tile_.instruction ? weigh_on_tensor_cores(block.weights, values, sums)
                             : weigh_by_multiply_adds(block.weights, values, sums);
    sums.insert(sums.end(), block.statistics.begin(), block.statistics.end());
    return sums;
  }

  Values weigh_on_tensor_cores(const Values& weights, const SharedTile& values, Values sums) const {
    const MatrixInstruction& instruction = *tile_.instruction;
    const Value lane = builder_.lane();
    const int bands = height_ / fragment_rows;
    for (int key = 0; key < tile_.keys; key += 2 * fragment_columns) {
      std::vector<Values> lefts;
      for (int band = 0; band < bands; ++band) {
        lefts.push_back(pack_weights(
            instruction.element,
            part_of(weights, (band * tile_.keys + key) / 2, size_t{2} * fragment_size)));
      }
      for (int chunk = 0; chunk < values.chunks; chunk += 2) {
        const Values right =
            builder_.load_matrices(values.at(lane & 15, lane >> 4, key, chunk), true);
        for (int band = 0; band < bands; ++band) {
          for (const int second : {0, 1}) {
            const int first = (band * values.chunks + chunk + second) * fragment_size;
            std::ranges::copy(builder_.multiply_matrices(instruction, lefts[band],
                                                         part_of(right, size_t{2} * second, 2),
                                                         part_of(sums, first, fragment_size)),
                              sums.begin() + first);
          }
        }
      }
    }
    return sums;
  }

  /// The four lanes that share a query lend each other their probabilities in turn.
  Values weigh_by_multiply_adds(const Values& weights, const SharedTile& values,
                                const Values& start) const {
    const Value lane = builder_.lane();
    return builder_.loop(
        builder_.number(0), builder_.number(4), 1, start, [&](const Value& lender, Values sums) {
          const Value source = (lane & ~3) + lender;
          for (size_t i = 0; i < weights.size(); i += fragment_size) {
            for (const size_t second : {0, 1}) {
              const std::array own{builder_.shuffle_from(weights[i + second], source),
                                   builder_.shuffle_from(weights[i + second + 2], source)};
              for (size_t j = 0; j < sums.size(); j += fragment_size) {
                SharedAddress pair =
                    values.at(lender * 2 + second, (lane >> 1) & 1,
                              static_cast<int>(i / fragment_size) * fragment_columns,
                              static_cast<int>(j / fragment_size) * 2);
                pair.base = pair.base + (lane & 1) * 8;
                const Values columns = builder_.load_shared(pair, DType::F32, 2);
                for (size_t e = 0; e < fragment_size; ++e)
                  sums[j + e] = mul_add(own[e / 2], columns[e % 2], sums[j + e]);
              }
            }
          }
          return sums;
        });
  }

  Builder& builder_;
  const ScheduledKernel& kernel_;
  const TileSchedule& tile_;
  const Loop& key_;
  DType dtype_;
  int height_;  ///< A warp's queries.
  Corner corner_;
  OnlineSoftmax softmax_;
  SharedTile queries_{};
  // The first of two stages of each.
  SharedTile keys_{};
  SharedTile values_{};
  std::vector<std::vector<Values>> held_queries_;  ///< By step.
};

}  // namespace

void emit_attention(const BodyEmitter& emitter) { AttentionEmitter(emitter).run(); }

}  // namespace vitrify::cuda
