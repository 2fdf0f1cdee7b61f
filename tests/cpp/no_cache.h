#pragma once

#include <cstdlib>

namespace vitrify {

/// Keeps a test program that includes this out of the user's cache, as no folder can be made under
/// a device.
inline const bool has_no_cache = setenv("VITRIFY_CACHE_DIR", "/dev/null", 1) == 0;

}  // namespace vitrify
