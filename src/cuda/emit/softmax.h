#pragma once

#include "cuda/emit/microkernel.h"

namespace vitrify::cuda {

/// What attention does between its two products, to the fragments that a lane holds. It takes one
/// block of keys at a time, and keeps each query's running maximum and total.
class OnlineSoftmax {
 public:
  /// This warp has `height` queries, from `first_row` of the tile on.
  OnlineSoftmax(const Corner& corner, const codegen::Value& first_row, int height);

  /// No query of the tile sees a key from here on.
  const codegen::Value& end() const { return end_; }
  /// Whether every block of keys lies wholly before that.
  bool has_whole_blocks() const { return !may_pass_end() && !form_.causal; }

  /// Each query's total, then each one's maximum.
  codegen::Values first_statistics() const;

  struct Block {
    codegen::Values weights;  ///< In place of the products.
    codegen::Values decays;   ///< By which each query's earlier sums shrink.
    codegen::Values statistics;
  };
  /// `products` are those of the queries with the keys from `first` on.
  Block take(const codegen::Value& first, codegen::Values products,
             codegen::Values statistics) const;

  /// Multiplies each of a query's sums by its factor.
  codegen::Values scaled(codegen::Values sums, const codegen::Values& factors) const;
  /// A kernel with a guard takes one part of the keys. It gives its sums as they are, and after
  /// them their maximum and their total.
  codegen::Values result(const codegen::Values& sums, const codegen::Values& statistics) const;

  bool is_part() const { return !kernel_.guards.empty(); }
  Extent value_columns() const;

 private:
  codegen::Value real(double number) const;
  bool may_pass_end() const;
  std::optional<double> find_late_scale() const;
  codegen::Value key_of(size_t element, const codegen::Value& first) const;
  codegen::Values scores_of(const codegen::Value& first, codegen::Values products) const;
  codegen::Values powers_of(const codegen::Values& scores, const codegen::Values& shifts) const;

  Builder& builder_;
  const ScheduledKernel& kernel_;
  const form::Attention& form_;
  const TileSchedule& tile_;
  const Loop& key_;
  Corner corner_;
  codegen::Value key_count_;
  codegen::Value end_;
  std::optional<double> late_scale_;
  double log2_scale_;  ///< From a score to the power of two that is its weight.
  /// For each of this lane's queries. Lanes past the last query repeat it.
  std::vector<BodyEmitter> rows_;
};

/// Two fragments of weights are laid out just as one left side of a matrix instruction.
codegen::Values pack_weights(Element element, const codegen::Values& weights);

}  // namespace vitrify::cuda
