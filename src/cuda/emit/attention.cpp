// Flash attention. A block takes a tile of queries, 16 or 32 for each warp, and the scores of one
// block of keys at a time, which never leave the registers.
//
//   start copying the queries, and the first keys and values
//   for each block of keys, up to the diagonal if it is causal
//     wait for it, and start copying the next
//     scores = queries * keys, then the body's adjustment, and the masks where they hide any
//     raise each query's running maximum; probabilities = exp(scores - maximum)
//     sums = sums * exp(old maximum - maximum) + probabilities * values
//   the epilogue, on sums / total of the probabilities
//
// A kernel with a guard takes one part of the keys. It gives its sums as they are, and after them
// their maximum and their total.

#include <array>
#include <limits>
#include <numbers>

#include "cuda/emit/microkernel.h"
#include "cuda/schedule/tiles.h"

namespace vitrify::cuda {
namespace {

using codegen::Value;
using codegen::Values;

constexpr double minus_infinity = -std::numeric_limits<double>::infinity();
/// A warp keeps its queries in registers if they take no more of them than this.
constexpr int most_query_registers = 32;

/// Which of a lane's queries an element belongs to, among fragments that span `columns`.
size_t query_of(size_t element, int columns) {
  return element / (columns * fragment_size / fragment_columns) * 2 + element / 2 % 2;
}

class AttentionEmitter {
 public:
  explicit AttentionEmitter(const BodyEmitter& emitter)
      : builder_(emitter.builder()),
        kernel_(emitter.kernel()),
        form_(*kernel_.as<form::Attention>()),
        tile_(kernel_.tile()),
        key_(kernel_.loop(Role::Key)),
        dtype_(kernel_.operands[0].dtype),
        height_(tile_.rows / tile_.warp_rows),
        corner_(find_corner(emitter)),
        key_count_(corner_.batch.index(key_.extent)),
        late_scale_(find_late_scale()) {
    const int chunks = head_chunks(dtype_, kernel_.loop(Role::Depth).extent.constant_term());
    const int value_chunks = tile_.columns / chunk_length(dtype_);
    queries_ = {builder_.shared_memory(0), tile_.rows, chunks, row_pitch(chunks)};
    keys_ = {queries_.start + queries_.bytes(), tile_.keys, chunks, row_pitch(chunks)};
    values_ = {keys_.start + keys_.bytes(), tile_.keys, value_chunks, row_pitch(value_chunks)};
    builder_.shared_memory(queries_.bytes() + 2 * stage_bytes());
    for (const auto& [index, bound] : kernel_.guards) {
      key_count_ =
          codegen::min(key_count_, corner_.batch.index(bound - index.substitute(key_.variable, 0)));
    }

    // Lanes past the last query repeat it.
    const Loop& query = kernel_.loop(Role::Row);
    const Value first =
        corner_.row + builder_.to_index(builder_.warp() * height_ + (builder_.lane() >> 2));
    const Value last = corner_.batch.index(query.extent - 1);
    for (int below = 0; below < height_; below += 8) {
      own_queries_.push_back(codegen::min(first + below, last));
      rows_.push_back(corner_.batch.with(query.variable, own_queries_.back()));
    }
  }

  void run() {
    const Loop& query = kernel_.loop(Role::Row);
    const Loop& depth = kernel_.loop(Role::Depth);
    const Value origin = builder_.index(0);
    const Loop columns{kernel_.loop(Role::Column).variable, value_columns(), Role::Column};
    const TileCopy key_copy = plan_copy(1, key_, depth, origin, keys_);
    const TileCopy value_copy = plan_copy(2, key_, columns, corner_.column, values_);
    const Value end =
        form_.causal ? codegen::min(key_count_, corner_.row + tile_.rows) : key_count_;
    const auto fetch = [&](const Value& first) {
      for (const TileCopy* copy : {&key_copy, &value_copy}) {
        copy->start(stage_of(first), first, end, !may_pass_end() && !form_.causal);
      }
      builder_.commit_copies();
    };
    plan_copy(0, query, depth, origin, queries_)
        .start(builder_.number(0), corner_.row, corner_.batch.index(query.extent), false);
    builder_.commit_copies();
    fetch(origin);
    hold_queries();

    // The sums, then each query's total, then its maximum.
    const size_t count = tile_.columns * height_ / warp_size;
    Values state(count + rows_.size(), real(0));
    state.resize(count + 2 * rows_.size(), real(minus_infinity));
    state =
        builder_.loop(origin, end, tile_.keys, state, [&](const Value& first, const Values& now) {
          builder_.forbid_unrolling();
          builder_.wait_for_copies(0);
          builder_.barrier();
          fetch(first + tile_.keys);
          return take_keys(first, now);
        });
    builder_.wait_for_copies(0);

    Values totals = part_of(state, count, rows_.size());
    for (Value& total : totals)
      total = fold_row(total, [](const Value& a, const Value& b) { return a + b; });
    const Values sums = part_of(state, 0, count);
    const Values maxima = part_of(state, count + rows_.size(), rows_.size());
    finish_tile(corner_,
                is_part() ? with_statistics(sums, maxima, totals) : normalized(sums, totals));
  }

 private:
  Value real(double number) const { return builder_.constant(Scalar::real(DType::F32, number)); }
  bool is_part() const { return !kernel_.guards.empty(); }
  bool may_pass_end() const { return is_part() || !divide_exactly(key_.extent, tile_.keys); }
  Extent value_columns() const {
    return kernel_.loop(Role::Column).extent - (is_part() ? Attention::statistics : 0);
  }
  int stage_bytes() const { return keys_.bytes() + values_.bytes(); }

  Value stage_of(const Value& first_key) const {
    return convert(unsigned_div(first_key, tile_.keys) & 1, DType::I32) * stage_bytes();
  }

  /// A scale that is all of the body's adjustment, and keeps the scores' order, can wait for the
  /// multiplication that `exp` makes anyway.
  std::optional<double> find_late_scale() const {
    if (form_.bias >= 0 || tile_.instruction == nullptr) return std::nullopt;
    const Instruction& factor = kernel_.body[kernel_.body[form_.score].operands[1]];
    const double scale = factor.as<instruction::Constant>()->value.as_real();
    return scale > 0 && scale <= 1 ? std::optional(scale) : std::nullopt;
  }

  /// Of tiles whose rows lie along `moving`, and whose chunks lie along `across` from `first` on.
  TileCopy plan_copy(int operand, const Loop& moving, const Loop& across, const Value& first,
                     const SharedTile& shape) const {
    const int length = chunk_length(dtype_);
    const bool is_whole = divide_exactly(across.extent, shape.chunks * length) &&
                          !(is_part() && across.role == Role::Column);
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
    if (tile_.instruction == nullptr || height_ * queries_.chunks / 8 > most_query_registers)
      return;
    builder_.wait_for_copies(1);
    builder_.barrier();
    const RowRegisters load = load_rows(*tile_.instruction, warps_queries());
    for (int step = 0; step < queries_.chunks / 2; ++step) held_queries_.push_back(load(step));
  }

  /// Over the four lanes that share a query.
  Value fold_row(Value value,
                 const std::function<Value(const Value&, const Value&)>& combine) const {
    for (const int mask : {1, 2}) value = combine(value, builder_.shuffle_xor(value, mask));
    return value;
  }

  Value exp(const Value& x) const {
    return builder_.exp2(x * (late_scale_.value_or(1) * std::numbers::log2e));
  }

  Value key_of(size_t element, const Value& first) const {
    const size_t fragment = element / fragment_size % (tile_.keys / fragment_columns);
    return first + builder_.to_index((builder_.lane() & 3) * 2) +
           (fragment * fragment_columns + element % 2);
  }

  Values find_scores(const Value& first) const {
    const WarpRows keys{keys_.moved_by(stage_of(first)), builder_.number(0), tile_.keys};
    Values scores(tile_.keys * height_ / warp_size, real(0));
    scores =
        held_queries_.empty()
            ? multiply(tile_.instruction, warps_queries(), keys, scores)
            : multiply(
                  *tile_.instruction, [&](int step) { return held_queries_[step]; }, keys, scores);
    for (size_t i = 0; !late_scale_ && i < scores.size(); ++i) {
      const Value key = key_of(i, first);
      BodyEmitter element = rows_[query_of(i, tile_.keys)].with(
          key_.variable, may_pass_end() ? codegen::min(key, key_count_ - 1) : key);
      element.provide(kernel_.find<instruction::Score>(), scores[i]);
      scores[i] = element.value(form_.score);
    }
    if (!may_pass_end() && !form_.causal) return scores;
    const Value seen_by_all = form_.causal ? codegen::min(key_count_, corner_.row + 1) : key_count_;
    const auto masked = [&] {
      Values own = scores;
      for (size_t i = 0; i < own.size(); ++i) {
        const Value limit =
            form_.causal ? codegen::min(key_count_, own_queries_[query_of(i, tile_.keys)] + 1)
                         : key_count_;
        own[i] = select(key_of(i, first) < limit, own[i], minus_infinity);
      }
      return own;
    };
    return builder_.branch(first + tile_.keys > seen_by_all, masked, [&] { return scores; });
  }

  Values take_keys(const Value& first, Values state) const {
    const size_t count = state.size() - 2 * rows_.size();
    const std::span totals = std::span(state).subspan(count, rows_.size());
    const std::span maxima = std::span(state).last(rows_.size());
    Values scores = find_scores(first);

    // A maximum passes over a NaN, which reaches the total through its own `exp`.
    Values shifts(maxima.begin(), maxima.end());
    for (size_t i = 0; i < scores.size(); ++i) {
      Value& shift = shifts[query_of(i, tile_.keys)];
      shift = builder_.larger(scores[i], shift);
    }
    Values decays;
    for (size_t row = 0; row < rows_.size(); ++row) {
      const Value most = fold_row(shifts[row], std::bind_front(&Builder::larger, &builder_));
      shifts[row] = select(equal(most, minus_infinity), 0.0, most);
      decays.push_back(exp(std::exchange(maxima[row], most) - shifts[row]));
      totals[row] = totals[row] * decays[row];
    }
    for (size_t i = 0; i < scores.size(); ++i) {
      const size_t row = query_of(i, tile_.keys);
      scores[i] = exp(scores[i] - shifts[row]);
      totals[row] = totals[row] + scores[i];
    }

    Values sums;
    for (size_t i = 0; i < count; ++i)
      sums.push_back(state[i] * decays[query_of(i, tile_.columns)]);
    const SharedTile values = values_.moved_by(stage_of(first));
    std::ranges::copy(tile_.instruction ? weigh_on_tensor_cores(scores, values, sums)
                                        : weigh_by_multiply_adds(scores, values, sums),
                      state.begin());
    return state;
  }

  Values normalized(Values sums, Values totals) const {
    for (Value& total : totals) {
      total = form_.zeros_if_blind ? select(equal(total, 0.0), 0.0, 1.0 / total) : 1.0 / total;
    }
    for (size_t i = 0; i < sums.size(); ++i) sums[i] = sums[i] * totals[query_of(i, tile_.columns)];
    return sums;
  }

  Values with_statistics(Values sums, const Values& maxima, const Values& totals) const {
    for (size_t i = 0; i < sums.size(); ++i) {
      const size_t row = query_of(i, tile_.columns);
      const Value column = corner_.column + i / fragment_size % (tile_.columns / fragment_columns) *
                                                fragment_columns;
      sums[i] = select(column < value_columns().constant_term(), sums[i],
                       i % 2 == 0 ? maxima[row] * late_scale_.value_or(1) : totals[row]);
    }
    return sums;
  }

  /// Two fragments of probabilities are laid out just as one left side of the instruction.
  Values weigh_on_tensor_cores(const Values& weights, const SharedTile& values, Values sums) const {
    const MatrixInstruction& instruction = *tile_.instruction;
    const Value lane = builder_.lane();
    const int bands = height_ / fragment_rows;
    for (int key = 0; key < tile_.keys; key += 2 * fragment_columns) {
      std::vector<Values> lefts(bands);
      for (int band = 0; band < bands; ++band) {
        auto weight = weights.begin() + (band * tile_.keys + key) / 2;
        for (; lefts[band].size() < fragment_size; weight += 2)
          lefts[band].push_back(builder_.pack_pair(instruction.element, weight[0], weight[1]));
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
  const form::Attention& form_;
  const TileSchedule& tile_;
  const Loop& key_;
  DType dtype_;
  int height_;  ///< A warp's queries.
  Corner corner_;
  Value key_count_;
  std::optional<double> late_scale_;
  SharedTile queries_{};
  // The first of two stages of each.
  SharedTile keys_{};
  SharedTile values_{};
  std::vector<std::vector<Values>> held_queries_;  ///< By step.
  // For each of this lane's queries.
  Values own_queries_;
  std::vector<BodyEmitter> rows_;
};

}  // namespace

void emit_attention(const BodyEmitter& emitter) { AttentionEmitter(emitter).run(); }

}  // namespace vitrify::cuda
