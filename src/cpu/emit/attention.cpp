// Flash attention, transposed: a task takes one *panel* of queries, a query in each lane.
//
// So keys and values are the rows of a register tile, read in place with any strides; only the
// queries are packed. The softmax runs down the lanes, with no work across them, and its
// probabilities are already the panel of the second product. Scores exist for one block of keys.
//
//   pack the queries
//   for each block of keys that the bias does not hide
//     scores = keys * queries, then the body's adjustment and the causal mask
//     raise each query's running maximum; probabilities = exp(scores - maximum)
//     sums = sums * exp(old maximum - maximum) + values * probabilities
//   for each query, run the body on sums / total of its probabilities, and store
//
// For operands of bfloat16 or int8, the products are those of attention_dots.h.

#include <limits>

#include "codegen/arithmetic.h"
#include "codegen/math.h"
#include "cpu/emit/amx.h"
#include "cpu/emit/attention_dots.h"
#include "cpu/emit/templates.h"

namespace vitrify::cpu {
namespace {

using codegen::Pointer;
using codegen::Value;
using codegen::Values;

constexpr double minus_infinity = -std::numeric_limits<double>::infinity();
/// Beside a score above this, a key with a hiding bias has no weight.
constexpr double visible_score = -1e20;

class AttentionEmitter {
 public:
  AttentionEmitter(BodyEmitter& emitter, const TileShape& shape)
      : builder_(emitter.builder()),
        kernel_(emitter.kernel()),
        form_(*kernel_.as<form::Attention>()),
        dtype_(kernel_.tile_dtype()),
        height_(shape.height),
        vectors_(shape.vectors),
        lanes_(builder_.target().tile_lanes(dtype_)),
        width_(int64_t{vectors_} * lanes_),
        query_(kernel_.loop(Role::Row)),
        key_(kernel_.loop(Role::Key)),
        depth_(kernel_.loop(Role::Depth)),
        column_(kernel_.loop(Role::Column)),
        packs_bias_(form_.bias >= 0 && emitter.depends_on(form_.bias, query_.variable)),
        scores_(reserve(emitter, key_.chunk)),
        biases_(reserve(emitter, packs_bias_ ? key_.chunk : 0)),
        queries_(reserve(emitter, whole_vectors(depth_.extent))),
        sums_(reserve(emitter, whole_vectors(column_.extent) + height_)),
        results_(reserve(emitter, whole_vectors(column_.extent))) {
    if (AttentionDots::packing_of(kernel_, builder_.target())) dots_.emplace(emitter, shape);
  }

  void run(BodyEmitter emitter, const Value& panel) {
    const int full_width = builder_.target().panel_width(dtype_);
    const Value first = panel * full_width;
    panel_ = {first, codegen::min(first + width_, emitter.index(query_.extent))};
    // Lanes past the last query repeat it.
    for (int64_t v = 0; v < vectors_; ++v) {
      query_lanes_.push_back(
          codegen::min(first + v * lanes_ + builder_.iota(lanes_), panel_.end - 1));
    }
    const ScheduledLoop depth = dots_ ? dots_->query_words() : depth_;
    pack(emitter, depth, {builder_.index(0), emitter.index(depth.extent)}, queries_,
         [&](BodyEmitter& row) {
           return dots_ ? dots_->load_query(row) : row.load(kernel_.operands[0]);
         });
    builder_.loop(
        builder_.index(0), emitter.index(column_.extent), height_, [&](const Value& column) {
          store_sums(sums_ + column * width_, zero_sums(builder_, dtype_, height_ * vectors_));
        });

    Value keys = emitter.index(key_.extent);
    // Whole panels are whole trips of the loop over keys, as `iterate` requires.
    if (form_.causal) keys = codegen::min(keys, first + full_width);
    Values state(vectors_, builder_.constant(Scalar::real(dtype_, minus_infinity), lanes_));
    state.resize(2 * state.size(), builder_.constant(Scalar::real(dtype_, 0), lanes_));
    state = builder_.loop(
        builder_.index(0), keys, key_.chunk, state, [&](const Value& begin, const Values& now) {
          const Interval block{begin, codegen::min(begin + key_.chunk, keys)};
          if (form_.bias < 0) return run_block(emitter, block, now);
          return builder_.branch(
              has_visible_key(emitter, block, now), [&] { return run_block(emitter, block, now); },
              [&] { return now; });
        });
    Values reciprocals;
    for (int v = 0; v < vectors_; ++v) {
      const Value& total = state[vectors_ + v];
      reciprocals.push_back(form_.zeros_if_blind ? select(equal(total, 0.0), 0.0, 1.0 / total)
                                                 : 1.0 / total);
    }
    unpack_results(emitter, reciprocals);
    run_epilogue(emitter);
  }

  Extent scratch_bytes() const { return reserved_ * size_in_bytes(dtype_); }

 private:
  /// Scratch memory for `rows` rows of a panel.
  Pointer reserve(BodyEmitter& emitter, const Extent& rows) {
    const Pointer start = builder_.scratch(dtype_, 0) + emitter.index(reserved_);
    reserved_ += rows * width_;
    return start;
  }

  Extent whole_vectors(const Extent& length) const { return ceil_div(length, lanes_) * lanes_; }

  /// Makes a row of a panel for each step of `along`, from each query's vectors along that loop.
  void pack(const BodyEmitter& emitter, ScheduledLoop along, const Interval& steps,
            const Pointer& to, const std::function<Value(BodyEmitter&)>& read) const {
    along.vectorized = true;
    along.unroll = 1;
    builder_.loop(builder_.index(0), builder_.index(width_), lanes_, [&](const Value& lane) {
      BodyEmitter strip = emitter;
      iterate(strip, along, steps, lanes_, {},
              [&](BodyEmitter& inner, const auto& /*one*/, const Values& none) {
                Values square;
                for (int i = 0; i < lanes_; ++i) {
                  BodyEmitter row = inner.with(
                      query_.variable, codegen::min(panel_.begin + lane + i, panel_.end - 1));
                  square.push_back(splat(read(row), lanes_));
                }
                const Pointer first =
                    to + ((inner.variable(along.variable) - steps.begin) * width_ + lane);
                for (int64_t i = 0; const Value& vector : transpose(square))
                  builder_.store(first + width_ * i++, vector);
                return none;
              });
    });
  }

  Value packed_bias(const Interval& keys, const Value& key, int64_t vector) const {
    return builder_.load(biases_ + (key - keys.begin) * width_ + vector * lanes_, lanes_);
  }

  /// Whether any query may give weight to one of `keys`. Leaves their biases packed.
  Value has_visible_key(const BodyEmitter& emitter, const Interval& keys,
                        const Values& maxima) const {
    if (packs_bias_)
      pack(emitter, key_, keys, biases_, [&](BodyEmitter& row) { return row.value(form_.bias); });
    const Value lowest = builder_.constant(Scalar::real(dtype_, minus_infinity), lanes_);
    Values limits;
    for (int v = 0; v < vectors_; ++v)
      limits.push_back(select(maxima[v] > visible_score, op::Attention::hiding_bias, lowest));
    const Value none = builder_.constant(Scalar::integer(DType::Bool, 0), lanes_);
    return any(builder_.loop(keys.begin, keys.end, 1, {none}, [&](const Value& key, Values seen) {
      BodyEmitter step = emitter.with(key_.variable, key);
      for (int v = 0; v < vectors_; ++v) {
        const Value bias = packs_bias_ ? packed_bias(keys, key, v) : step.value(form_.bias);
        seen[0] = seen[0] | ~(bias <= limits[v]);
      }
      return seen;
    })[0]);
  }

  /// What to subtract from scores that have these maxima.
  static Values shifts_for(Values maxima) {
    for (Value& most : maxima) most = select(equal(most, minus_infinity), 0.0, most);
    return maxima;
  }

  static Values exp_of_differences(Values values, const Values& shifts) {
    for (size_t v = 0; v < values.size(); ++v) {
      values[v] = codegen::exp_of_nonpositive(values[v] - shifts[v]);
    }
    return values;
  }

  /// `state` holds each query's running maximum, then its total.
  Values run_block(BodyEmitter emitter, const Interval& keys, Values state) const {
    const Pointer scores = scores_ + keys.begin * -width_;
    if (dots_) {
      dots_->multiply_keys(emitter, keys, queries_, scores);
    } else {
      multiply_keys(emitter, keys, scores);
    }
    const Values own = adjust_scores(emitter, keys, scores);
    const Values before(state.begin(), state.begin() + vectors_);
    for (int v = 0; v < vectors_; ++v) state[v] = codegen::max(own[v], before[v]);
    const Values shifts = shifts_for({state.begin(), state.begin() + vectors_});
    const Values decays = exp_of_differences(before, shifts);

    Values totals;
    if (dots_) {
      const Values gains = exp_of_differences(own, shifts);
      totals = dots_->weigh(keys, scores, shifts_for(own));
      dots_->multiply_values(emitter, keys, scores, decays, gains, sums_);
      for (int v = 0; v < vectors_; ++v) totals[v] = totals[v] * gains[v];
    } else {
      totals = weigh(keys, scores, shifts);
      multiply_values(emitter, keys, scores, decays);
    }
    for (int v = 0; v < vectors_; ++v) {
      state[vectors_ + v] = mul_add(state[vectors_ + v], decays[v], totals[v]);
    }
    return state;
  }

  /// Replaces the scores by their probabilities, and gives the totals of those.
  Values weigh(const Interval& keys, const Pointer& scores, const Values& shifts) const {
    return builder_.loop(keys.begin, keys.end, 1, zero_sums(builder_, dtype_, vectors_),
                         [&](const Value& key, Values totals) {
                           const Values row = exp_of_differences(
                               load_sums(scores + key * width_, vectors_), shifts);
                           store_sums(scores + key * width_, row);
                           for (int v = 0; v < vectors_; ++v) totals[v] = totals[v] + row[v];
                           return totals;
                         });
  }

  void multiply_keys(BodyEmitter& emitter, const Interval& keys, const Pointer& scores) const {
    const Access& matrix = kernel_.operands[1];
    const Extent step = terms_with(matrix.offset, {depth_.variable});
    const Interval depth{builder_.index(0), emitter.index(depth_.extent)};
    builder_.loop(keys.begin, keys.end, height_, [&](const Value& key) {
      BodyEmitter inner = emitter;
      const Microkernel tile{row_addresses(inner, matrix, step, key_, key, keys.end - 1, height_),
                             step,
                             {{queries_, depth_.index() * width_}},
                             {&depth_, 1},
                             depth};
      store_sums(scores + key * width_,
                 multiply(inner, tile, zero_sums(builder_, dtype_, height_ * vectors_)));
    });
  }

  /// Gives their maxima, which pass over a NaN, which reaches the total through its own `exp`.
  Values adjust_scores(const BodyEmitter& emitter, const Interval& keys,
                       const Pointer& scores) const {
    const Values lowest(vectors_, builder_.constant(Scalar::real(dtype_, minus_infinity), lanes_));
    return builder_.loop(keys.begin, keys.end, 1, lowest, [&](const Value& key, Values now) {
      const BodyEmitter step = emitter.with(key_.variable, key);
      Values row = load_sums(scores + key * width_, vectors_);
      for (int v = 0; v < vectors_; ++v) {
        BodyEmitter element = step.with(query_.variable, query_lanes_[v]);
        element.provide(kernel_.find<instruction::Score>(), row[v]);
        if (packs_bias_) element.provide(form_.bias, packed_bias(keys, key, v));
        row[v] = element.value(form_.score);
        if (form_.causal) row[v] = select(key <= query_lanes_[v], row[v], minus_infinity);
        now[v] = codegen::max(row[v], now[v]);
      }
      store_sums(scores + key * width_, row);
      return now;
    });
  }

  void multiply_values(BodyEmitter& emitter, const Interval& keys, const Pointer& probabilities,
                       const Values& decays) const {
    const Access& matrix = kernel_.operands[2];
    const Extent step = terms_with(matrix.offset, {key_.variable});
    const Value columns = emitter.index(column_.extent);
    builder_.loop(builder_.index(0), columns, height_, [&](const Value& column) {
      BodyEmitter inner = emitter;
      Values sums = load_sums(sums_ + column * width_, height_ * vectors_);
      for (size_t i = 0; i < sums.size(); ++i) sums[i] = sums[i] * decays[i % vectors_];
      const Microkernel tile{
          row_addresses(inner, matrix, step, column_, column, columns - 1, height_),
          step,
          {{probabilities, key_.index() * width_}},
          {&key_, 1},
          keys};
      store_sums(sums_ + column * width_, multiply(inner, tile, sums));
    });
  }

  /// Turns the sums into a row for each query.
  void unpack_results(BodyEmitter& emitter, const Values& reciprocals) const {
    const Value stride = emitter.index(whole_vectors(column_.extent));
    builder_.loop(builder_.index(0), stride, lanes_, [&](const Value& column) {
      for (int64_t v = 0; v < vectors_; ++v) {
        Values square;
        for (int64_t i = 0; i < lanes_; ++i) {
          square.push_back(
              builder_.load(sums_ + column * width_ + (i * width_ + v * lanes_), lanes_) *
              reciprocals[v]);
        }
        for (int64_t row = v * lanes_; const Value& vector : transpose(square))
          builder_.store(results_ + column + stride * row++, vector);
      }
    });
  }

  void run_epilogue(BodyEmitter& emitter) const {
    ScheduledLoop columns = column_;
    columns.vectorized = true;
    const Interval all{builder_.index(0), emitter.index(columns.extent)};
    const Value stride = emitter.index(whole_vectors(columns.extent));
    builder_.loop(panel_.begin, panel_.end, 1, [&](const Value& query) {
      const Pointer results = results_ + (query - panel_.begin) * stride;
      BodyEmitter row = emitter.with(query_.variable, query);
      iterate(row, columns, all, lanes_, {},
              [&](BodyEmitter& inner, const auto& /*one*/, const Values& none) {
                inner.provide(kernel_.find<instruction::Result>(),
                              builder_.load(results + inner.variable(columns.variable), lanes_));
                for (const Store& store : kernel_.stores) inner.store(store);
                return none;
              });
    });
  }

  Builder& builder_;
  const ScheduledKernel& kernel_;
  const form::Attention& form_;
  DType dtype_;
  int height_;
  int vectors_;
  int lanes_;
  int64_t width_;
  const ScheduledLoop& query_;
  const ScheduledLoop& key_;
  const ScheduledLoop& depth_;
  const ScheduledLoop& column_;
  Extent reserved_;
  bool packs_bias_;
  Pointer scores_;
  Pointer biases_;
  Pointer queries_;
  Pointer sums_;
  Pointer results_;
  Interval panel_;
  Values query_lanes_;
  std::optional<AttentionDots> dots_;
};

}  // namespace

Extent emit_attention(BodyEmitter& emitter) {
  const std::map<int, Interval> intervals = task_intervals(emitter);
  BodyEmitter task = emitter;
  for (const ScheduledLoop& loop : emitter.kernel().loops_with(Role::Parallel)) {
    task = task.with(loop.variable, intervals.at(loop.variable).begin);
  }
  const Value panel = intervals.at(emitter.kernel().loop(role::panels).variable).begin;
  Extent scratch_bytes = 0;
  const auto run = [&] {
    at_shape(task, panel, {}, [&](BodyEmitter& inner, const TileShape& shape) {
      AttentionEmitter attention(inner, shape);
      attention.run(inner, panel);
      scratch_bytes = max(scratch_bytes, attention.scratch_bytes());
    });
  };
  const auto packing = AttentionDots::packing_of(emitter.kernel(), emitter.builder().target());
  if (packing && packing->unit == Unit::Tiles) {
    amx::with_tiles(emitter.builder(), amx_depth_bytes, run);
  } else {
    run();
  }
  return scratch_bytes;
}

}  // namespace vitrify::cpu
