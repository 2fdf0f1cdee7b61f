#pragma once

#include "jit/module.h"
#include "plan/kernel.h"
#include "target/target.h"

namespace vitrify::kernels {

struct Generated {
  jit::Module module;
  Extent scratch_bytes;  ///< What each thread must lend the kernel.
};

Generated generate(const plan::Kernel& kernel, const Target& target);

}  // namespace vitrify::kernels
