#pragma once

#include <string_view>

namespace vitrify {

/// The linker's hash of the library or program that holds this code. It is empty if that was linked
/// without one.
std::string_view build_id();

}  // namespace vitrify
