#pragma once

#include "plan/kernel.h"

namespace vitrify::plan {

/// Splits loops so that divisions vanish from the indices, then merges neighbours that every access
/// walks as one. Only parallel, reduced and depth loops change, and each role keeps one at least.
void reshape_loops(Kernel& kernel);

}  // namespace vitrify::plan
