#pragma once

#include "fusion/groups.h"

/// Whether a value can be computed inside an existing group's loops.
namespace vitrify::fusion {

/// How a value lines up with a group's domain.
struct Alignment {
  Shape index;    ///< The value's index, over the domain.
  Extent offset;  ///< The layout that the group's loops would write in sequence.
};

/// The whole domain, and one element for each of the group's reductions.
Alignment align_domain(const Group& group);
Alignment align_reduced(const Group& group);

/// Lines `value` up with `group` by following one path from a member through elementwise operations
/// and rearrangements, or through the broadcast of a row's result back over that row.
std::optional<Alignment> align(const Graph& graph, const Groups& groups, int group, Value value);

/// Whether computing `value` at `index` needs each member of `group` only at the index at which the
/// group has it in hand, and nothing that the group writes to memory.
bool reads_in_step(const Graph& graph, const Groups& groups, int group, Value value,
                   const Shape& index);

}  // namespace vitrify::fusion
