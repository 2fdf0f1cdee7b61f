// Attention, transposed: a task takes one *panel* of queries, a query in each lane.
//
// So keys and values are the rows of a register tile, read in place with any strides; only the
// queries are packed. The softmax runs down the lanes, with no work across them, and its
// probabilities are already the panel of the second product. Scores exist for one block of keys.
//
//   pack the queries
//   for each block of keys
//     scores = keys * queries, then the body's adjustment and the causal mask
//     raise each query's running maximum; probabilities = exp(scores - maximum)
//     sums = sums * exp(old maximum - maximum) + values * probabilities
//   for each query, run the body on sums / total of its probabilities, and store

#include <limits>

#include "jit/arithmetic.h"
#include "kernels/math.h"
#include "kernels/skeletons.h"
#include "kernels/tile.h"

namespace vitrify::kernels {
namespace {

using jit::Pointer;
using jit::Value;
using jit::Values;
using plan::Loop;
using plan::Role;

constexpr double minus_infinity = -std::numeric_limits<double>::infinity();

class AttentionEmitter {
 public:
  explicit AttentionEmitter(Scope& scope)
      : builder_(scope.builder()),
        kernel_(scope.kernel()),
        dtype_(kernel_.operands[0].dtype),
        height_(builder_.target().isa.tile_rows),
        vectors_(builder_.target().isa.tile_vectors),
        lanes_(builder_.target().tile_lanes(dtype_)),
        width_(int64_t{vectors_} * lanes_),
        query_(kernel_.loop(Role::Row)),
        key_(kernel_.loop(Role::Key)),
        depth_(kernel_.loop(Role::Depth)),
        column_(kernel_.loop(Role::Column)),
        totals_(reserve(scope, 1)),
        scores_(reserve(scope, key_.chunk)),
        queries_(reserve(scope, depth_.extent)),
        sums_(reserve(scope, ceil_div(column_.extent, height_) * height_)) {}

  void run(Scope scope) {
    const std::map<int, Interval> intervals = task_intervals(scope);
    for (const Loop& loop : kernel_.loops_with(Role::Parallel)) {
      scope = scope.with(loop.variable, intervals.at(loop.variable).begin);
    }
    const Value first = intervals.at(kernel_.loop(Role::Panels).variable).begin * width_;
    const Interval panel{first, jit::min(first + width_, scope.index(query_.extent))};
    // Lanes past the last query repeat it.
    for (int64_t v = 0; v < vectors_; ++v) {
      query_lanes_.push_back(jit::min(first + v * lanes_ + builder_.iota(lanes_), panel.end - 1));
    }
    pack_queries(scope);
    builder_.loop(builder_.index(0), scope.index(column_.extent), height_,
                  [&](const Value& column) {
                    store_sums(sums_ + column * width_, zero_sums(builder_, dtype_, height_));
                  });

    Value keys = scope.index(key_.extent);
    // Whole panels are whole trips of the loop over keys, as `iterate` requires.
    if (kernel_.causal) keys = jit::min(keys, first + width_);
    Values state(vectors_, builder_.constant(Scalar::real(dtype_, minus_infinity), lanes_));
    state.resize(2 * state.size(), builder_.constant(Scalar::real(dtype_, 0), lanes_));
    state = builder_.loop(
        builder_.index(0), keys, key_.chunk, state, [&](const Value& begin, const Values& now) {
          return run_block(scope, {begin, jit::min(begin + key_.chunk, keys)}, now);
        });
    Values reciprocals;
    for (int v = 0; v < vectors_; ++v) {
      const Value& total = state[vectors_ + v];
      reciprocals.push_back(select(equal(total, 0.0), 0.0, 1.0 / total));
    }
    store_sums(totals_, reciprocals);
    run_epilogue(scope, panel);
  }

  Extent scratch_bytes() const { return reserved_ * size_in_bytes(dtype_); }

 private:
  /// Scratch memory for `rows` rows of a panel.
  Pointer reserve(Scope& scope, const Extent& rows) {
    const Pointer start = builder_.scratch(dtype_, 0) + scope.index(reserved_);
    reserved_ += rows * width_;
    return start;
  }

  void pack_queries(Scope& scope) const {
    builder_.loop(builder_.index(0), scope.index(depth_.extent), 1, [&](const Value& depth) {
      const Scope step = scope.with(depth_.variable, depth);
      Values row;
      for (const Value& lanes : query_lanes_) {
        row.push_back(splat(step.with(query_.variable, lanes).load(kernel_.operands[0]), lanes_));
      }
      store_sums(queries_ + depth * width_, row);
    });
  }

  /// `state` holds each query's running maximum, then its total.
  Values run_block(Scope scope, const Interval& keys, Values state) const {
    const Pointer scores = scores_ + keys.begin * -width_;
    multiply_keys(scope, keys, scores);
    const Values before(state.begin(), state.begin() + vectors_);
    const Values maxima = adjust_scores(scope, keys, scores, before);

    Values shifts;
    Values decays;
    for (int v = 0; v < vectors_; ++v) {
      shifts.push_back(select(equal(maxima[v], minus_infinity), 0.0, maxima[v]));
      decays.push_back(exp_of_nonpositive(before[v] - shifts[v]));
    }
    const Values totals = builder_.loop(keys.begin, keys.end, 1, zero_sums(builder_, dtype_, 1),
                                        [&](const Value& key, Values now) {
                                          Values row = load_sums(scores + key * width_, 1);
                                          for (int v = 0; v < vectors_; ++v) {
                                            row[v] = exp_of_nonpositive(row[v] - shifts[v]);
                                            now[v] = now[v] + row[v];
                                          }
                                          store_sums(scores + key * width_, row);
                                          return now;
                                        });
    multiply_values(scope, keys, scores, decays);
    for (int v = 0; v < vectors_; ++v) {
      state[v] = maxima[v];
      state[vectors_ + v] = mul_add(state[vectors_ + v], decays[v], totals[v]);
    }
    return state;
  }

  void multiply_keys(Scope& scope, const Interval& keys, const Pointer& scores) const {
    const plan::Access& matrix = kernel_.operands[1];
    const Extent step = plan::terms_with(matrix.offset, {depth_.variable});
    const Interval depth{builder_.index(0), scope.index(depth_.extent)};
    builder_.loop(keys.begin, keys.end, height_, [&](const Value& key) {
      Scope inner = scope;
      const Tile tile{row_addresses(inner, matrix, step, key_, key, keys.end - 1, height_),
                      step,
                      queries_,
                      depth_.index() * width_,
                      {&depth_, 1},
                      depth};
      store_sums(scores + key * width_,
                 multiply(inner, tile, zero_sums(builder_, dtype_, height_)));
    });
  }

  /// Gives the new maxima. They pass over a NaN, which reaches the total through its own `exp`.
  Values adjust_scores(const Scope& scope, const Interval& keys, const Pointer& scores,
                       const Values& maxima) const {
    return builder_.loop(keys.begin, keys.end, 1, maxima, [&](const Value& key, Values now) {
      const Scope step = scope.with(key_.variable, key);
      Values row = load_sums(scores + key * width_, 1);
      for (int v = 0; v < vectors_; ++v) {
        Scope element = step.with(query_.variable, query_lanes_[v]);
        element.provide(kernel_.find<plan::instruction::Score>(), row[v]);
        row[v] = element.value(kernel_.score);
        if (kernel_.causal) row[v] = select(key <= query_lanes_[v], row[v], minus_infinity);
        now[v] = jit::max(row[v], now[v]);
      }
      store_sums(scores + key * width_, row);
      return now;
    });
  }

  void multiply_values(Scope& scope, const Interval& keys, const Pointer& probabilities,
                       const Values& decays) const {
    const plan::Access& matrix = kernel_.operands[2];
    const Extent step = plan::terms_with(matrix.offset, {key_.variable});
    const Value columns = scope.index(column_.extent);
    builder_.loop(builder_.index(0), columns, height_, [&](const Value& column) {
      Scope inner = scope;
      Values sums = load_sums(sums_ + column * width_, height_);
      for (size_t i = 0; i < sums.size(); ++i) sums[i] = sums[i] * decays[i % vectors_];
      const Tile tile{row_addresses(inner, matrix, step, column_, column, columns - 1, height_),
                      step,
                      probabilities,
                      key_.index() * width_,
                      {&key_, 1},
                      keys};
      store_sums(sums_ + column * width_, multiply(inner, tile, sums));
    });
  }

  void run_epilogue(Scope& scope, const Interval& panel) const {
    Loop columns = column_;
    columns.vectorized = true;
    const Interval all{builder_.index(0), scope.index(columns.extent)};
    builder_.loop(panel.begin, panel.end, 1, [&](const Value& query) {
      const Value lane = query - panel.begin;
      const Value reciprocal = builder_.load(totals_ + lane);
      Scope row = scope.with(query_.variable, query);
      iterate(row, columns, all, lanes_, {},
              [&](Scope& inner, const auto& /*one*/, const Values& none) {
                const Pointer from = sums_ + lane + inner.variable(columns.variable) * width_;
                const Value sums =
                    builder_.load_strided(from, builder_.index(width_), lanes_, inner.active());
                inner.provide(kernel_.find<plan::instruction::Result>(), sums * reciprocal);
                for (const plan::Store& store : kernel_.stores) inner.store(store);
                return none;
              });
    });
  }

  jit::Builder& builder_;
  const plan::Kernel& kernel_;
  DType dtype_;
  int height_;
  int vectors_;
  int lanes_;
  int64_t width_;
  const Loop& query_;
  const Loop& key_;
  const Loop& depth_;
  const Loop& column_;
  Extent reserved_;
  Pointer totals_;
  Pointer scores_;
  Pointer queries_;
  Pointer sums_;
  Values query_lanes_;
};

}  // namespace

Extent emit_attention(Scope& scope) {
  AttentionEmitter emitter(scope);
  emitter.run(scope);
  return emitter.scratch_bytes();
}

}  // namespace vitrify::kernels
