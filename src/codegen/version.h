#pragma once

#include <string>

namespace vitrify::codegen {

/// The release of LLVM that is linked in.
std::string llvm_version();

}  // namespace vitrify::codegen
