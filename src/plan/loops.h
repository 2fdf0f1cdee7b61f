#pragma once

#include "plan/kernel.h"

namespace vitrify::plan {

/// Splits loops so that divisions vanish from the indices, then merges neighbours that every access
/// walks as one. Only parallel, reduced and depth loops change, and each role keeps one at least.
void reshape_loops(Kernel& kernel);

/// A variable that no loop or index of the kernel has, and nor has any higher one.
int unused_variable(const Kernel& kernel);

}  // namespace vitrify::plan
