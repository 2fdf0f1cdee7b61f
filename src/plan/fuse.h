#pragma once

#include "plan/groups.h"

namespace vitrify::plan {

/// Cuts a graph into groups, in one walk over its nodes. A value joins the kernel that produces its
/// operand if it can (an epilogue, or the next pass over a row); if not, it is left to be computed
/// by its reader, unless that would repeat real work; failing that, it starts a group.
Groups fuse(const Graph& graph, bool fusion);

}  // namespace vitrify::plan
