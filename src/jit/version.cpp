#include "jit/version.h"

#include <llvm/Config/llvm-config.h>

namespace vitrify::jit {

std::string llvm_version() { return LLVM_VERSION_STRING; }

}  // namespace vitrify::jit
