#pragma once

#include <memory>
#include <vector>

#include "compiler/description.h"
#include "runtime/executable.h"

namespace vitrify::bindings {

/// Where a call that starts now should leave its steps' times; null unless this thread is timing.
std::vector<runtime::StepTime>* begin_timed_run(
    const std::shared_ptr<const PlanDescription>& description, const Integers& sizes);

}  // namespace vitrify::bindings
