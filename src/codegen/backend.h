#pragma once

#include <string>

#include "base/hash.h"
#include "codegen/module.h"

/// The driver of LLVM: from a module to what a target can load.
namespace vitrify::codegen {

inline constexpr const char* kernel_symbol = "kernel";

/// Registers the back ends, and makes LLVM throw where it would abort. It acts once, and every
/// builder calls it.
void initialize_llvm();

/// A hash of all that decides a module's machine code.
Digest fingerprint(const Module& module);

/// Compiles a module to a relocatable object file, or to assembly, which is all that PTX has.
std::string compile(Module module);
std::string compile_to_assembly(Module module);

}  // namespace vitrify::codegen
