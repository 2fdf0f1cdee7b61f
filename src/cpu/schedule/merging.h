#pragma once

#include "fusion/plan.h"

namespace vitrify::cpu {

/// Makes the work of `step` a part of `whole`, and rewrites `kernel`, which is that step's, for the
/// slots of `whole`. Fails if the two see one buffer at origins that are no whole elements apart.
bool move_into(fusion::Slots& whole, const fusion::Slots& step, Computation& kernel);

/// Drops the remarks on why `step` is apart from its producer, which no longer hold.
void forget_remarks(std::vector<fusion::Remark>& remarks, const fusion::Slots& step);

}  // namespace vitrify::cpu
