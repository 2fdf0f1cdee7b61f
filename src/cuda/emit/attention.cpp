// Flash attention. A block takes a tile of queries, 16 for each warp, and the scores of one block
// of keys at a time, which never leave the registers.
//
//   start copying the queries, and the first keys and values
//   for each block of keys, up to the diagonal if it is causal
//     wait for it, and start copying the next
//     scores = queries * keys, then the body's adjustment and the masks
//     raise each query's running maximum; probabilities = exp(scores - maximum)
//     sums = sums * exp(old maximum - maximum) + probabilities * values
//   the epilogue, on sums / total of the probabilities

#include <array>
#include <limits>
#include <numbers>

#include "cuda/emit/tile.h"
#include "cuda/schedule/schedule.h"

namespace vitrify::cuda {
namespace {

using codegen::Value;
using codegen::Values;

constexpr double minus_infinity = -std::numeric_limits<double>::infinity();

/// Which of a lane's two queries an element of its fragments belongs to.
size_t row_of(size_t element) { return element / 2 % 2; }

class AttentionEmitter {
 public:
  explicit AttentionEmitter(const BodyEmitter& emitter)
      : builder_(emitter.builder()),
        kernel_(emitter.kernel()),
        form_(*kernel_.as<form::Attention>()),
        tile_(std::get<TileSchedule>(kernel_.schedule)),
        key_(kernel_.loop(Role::Key)),
        corner_(find_corner(emitter)),
        key_count_(corner_.batch.index(key_.extent)) {
    const DType dtype = kernel_.operands[0].dtype;
    const int chunks = head_chunks(dtype, kernel_.loop(Role::Depth).extent.constant_term());
    queries_ = {builder_.shared_memory(0), tile_.rows, chunks};
    keys_ = {queries_.start + queries_.bytes(), tile_.keys, chunks};
    values_ = {keys_.start + keys_.bytes(), tile_.keys, tile_.columns / chunk_length(dtype)};
    builder_.shared_memory(queries_.bytes() + 2 * stage_bytes());

    // Lanes past the last query repeat it.
    const Loop& query = kernel_.loop(Role::Row);
    const Value first =
        corner_.row + builder_.to_index(builder_.warp() * fragment_rows + (builder_.lane() >> 2));
    const Value last = corner_.batch.index(query.extent - 1);
    for (const int below : {0, 8}) {
      own_queries_.push_back(codegen::min(first + below, last));
      rows_.push_back(corner_.batch.with(query.variable, own_queries_.back()));
    }
  }

  void run() {
    const Loop& query = kernel_.loop(Role::Row);
    const Loop& depth = kernel_.loop(Role::Depth);
    const Value origin = builder_.index(0);
    const BodyEmitter& batch = corner_.batch;
    const TileCopy key_copy(batch, kernel_.operands[1], {}, key_, depth, key_, origin, keys_);
    const TileCopy value_copy(batch, kernel_.operands[2], {}, key_, kernel_.loop(Role::Column),
                              key_, corner_.column, values_);
    const Value end =
        form_.causal ? codegen::min(key_count_, corner_.row + tile_.rows) : key_count_;
    const auto fetch = [&](const Value& first) {
      builder_.when(first < end, [&] {
        key_copy.start(holding(keys_, first), first);
        value_copy.start(holding(values_, first), first);
      });
      builder_.commit_copies();
    };
    TileCopy(batch, kernel_.operands[0], {}, query, depth, query, origin, queries_)
        .start(queries_, corner_.row);
    fetch(origin);

    // The sums, then each query's total and its maximum.
    const size_t count = tile_.columns * fragment_rows / warp_size;
    Values state(count + 2, real(0));
    state.resize(count + 4, real(minus_infinity));
    state =
        builder_.loop(origin, end, tile_.keys, state, [&](const Value& first, const Values& now) {
          builder_.wait_for_copies(0);
          builder_.barrier();
          fetch(first + tile_.keys);
          return take_keys(first, now);
        });
    // With no key, the queries are still on their way.
    builder_.wait_for_copies(0);

    std::array<Value, 2> reciprocals;
    for (size_t row = 0; row < 2; ++row) {
      const Value total =
          fold_row(state[count + row], [](const Value& a, const Value& b) { return a + b; });
      reciprocals[row] =
          form_.zeros_if_blind ? select(equal(total, 0.0), 0.0, 1.0 / total) : 1.0 / total;
    }
    state.resize(count);
    for (size_t i = 0; i < count; ++i) state[i] = state[i] * reciprocals[row_of(i)];
    finish_tile(corner_, state);
  }

 private:
  Value real(double number) const { return builder_.constant(Scalar::real(DType::F32, number)); }

  int stage_bytes() const { return keys_.bytes() + values_.bytes(); }

  SharedTile holding(const SharedTile& side, const Value& first_key) const {
    return side.stage(unsigned_div(first_key, tile_.keys) & 1, stage_bytes());
  }

  /// Over the four lanes that share a query.
  Value fold_row(Value value,
                 const std::function<Value(const Value&, const Value&)>& combine) const {
    for (const int mask : {1, 2}) value = combine(value, builder_.shuffle_xor(value, mask));
    return value;
  }

  Value exp(const Value& x) const { return builder_.exp2(x * std::numbers::log2e); }

  Values find_scores(const Value& first) const {
    Values scores =
        multiply(builder_, kernel_, {queries_, builder_.warp() * fragment_rows, fragment_rows},
                 {holding(keys_, first), builder_.number(0), tile_.keys},
                 Values(tile_.keys * fragment_rows / warp_size, real(0)));
    const bool may_pass_end = !divide_exactly(key_.extent, tile_.keys);
    const Value own = first + builder_.to_index((builder_.lane() & 3) * 2);
    for (size_t i = 0; i < scores.size(); ++i) {
      const Value key = own + (i / fragment_size * fragment_columns + i % 2);
      BodyEmitter element = rows_[row_of(i)].with(
          key_.variable, may_pass_end ? codegen::min(key, key_count_ - 1) : key);
      element.provide(kernel_.find<instruction::Score>(), scores[i]);
      scores[i] = element.value(form_.score);
      if (may_pass_end) scores[i] = select(key < key_count_, scores[i], minus_infinity);
      if (form_.causal)
        scores[i] = select(key <= own_queries_[row_of(i)], scores[i], minus_infinity);
    }
    return scores;
  }

  Values take_keys(const Value& first, Values state) const {
    const size_t count = state.size() - 4;
    const std::span totals = std::span(state).subspan(count, 2);
    const std::span maxima = std::span(state).last(2);
    Values scores = find_scores(first);

    // A maximum passes over a NaN, which reaches the total through its own `exp`.
    std::array<Value, 2> shifts{maxima[0], maxima[1]};
    for (size_t i = 0; i < scores.size(); ++i)
      shifts[row_of(i)] = codegen::max(scores[i], shifts[row_of(i)]);
    std::array<Value, 2> decays;
    for (size_t row = 0; row < 2; ++row) {
      const Value most =
          fold_row(shifts[row], [](const Value& a, const Value& b) { return codegen::max(a, b); });
      shifts[row] = select(equal(most, minus_infinity), 0.0, most);
      decays[row] = exp(std::exchange(maxima[row], most) - shifts[row]);
      totals[row] = totals[row] * decays[row];
    }
    for (size_t i = 0; i < scores.size(); ++i) {
      scores[i] = exp(scores[i] - shifts[row_of(i)]);
      totals[row_of(i)] = totals[row_of(i)] + scores[i];
    }

    Values sums;
    for (size_t i = 0; i < count; ++i) sums.push_back(state[i] * decays[row_of(i)]);
    const SharedTile values = holding(values_, first);
    std::ranges::copy(kernel_.instruction() ? weigh_on_tensor_cores(scores, values, sums)
                                            : weigh_by_multiply_adds(scores, values, sums),
                      state.begin());
    return state;
  }

  /// Two fragments of probabilities are laid out just as one left side of the instruction.
  Values weigh_on_tensor_cores(const Values& weights, const SharedTile& values, Values sums) const {
    const MatrixInstruction& instruction = *kernel_.instruction();
    const Value lane = builder_.lane();
    auto weight = weights.begin();
    for (int key = 0; key < tile_.keys; key += 2 * fragment_columns) {
      Values left;
      for (; left.size() < fragment_size; weight += 2)
        left.push_back(builder_.pack_pair(instruction, weight[0], weight[1]));
      auto next = sums.begin();
      for (int chunk = 0; chunk < values.chunks; chunk += 2) {
        const Values right =
            builder_.load_matrices(values.at(lane & 15, lane >> 4, key, chunk), true);
        for (const size_t i : {0, 2}) {
          const Values before(next, next + fragment_size);
          next = std::ranges::copy(builder_.multiply_matrices(instruction, left,
                                                              {right[i], right[i + 1]}, before),
                                   next)
                     .out;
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
                  sums[j + e] = mul_add(own[row_of(e)], columns[e % 2], sums[j + e]);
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
  Corner corner_;
  Value key_count_;
  SharedTile queries_{};
  // The first of two stages of each.
  SharedTile keys_{};
  SharedTile values_{};
  // For each of this lane's two queries.
  Values own_queries_;
  std::vector<BodyEmitter> rows_;
};

}  // namespace

void emit_attention(const BodyEmitter& emitter) { AttentionEmitter(emitter).run(); }

}  // namespace vitrify::cuda
