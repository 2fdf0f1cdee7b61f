#pragma once

#include <memory>

#include "codegen/module.h"
#include "codegen/receipt.h"
#include "cuda/device/device.h"
#include "cuda/schedule/kernel.h"

namespace vitrify::cuda {

codegen::Module module_of(const ScheduledKernel& kernel, const Target& target);

/// Generates a kernel's PTX, or finds it in the cache on disk, and loads it on the target's card.
///
/// Its indices have 32 bits where they fit. If that depends on the sizes, a second form with 64 is
/// made when a call first needs it.
std::shared_ptr<CompiledKernel> compile(const ScheduledKernel& kernel, const Target& target,
                                        codegen::Receipt& receipt);
/// Loads what `compile` made of the same kernel, or gives null if that is no longer kept.
std::shared_ptr<CompiledKernel> reload(const ScheduledKernel& kernel, const Target& target,
                                       const codegen::Receipt& receipt);

}  // namespace vitrify::cuda
