#pragma once

#include "plan/groups.h"

namespace vitrify::plan {

/// Builds and schedules the kernel of one group. It stores only to the buffers that are `needed`,
/// and is nothing if that leaves no work.
std::optional<Step> make_step(const Graph& graph, const Target& target, const Groups& groups,
                              int group, const std::vector<bool>& needed);

}  // namespace vitrify::plan
