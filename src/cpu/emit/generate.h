#pragma once

#include "codegen/module.h"
#include "codegen/receipt.h"
#include "cpu/device/device.h"
#include "cpu/isa.h"
#include "cpu/schedule/kernel.h"

namespace vitrify::cpu {

struct Generated {
  codegen::Module module;
  Extent scratch_bytes;  ///< What each thread must lend the kernel.
};

Generated generate(const ScheduledKernel& kernel, const Target& target);

inline codegen::Module module_of(const ScheduledKernel& kernel, const Target& target) {
  return generate(kernel, target).module;
}

/// Generates a kernel, and loads it.
std::shared_ptr<CompiledKernel> compile(const ScheduledKernel& kernel, const Target& target,
                                        codegen::Receipt& receipt);
/// Loads what `compile` made of the same kernel, or gives null if that is no longer kept.
std::shared_ptr<CompiledKernel> reload(const ScheduledKernel& kernel, const Target& target,
                                       const codegen::Receipt& receipt);

}  // namespace vitrify::cpu
