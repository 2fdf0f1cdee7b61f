//   scores = the body's adjustment of the products, and the masks where they hide any
//   raise each query's running maximum
//   weights = exp(scores - maximum), and decay = exp(old maximum - maximum)

#include "cuda/emit/softmax.h"

#include <limits>
#include <numbers>

namespace vitrify::cuda {

using codegen::Value;
using codegen::Values;

namespace {

constexpr double minus_infinity = -std::numeric_limits<double>::infinity();
/// Up to this power of two, its own rounding changes a weight by less than 1e-5.
constexpr double largest_rounded_shift = 256;

/// Which of a lane's queries an element belongs to, among fragments that span `columns`.
size_t query_of(size_t element, int columns) {
  return element / (columns * fragment_size / fragment_columns) * 2 + element / 2 % 2;
}

using Combine = std::function<Value(const Value&, const Value&)>;

/// As a tree, whose branches need not wait for each other.
Value fold(Values terms, const Combine& combine) {
  for (size_t next = 0; next + 1 < terms.size(); next += 2)
    terms.push_back(combine(terms[next], terms[next + 1]));
  return terms.back();
}

/// Over the four lanes that share a query.
Value fold_lanes_of_query(Value value, const Combine& combine) {
  for (const int mask : {1, 2}) value = combine(value, Builder::of(value).shuffle_xor(value, mask));
  return value;
}

Value add(const Value& a, const Value& b) { return a + b; }

}  // namespace

OnlineSoftmax::OnlineSoftmax(const Corner& corner, const Value& first_row, int height)
    : builder_(corner.batch.builder()),
      kernel_(corner.batch.kernel()),
      form_(*kernel_.as<form::Attention>()),
      tile_(kernel_.tile()),
      key_(kernel_.loop(Role::Key)),
      corner_(corner),
      key_count_(corner_.batch.index(key_.extent)),
      late_scale_(find_late_scale()),
      log2_scale_(late_scale_.value_or(1) * std::numbers::log2e) {
  for (const auto& [index, bound] : kernel_.guards) {
    key_count_ =
        codegen::min(key_count_, corner_.batch.index(bound - index.substitute(key_.variable, 0)));
  }
  end_ = form_.causal ? codegen::min(key_count_, corner_.row + tile_.rows) : key_count_;
  const Loop& query = kernel_.loop(Role::Row);
  const Value first = corner_.row + builder_.to_index(first_row + (builder_.lane() >> 2));
  const Value last = corner_.batch.index(query.extent - 1);
  for (int below = 0; below < height; below += 8)
    rows_.push_back(corner_.batch.with(query.variable, codegen::min(first + below, last)));
}

Value OnlineSoftmax::real(double number) const {
  return builder_.constant(Scalar::real(DType::F32, number));
}

bool OnlineSoftmax::may_pass_end() const {
  return is_part() || !divide_exactly(key_.extent, tile_.keys);
}

Extent OnlineSoftmax::value_columns() const {
  return kernel_.loop(Role::Column).extent - (is_part() ? Attention::statistics : 0);
}

/// A scale that is all of the body's adjustment, and keeps the scores' order, can wait for the
/// multiplication that `exp` makes anyway.
std::optional<double> OnlineSoftmax::find_late_scale() const {
  if (form_.bias >= 0 || tile_.instruction == nullptr) return std::nullopt;
  const Instruction& factor = kernel_.body[kernel_.body[form_.score].operands[1]];
  const double scale = factor.as<instruction::Constant>()->value.as_real();
  return scale > 0 && scale <= 1 ? std::optional(scale) : std::nullopt;
}

Values OnlineSoftmax::first_statistics() const {
  Values statistics(rows_.size(), real(0));
  statistics.resize(2 * rows_.size(), real(minus_infinity));
  return statistics;
}

Value OnlineSoftmax::key_of(size_t element, const Value& first) const {
  const size_t fragment = element / fragment_size % (tile_.keys / fragment_columns);
  return first + builder_.to_index((builder_.lane() & 3) * 2) +
         (fragment * fragment_columns + element % 2);
}

Values OnlineSoftmax::scores_of(const Value& first, Values products) const {
  const auto adjusted = [&](bool is_at_edge) {
    Values scores = products;
    for (size_t i = 0; i < scores.size(); ++i) {
      const Value key = key_of(i, first);
      const BodyEmitter& row = rows_[query_of(i, tile_.keys)];
      if (!late_scale_) {
        const bool clamps = is_at_edge && may_pass_end();
        BodyEmitter element =
            row.with(key_.variable, clamps ? codegen::min(key, key_count_ - 1) : key);
        element.provide(kernel_.find<instruction::Score>(), scores[i]);
        scores[i] = element.value(form_.score);
      }
      if (!is_at_edge) continue;
      const Value& query = row.variable(kernel_.loop(Role::Row).variable);
      const Value limit = form_.causal ? codegen::min(key_count_, query + 1) : key_count_;
      scores[i] = select(key < limit, scores[i], minus_infinity);
    }
    return scores;
  };
  if (has_whole_blocks()) return adjusted(false);
  const Value seen_by_all = form_.causal ? codegen::min(key_count_, corner_.row + 1) : key_count_;
  return builder_.branch(
      first + tile_.keys > seen_by_all, [&] { return adjusted(true); },
      [&] { return adjusted(false); });
}

Values OnlineSoftmax::powers_of(const Values& scores, const Values& shifts) const {
  const auto lowered = [&] {
    Values own = scores;
    for (size_t i = 0; i < own.size(); ++i) own[i] = own[i] - shifts[query_of(i, tile_.keys)];
    own.resize(own.size() + shifts.size(), real(0));
    return own;
  };
  // One multiply-add both scales and shifts, where the rounding of the scaled shift does not show.
  Values all = scores;
  Value largest = real(0);
  for (const Value& shift : shifts) {
    all.push_back(shift * -log2_scale_);
    largest = builder_.larger(largest, abs(all.back()));
  }
  all = tile_.instruction == nullptr ? lowered()
                                     : builder_.branch(
                                           largest > largest_rounded_shift, lowered,
                                           [&] { return all; }, codegen::Odds::Rare);
  Values powers;
  for (size_t i = 0; i < scores.size(); ++i) {
    powers.push_back(
        builder_.exp2(mul_add(all[i], log2_scale_, all[scores.size() + query_of(i, tile_.keys)])));
  }
  return powers;
}

OnlineSoftmax::Block OnlineSoftmax::take(const Value& first, Values products,
                                         Values statistics) const {
  const std::span totals = std::span(statistics).first(rows_.size());
  const std::span maxima = std::span(statistics).last(rows_.size());
  const auto of_row = [&](const Values& all, size_t row) {
    Values own;
    for (size_t i = 0; i < all.size(); ++i) {
      if (query_of(i, tile_.keys) == row) own.push_back(all[i]);
    }
    return own;
  };
  const Values scores = scores_of(first, std::move(products));

  // A maximum passes over a NaN, which reaches the total through its own `exp`.
  const Combine larger = std::bind_front(&Builder::larger, &builder_);
  Values shifts;
  Values decays;
  for (size_t row = 0; row < rows_.size(); ++row) {
    const Value most =
        fold_lanes_of_query(larger(fold(of_row(scores, row), larger), maxima[row]), larger);
    shifts.push_back(select(equal(most, minus_infinity), 0.0, most));
    decays.push_back(builder_.exp2((std::exchange(maxima[row], most) - shifts[row]) * log2_scale_));
  }
  const Values weights = powers_of(scores, shifts);
  for (size_t row = 0; row < rows_.size(); ++row)
    totals[row] = mul_add(totals[row], decays[row], fold(of_row(weights, row), add));
  return {weights, decays, statistics};
}

Values OnlineSoftmax::scaled(Values sums, const Values& factors) const {
  for (size_t i = 0; i < sums.size(); ++i) sums[i] = sums[i] * factors[query_of(i, tile_.columns)];
  return sums;
}

Values OnlineSoftmax::result(const Values& sums, const Values& statistics) const {
  Values totals = part_of(statistics, 0, rows_.size());
  for (Value& total : totals) total = fold_lanes_of_query(total, add);
  if (!is_part()) {
    for (Value& total : totals)
      total = form_.zeros_if_blind ? select(equal(total, 0.0), 0.0, 1.0 / total) : 1.0 / total;
    return scaled(sums, totals);
  }
  Values all;
  for (size_t i = 0; i < sums.size(); ++i) {
    const size_t row = query_of(i, tile_.columns);
    const Value column =
        corner_.column + i / fragment_size % (tile_.columns / fragment_columns) * fragment_columns;
    const Value maximum = statistics[rows_.size() + row] * late_scale_.value_or(1);
    all.push_back(select(column < value_columns().constant_term(), sums[i],
                         i % 2 == 0 ? maximum : totals[row]));
  }
  return all;
}

Values pack_weights(Element element, const Values& weights) {
  Values pairs;
  for (size_t i = 0; i < weights.size(); i += 2)
    pairs.push_back(Builder::of(weights[i]).pack_pair(element, weights[i], weights[i + 1]));
  return pairs;
}

}  // namespace vitrify::cuda
