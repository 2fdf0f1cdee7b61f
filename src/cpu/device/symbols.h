#pragma once

#include <string_view>

namespace vitrify::cpu {

/// The address of one of the few functions that kernels may call, or null.
void* find_symbol(std::string_view name);

}  // namespace vitrify::cpu
