#pragma once

#include "fusion/groups.h"

namespace vitrify::fusion {

struct Policy {
  /// Without it, each operation but a view gets its own kernel.
  bool fuses = true;
  /// Whether a widening cast is always left to its readers, so that memory holds the narrow type.
  bool stores_narrow = false;
  /// The bytes on whose multiples a region's kernels count on their inputs starting.
  int region_alignment = 1;
  /// Whether a scatter is parallel along each axis on which its updates cannot meet.
  bool spreads_updates = false;
};

/// Cuts a graph into groups, in one walk over its nodes. A value joins the kernel that produces its
/// operand if it can (an epilogue, or the next pass over a row); if not, it is left to be computed
/// by its reader, unless that would repeat real work; failing that, it starts a group.
Groups fuse(const Graph& graph, const Policy& policy);

}  // namespace vitrify::fusion
