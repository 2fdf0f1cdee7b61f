#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "base/hash.h"
#include "jit/engine.h"

/// The steps from a module to executable memory. Private to this folder.
namespace vitrify::jit {

inline constexpr const char* kernel_symbol = "kernel";

/// Registers the back ends, and makes LLVM throw where it would abort. It acts once, and every
/// builder calls it.
void initialize_llvm();

/// A hash of all that decides a module's machine code.
Digest fingerprint(const Module& module);

/// Compiles a module to a relocatable object file.
std::string compile(Module module);

/// Places an object file that `compile` made for this processor in executable memory.
std::shared_ptr<const Code> link_object(std::string_view object);

}  // namespace vitrify::jit
