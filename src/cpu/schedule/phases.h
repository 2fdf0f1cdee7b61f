#pragma once

#include "cpu/schedule/kernel.h"

/// A *phase* is a run of steps with no barrier between them, as none depends on another. Those that
/// fill the borders of a padded tensor then cost no more than their share of the work.
namespace vitrify::cpu {

/// Sets `joins_previous` in each step that can, outside the plan's regions.
void join_phases(Plan& plan, const Graph& graph);

}  // namespace vitrify::cpu
