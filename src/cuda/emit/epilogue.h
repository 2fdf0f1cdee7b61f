#pragma once

#include <deque>

#include "cuda/emit/microkernel.h"

/// Runs a kernel's body on each of a tile's sums, and stores.
namespace vitrify::cuda {

/// The sums pass through shared memory, so that the body is emitted once. It takes all of that, in
/// which no copy may be in flight.
void finish_tile(const Corner& corner, const codegen::Values& sums);

/// A copy for each half of a gated pair, or else just one.
std::vector<BodyEmitter> halves_of(const BodyEmitter& emitter);

/// One vector of the result.
class ResultVector {
 public:
  /// `element` knows the vector's row and its first column.
  explicit ResultVector(const BodyEmitter& element) : halves_(halves_of(element)) {}

  void load_ahead();
  /// `sums_of` gives the vector's sums in one half.
  void finish(const std::function<codegen::Values(int half)>& sums_of);

 private:
  std::vector<BodyEmitter> halves_;
};

/// Each thread finishes the sums that it holds, in straight code. That takes no shared memory and
/// no barrier, so other warps may go on multiplying.
class DirectEpilogue {
 public:
  /// This warp has `bands` of 16 rows from `first_row` on, a warp group's rows apart. The first
  /// loads are made here, as many as `spare_registers` hold.
  DirectEpilogue(Corner corner, const codegen::Value& first_row, int bands, int spare_registers);

  void finish(const codegen::Values& sums);

 private:
  struct Pending {
    ResultVector vector;
    codegen::Value is_within;
  };

  void load(int number);
  codegen::Values gather(const codegen::Values& sums, int row, int first_column) const;

  Corner corner_;
  const ScheduledKernel& kernel_;
  codegen::Value first_row_;
  int rows_;   ///< Of this thread.
  int lanes_;  ///< The vectors in each run of a thread's neighbouring sums.
  int run_;    ///< The length of that run.
  int count_;  ///< Of vectors.
  std::deque<Pending> pending_;
};

}  // namespace vitrify::cuda
