#pragma once

#include <functional>
#include <memory>

#include <optional>
#include "base/hash.h"
#include "codegen/module.h"

namespace vitrify::cpu {

/// Runs one task of a kernel. `scratch` is the calling thread's own, aligned to a cache line.
/// `faults` is shared by all threads, and kernels set its bits atomically. `streak` counts the
/// tasks just before this one that the thread has just run, whose work is still in `scratch`.
using KernelFunction = void (*)(void* const* buffers, const int64_t* sizes, int64_t task,
                                void* scratch, uint32_t* faults, int64_t streak);

/// A kernel in executable memory, which is freed with the last reference.
struct Code {
  KernelFunction function;
};

enum class Origin : uint8_t { Process, Disk, Compiled };

struct Loaded {
  std::shared_ptr<const Code> code;
  Origin origin;
  Digest key;
};

/// Gives a module's machine code: the copy that this process still holds, or the one in the cache
/// on disk, or else a new one, which it caches. Code is keyed by the IR, the target and LLVM's
/// version. A cache that is damaged or cannot be written only costs time. Any number of threads
/// may call this at once.
Loaded load(codegen::Module module);

/// The same for a key that `load` gave, unless its code is no longer kept.
std::optional<Loaded> find_code(const Digest& key);

/// Places an object file that was compiled for this processor in executable memory.
std::shared_ptr<const Code> link_object(std::string_view object);

}  // namespace vitrify::cpu
