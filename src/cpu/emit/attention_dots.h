#pragma once

#include "cpu/emit/tiling.h"

namespace vitrify::cpu {

/// The two products of flash attention by a matrix instruction, for bfloat16 or int8. The queries
/// and the probabilities are panels of words; the keys, and the columns of the values, are rows.
///
/// Probabilities are rounded relative to the greatest in their own block of keys, so a block that
/// matters little keeps all of its digits.
class AttentionDots {
 public:
  /// All panels are `shape.vectors` wide.
  AttentionDots(const BodyEmitter& emitter, const TileShape& shape);

  /// That of `kernel`'s first product, unless its operands are plain floats.
  static std::optional<Packing> packing_of(const ScheduledKernel& kernel, const Target& target);

  /// The loop over a query's words, and a vector of those.
  ScheduledLoop query_words() const;
  codegen::Value load_query(BodyEmitter& emitter) const;

  /// `scores` is where the row of key 0 would lie.
  void multiply_keys(const BodyEmitter& emitter, const Interval& keys,
                     const codegen::Pointer& queries, const codegen::Pointer& scores) const;
  /// Replaces the scores by the panel of exp(score - shift), times some factor. Gives their totals.
  codegen::Values weigh(const Interval& keys, const codegen::Pointer& scores,
                        const codegen::Values& shifts) const;
  /// sums = sums * decays + values * probabilities * gains.
  void multiply_values(const BodyEmitter& emitter, const Interval& keys,
                       const codegen::Pointer& scores, const codegen::Values& decays,
                       const codegen::Values& gains, const codegen::Pointer& sums) const;

 private:
  /// The end of `keys`, with their padding.
  codegen::Value padded_end(const Interval& keys) const;
  codegen::Pointer probabilities(const Interval& keys, const codegen::Pointer& scores) const;
  /// `along` as a loop of steps.
  ScheduledLoop in_steps(const ScheduledLoop& along) const;
  /// Multiplies `panel` by each tile of an operand's `rows`, and hands over the results as floats.
  void multiply_rows(const BodyEmitter& emitter, int operand, const ScheduledLoop& rows,
                     const Interval& interval, const ScheduledLoop& depth, const Interval& steps,
                     const codegen::Pointer& panel, const TakeRow& take) const;

  Builder& builder_;
  const ScheduledKernel& kernel_;
  Packing packing_;
  TileShape shape_;
  int lanes_;
  int64_t width_;
};

}  // namespace vitrify::cpu
