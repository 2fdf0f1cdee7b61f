#pragma once

#include <functional>
#include <memory>

#include "jit/module.h"

namespace vitrify::jit {

/// A kernel in executable memory, which is freed with the last reference.
struct Code {
  KernelFunction function;
};

enum class Origin : uint8_t { Process, Disk, Compiled };

struct Loaded {
  std::shared_ptr<const Code> code;
  Origin origin;
};

/// Gives a module's machine code: the copy that this process still holds, or the one in the cache
/// on disk, or else a new one, which it caches. Code is keyed by the IR, the target and LLVM's
/// version. A cache that is damaged or cannot be written only costs time. Any number of threads
/// may call this at once.
Loaded load(Module module);

}  // namespace vitrify::jit
