#pragma once

#include <string_view>

namespace vitrify::jit {

/// The address of one of the few functions that kernels may call, or null.
void* find_symbol(std::string_view name);

}  // namespace vitrify::jit
