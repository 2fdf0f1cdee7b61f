#pragma once

#include <string>

namespace vitrify::jit {

/// The release of LLVM that is linked in.
std::string llvm_version();

}  // namespace vitrify::jit
