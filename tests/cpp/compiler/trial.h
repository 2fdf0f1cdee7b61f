#pragma once

#include <gtest/gtest.h>

#include "../guard_pages.h"
#include "compiler/compile.h"
#include "reference.h"

namespace vitrify {

struct NamedTarget {
  std::string name;
  cpu::Target target;

  friend std::ostream& operator<<(std::ostream& out, const NamedTarget& each) {
    return out << each.name;
  }
};

/// Every row of the processor table. One that the host cannot run lends its vectors and its tile to
/// the host's instructions, so that its schedules run here too. AMX's own instructions are
/// emulated.
std::vector<NamedTarget> runnable_targets();
/// Those of them that differ in more than their dot products.
std::vector<NamedTarget> float_targets();

/// One call's inputs, with the reference's answers. Floats lie in [-1, 1], and integers in [0, 2].
class Trial {
 public:
  using Edit = std::function<void(std::vector<reference::Array>& inputs)>;

  explicit Trial(const Graph& graph, Integers sizes = {}, const Edit& edit = {});

  /// The largest magnitude in any node, on which the rounding errors depend.
  double largest() const { return largest_; }
  bool is_finite() const { return is_finite_; }
  /// For a program that rounds on purpose: its outputs may be off by this much.
  void allow(double error) { allowed_error_ = error; }

  /// Runs on 1 thread with a guard after every buffer, on 2 with one before, and on 5 with the
  /// temporaries in their arena. Succeeds if all give the same bits, close to the reference's.
  testing::AssertionResult passes(const runtime::Program& program) const;

 private:
  std::vector<std::vector<double>> run(const runtime::Program& program, int threads,
                                       std::optional<GuardPage> internal_guard) const;

  const Graph& graph_;
  Integers sizes_;
  std::vector<reference::Array> values_;
  double largest_ = 0;
  bool is_finite_ = true;
  std::optional<double> allowed_error_;
};

}  // namespace vitrify
