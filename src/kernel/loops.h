#pragma once

#include "kernel/kernel.h"

namespace vitrify {

/// Splits loops so that divisions vanish from the indices, then merges neighbours that every access
/// walks as one. Only parallel, reduced and depth loops change, and each role keeps one at least.
void reshape_loops(Kernel& kernel);

/// A variable that no loop or index of the kernel has, and nor has any higher one.
template <typename AnyLoop>
int unused_variable(const Nest<AnyLoop>& kernel) {
  int highest = -1;
  for (const Loop& loop : kernel.loops) highest = std::max(highest, loop.variable);
  for (const Instruction& step : kernel.body) {
    if (const auto* bind = step.as<instruction::Bind>())
      highest = std::max(highest, bind->variable);
  }
  return highest + 1;
}

}  // namespace vitrify
